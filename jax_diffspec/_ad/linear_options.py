"""The options of JAX's `vjp` and `linearize` that give a bool for each leaf of the primals.

The user writes such an option, `saveable_args` for one, as a prefix of their own trees. JAX sees
`Buffers` in the place of those trees, so it needs the bools in that form.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import jax

from .._declare.nodes import is_leaf, one_level
from .._declare.types import BoolTree, PyTree
from .._tree.parts import Parts
from .._tree.plans import Branch
from .call import Options


def options_for_buffers(
    options: Options, primals: Sequence[PyTree], inputs: Iterable[Parts]
) -> Options:
    """The options, where each tree of bools for the primals has become one for their `Buffers`."""
    translated = dict(options)
    for option, flags in options.items():
        if not jax.tree.leaves(flags) or is_leaf(flags):
            continue
        flags_of_each = _child_flags(option, flags, primals)
        for_jax = []
        for parts, flags_of_input in zip(inputs, flags_of_each, strict=True):
            # The tuples stand for a `Buffers`, and for its one child, the list of arrays.
            for_jax.append((tuple(_flag_of_each_buffer(option, parts, flags_of_input)),))
        translated[option] = tuple(for_jax)
    return translated


def _flag_of_each_buffer(option: str, parts: Parts, flags: BoolTree) -> list[bool]:
    """Spreads `flags`, which is a prefix of one input, over the tangent buffers of that input."""
    flag_by_position: dict[int, BoolTree] = {}
    pending = [(parts.plan.root, flags)]
    while pending:
        node, flag = pending.pop()
        if not parts.plan.positions(under=node):  # no tangent buffer is under this node
            continue
        if is_leaf(flag):
            flag_by_position |= dict.fromkeys(node.span, flag)
        elif isinstance(node, Branch) and not node.tangent:
            child_flags = _child_flags(option, flag, parts.whole(node))
            pending += zip(node.children, child_flags, strict=True)
        else:
            raise TypeError(f"{option}= needs one bool for {parts.place(node)}.")
    return [flag_by_position[position] for position in parts.chosen]


def _child_flags(option: str, flags: BoolTree, node: PyTree) -> list[BoolTree]:
    """The flags for each child. As in JAX, a tuple may stand for any node with as many children."""
    names, children, _ = one_level(flags)
    wanted, _, _ = one_level(node)
    has_other_keys = isinstance(flags, dict) and names != wanted
    if len(names) != len(wanted) or has_other_keys:
        raise ValueError(
            f"{option}= has the entries {list(names)} for a {type(node).__name__} of "
            f"{list(wanted)}. Give one for each, or a single bool."
        )
    return children


def refuse_unsaved_arguments(options: Options) -> None:
    """Refuses any `False` in `saveable_args`, for a call that does not return JAX's pullback."""
    if not all(jax.tree.leaves(options.get("saveable_args"))):
        raise TypeError(
            "saveable_args= needs JAX's own pullback to restore the arguments into, and a call "
            "with a declared class has none. Use jax.vjp on the free tree of "
            "jax_diffspec.partition."
        )
