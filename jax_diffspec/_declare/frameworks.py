"""All that the kernel asks of a framework for models, such as Equinox or Flax.

The kernel asks what a class is like, and never whose it is. The answers come from `libraries/`.
NNX is the only framework whose objects are mutable, so the functions for those are its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .libraries import equinox, linen, nnx
from .libraries.flax_serialization import register_like as serialize_like
from .libraries.nnx import (
    A_COPY,
    NO_PYTREE,
    as_predicate,
    is_filter,
    paths_of_parameters,
    reads_variables,
)
from .libraries.nnx import refuse_an_old_flax as refuse_an_old_release
from .libraries.nnx_changes import (
    Arguments,
    Changes,
    Snapshot,
    refuse_shared_parameters,
)
from .libraries.nnx_changes import refuse_diff_state as refuse_foreign_argnums
from .libraries.nnx_copies import sharing_state, stop_statistics, with_read_only_state
from .specs import Spec
from .types import AnyLeaf

__all__ = [  # noqa: RUF022, since they are in groups
    # What a class is like, and which of its floats train
    "traits_of",
    "spec",
    "why_fixed",
    "paths_of_parameters",
    "refuse_an_old_release",
    "serialize_like",
    # A framework's own ways to choose what is differentiated
    "is_filter",
    "as_predicate",
    "reads_variables",
    "refuse_foreign_argnums",
    # Keeping, or refusing, what a function changes in mutable objects
    "Arguments",
    "Changes",
    "Snapshot",
    "refuse_shared_parameters",
    "sharing_state",
    "stop_statistics",
    "with_read_only_state",
    # Wording for errors
    "A_COPY",
    "NO_PYTREE",
]


class Traits(NamedTuple):
    """What its framework says of a class. For a class of no framework, all are false.

    Attributes:
        is_mutable: an instance is changed in place, and is one object wherever it stands. It is a
            variable or a mutable module.
        is_variable: it is a mutable holder of one value.
        is_parameter: it is a variable that trains by default.
        is_optional: it is any other variable. At most, it trains if it is asked to.
        is_mutable_module: it holds variables, and its attributes may come and go.
        is_running_variable: it is a variable with a running statistic, which is updated in place.
        is_running_state: it holds running statistics and their counters, and is replaced whole.
        has_settings: its floats, such as a dropout rate, are set by the user.
        trains_only_arrays: its framework holds a Python float in it fixed, where JAX would not.
        is_box: it wraps an array, and linen unwraps it on reading, so a mark on it would be lost.
    """

    is_mutable: bool
    is_variable: bool
    is_parameter: bool
    is_optional: bool
    is_mutable_module: bool
    is_running_variable: bool
    is_running_state: bool
    has_settings: bool
    trains_only_arrays: bool
    is_box: bool


def _read_traits(cls: type) -> Traits:
    return Traits(
        is_mutable=nnx.is_object(cls),
        is_variable=nnx.derives_from(cls, "Variable"),
        is_parameter=nnx.derives_from(cls, "Param"),
        is_optional=nnx.is_optional_variable(cls),
        is_mutable_module=nnx.is_module(cls),
        is_running_variable=nnx.is_statistic(cls),
        is_running_state=equinox.is_state(cls),
        has_settings=equinox.is_layer_with_settings(cls),
        trains_only_arrays=equinox.is_module(cls),
        is_box=linen.is_box(cls),
    )


traits_of: Callable[[type], Traits] = functools.lru_cache(maxsize=4096)(_read_traits)


def spec(cls: type) -> Spec | None:
    """The declaration that the class comes with, if it has one."""
    return equinox.spec(cls) or nnx.spec(cls)


def why_fixed(leaf: AnyLeaf, inside: Sequence[type]) -> str | None:
    """Why a float with no declared role is constant, or `None` if it is not.

    `inside` has the classes of the nodes around the float, outermost first.
    """
    return equinox.why_fixed(leaf, inside) or nnx.why_fixed(inside)
