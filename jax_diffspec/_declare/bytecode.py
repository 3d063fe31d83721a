"""The two guesses that read the bytecode of users' functions.

Each one decides only whether a registration raises an error. Neither has a say in what an accepted
declaration computes.
"""

from __future__ import annotations

import dataclasses
import dis
from types import CodeType, FunctionType

from .specs import Spec, TangentSpace


def assigned_attributes(function: FunctionType) -> list[str]:
    """The name in each statement of the form `something.name = value` in the function.

    It serves to refuse early a class that assigns to its own `cached_property`. It does not know to
    which object a statement assigns. What it misses, `cached_properties.py` finds on the instance.
    """
    instructions = dis.get_instructions(function)
    return [step.argval for step in instructions if step.opname == "STORE_ATTR"]


def reads_alike(earlier: Spec | TangentSpace, later: Spec | TangentSpace) -> bool:
    """Whether `later` looks like `earlier` run again, so that it needs no `replace=True`.

    A notebook cell that runs twice makes new functions, which `==` tells from the old ones, so
    their code is compared. An accepted declaration always takes the place of the earlier one, so a
    wrong guess never leaves old functions in use.
    """
    if type(earlier) is not type(later):
        return False
    for option in dataclasses.fields(earlier):
        before = _fingerprint(getattr(earlier, option.name))
        after = _fingerprint(getattr(later, option.name))
        if before != after:
            return False
    return True


def _fingerprint(value: object) -> object:
    """An option, or a constant in its code, in a form that is equal for the same source text."""
    if isinstance(value, tuple):
        return set(value)  # The order of field names does not matter.
    code = getattr(value, "__code__", value)
    if not isinstance(code, CodeType):
        return value
    constants = [_fingerprint(constant) for constant in code.co_consts]
    return code.co_code, code.co_names, constants
