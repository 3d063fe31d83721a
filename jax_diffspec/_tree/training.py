"""Which buffers of a tree train: those that `wrt=` chooses, or else the default ones.

By default, nothing in a class of Equinox or Flax trains that their own `grad` would leave alone.
"""

from __future__ import annotations

from .._declare.frameworks import traits_of
from .._declare.types import PyTree, Selector
from .parts import Parts, take_apart
from .plans import Branch, Plan
from .selectors import select


def parameters(tree: PyTree, label: str, wrt: Selector | None = None) -> Parts:
    """A tree that is to be trained, taken apart, with the buffers chosen that train."""
    parts = take_apart(tree, label)
    refuse_lost_marks(parts)
    (parts,) = narrow([parts], wrt)
    return parts.checked()


def all_tangents(tree: PyTree, label: str) -> Parts:
    """A tree with every buffer chosen that some `wrt=` could train. It may be a derivative."""
    parts = take_apart(tree, label)
    refuse_lost_marks(parts)
    return parts.checked()


def refuse_lost_marks(parts: Parts) -> None:
    """Refuses a tree that was edited after `freeze` so that a frozen buffer might train."""
    for node, change in parts.plan.stray_marks:
        raise _stray(parts.place(node), change)
    for node in parts.plan.lost_marks:
        if parts.plan.positions(under=node):
            raise ValueError(
                f"{parts.place(node)} was frozen, but its dict was built anew, without the mark, "
                "so it would train. Freeze the tree again: jax_diffspec.freeze(tree, []) restores "
                "such marks. To train it, call jax_diffspec.unfreeze."
            )


def refuse_doubted_marks(parts: Parts) -> None:
    """Refuses marks that may not be meant, before new ones would take them for settled."""
    for node, change in parts.plan.stray_marks:
        if isinstance(node, Branch) and node.doubted:
            raise _stray(parts.place(node), change)


def _stray(place: str, change: str) -> ValueError:
    return ValueError(
        f"{place} {change}, so it is unclear what should train. Call jax_diffspec.unfreeze on the "
        "tree, and freeze what you mean."
    )


def narrow(trees: list[Parts], wrt: Selector | None, one_mask_each: bool = False) -> list[Parts]:
    """The trees, without the buffers that do not train."""
    if wrt is None:
        return list(map(_by_default, trees))
    choices = select(trees, [wrt], "wrt", one_mask_each, needs_asking=True)
    narrowed = []
    for parts, chosen in zip(trees, choices, strict=True):
        left_out = [leaf.span.start for leaf in parts.plan.leaves if leaf not in chosen]
        narrowed.append(parts.leaving_out(left_out))
    return narrowed


def _by_default(parts: Parts) -> Parts:
    plan = parts.plan
    if plan.unclear:
        paths = parts.choosing(plan.unclear).paths
        others = f" So are {paths[1:4]}." if paths[1:] else ""
        classes = {type(parts.leaves[position]).__name__ for position in plan.unclear}
        selectors = ", ".join(sorted(classes, reverse=True))
        raise TypeError(
            f"{parts.place(plan.unclear[0])} is a Python float in an Equinox module, which "
            f"equinox.filter_grad holds fixed, and jax.grad trains.{others} To hold all such "
            f"floats fixed, use jax_diffspec.freeze(model, {selectors}), or declare every such "
            "field as jax_diffspec.field('constant'). To train one, make it an array."
        )
    if plan.optional and plan.optional == plan.tangent and not _holds_modules_or_params(plan):
        raise TypeError(
            f"{parts.place(plan.optional[0])} is in an NNX Variable that is no Param, and only a "
            "Param trains by default, so nothing would. Give wrt=nnx.Variable, or its path."
        )
    return without_optional(parts)


def without_optional(parts: Parts) -> Parts:
    return parts.leaving_out(parts.plan.optional) if parts.plan.optional else parts


def _holds_modules_or_params(plan: Plan) -> bool:
    """If not, its Variables were split off from a module, presumably so that they would train."""
    all_traits = [traits_of(branch.cls) for branch in plan.branches]
    return any(traits.is_mutable_module or traits.is_parameter for traits in all_traits)
