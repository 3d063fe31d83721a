"""The options of JAX's `vjp` and `linearize` that speak of the primals' leaves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax

from .._declare.nodes import is_leaf, one_level
from .._tree.parts import Parts
from .._tree.plans import Branch


def for_buffers(options: dict[str, Any], primals: Any, inputs: Iterable[Parts]) -> dict[str, Any]:
    """An option that gives a bool for each leaf of the primals gives one for each buffer."""
    translated = dict(options)
    for name, flags in options.items():
        if jax.tree.leaves(flags) and not is_leaf(flags):
            each = zip(inputs, _children(name, flags, primals), strict=True)
            translated[name] = tuple((_by_buffer(name, *pair),) for pair in each)
    return translated


def _by_buffer(name: str, parts: Parts, flags: Any) -> list[Any]:
    found: dict[int, Any] = {}
    pending = [(parts.plan.root, flags)]
    while pending:
        node, flag = pending.pop()
        if not parts.plan.positions(under=node):
            continue
        if is_leaf(flag):
            found |= dict.fromkeys(node.span, flag)
        elif isinstance(node, Branch) and not node.tangent:
            pending += zip(node.children, _children(name, flag, parts.whole(node)), strict=True)
        else:
            raise TypeError(f"{name}= needs one bool for {parts.place(node)}.")
    return [found[i] for i in parts.chosen]


def _children(name: str, flags: Any, node: Any) -> list[Any]:
    """As in JAX, a tuple of flags may stand for any node with as many children."""
    (names, children, _), (wanted, _, _) = one_level(flags), one_level(node)
    if len(names) != len(wanted) or (isinstance(flags, dict) and names != wanted):
        raise ValueError(
            f"{name}= has the entries {list(names)} for a {type(node).__name__} of {list(wanted)}. "
            "Give one for each, or a single bool."
        )
    return children


def refuse_unsaved_arguments(options: dict[str, Any]) -> None:
    if not all(jax.tree.leaves(options.get("saveable_args"))):
        raise TypeError(
            "saveable_args= needs JAX's own pullback to restore the arguments into, and a call "
            "with a declared class has none. Use jax.vjp on the free tree of "
            "jax_diffspec.partition."
        )
