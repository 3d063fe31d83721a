"""`wrt=`: narrowing one call to fewer tangent buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._classes import errors
from ..registry import spec_of
from .plan import Branch, Chart, Leaf, Node, Role, Skeleton
from .scan import is_leaf, open_node


def narrow(skeletons: Sequence[Skeleton], wrt: Any, one_mask_each: bool = False) -> None:
    """Makes constant, in new skeletons, the tangent leaves that `wrt` leaves out."""
    paths = [wrt] if isinstance(wrt, str) else wrt
    if isinstance(paths, list | tuple | set | frozenset) and all(type(p) is str for p in paths):
        left_out = _left_out_by_paths([slot for s in skeletons for slot in s.slots], paths)
    else:
        masks = wrt if one_mask_each and not _is_bool(wrt) else [wrt] * len(skeletons)
        if not isinstance(masks, list | tuple) or len(masks) != len(skeletons):
            raise ValueError(
                f"wrt is a {type(wrt).__name__}, but argnums is a sequence. Give paths, or a tuple "
                f"of {len(skeletons)} trees of bools, one for each differentiated argument."
            )
        pairs = zip(skeletons, masks, strict=True)
        left_out = [s.slots[i] for s, mask in pairs for i in _left_out_by_mask(s.root, mask)]
    for slot in left_out:
        if slot.role is Role.TANGENT:
            slot.role, slot.why, slot.refusal = Role.CONSTANT, "left out by wrt", None
    for skeleton in skeletons:
        skeleton.plain = False


def _left_out_by_paths(slots: list[Leaf], paths: Any) -> list[Leaf]:
    patterns = {_steps(path): path for path in paths}
    # One look-up for each arrangement of wildcards keeps many paths on many leaves linear.
    arrangements = {tuple(step == "*" for step in pattern) for pattern in patterns}
    found: dict[tuple[str, ...], Leaf] = {}
    left_out = []
    for slot in slots:
        steps = _steps(slot.path)
        prefixes = {
            tuple("*" if wild else step for wild, step in zip(wilds, steps, strict=False))
            for wilds in arrangements
            if len(wilds) <= len(steps)
        }
        matched = [prefix for prefix in prefixes if prefix in patterns]
        if not matched:
            left_out.append(slot)
        for pattern in matched:
            if slot.role is Role.TANGENT or pattern not in found:
                found[pattern] = slot
    for pattern, path in patterns.items():
        if pattern not in found:
            known = [slot.path for slot in slots if slot.role is Role.TANGENT]
            raise ValueError(
                f"the wrt path {path!r} matches nothing. {errors.suggest(path, known)} Paths start "
                "inside the differentiated argument; jax_diffspec.explain lists them."
            )
        if (slot := found[pattern]).role is not Role.TANGENT:
            raise ValueError(
                f"the wrt path {path!r} matches no tangent buffer: {slot.path!r} is "
                f"{slot.role.value} ({slot.why}). wrt can only narrow: drop the path, or make the "
                "field tangent."
            )
    return left_out


def _steps(path: str) -> tuple[str, ...]:
    return tuple(path.split(".")) if path else ()


def _is_bool(mask: Any) -> bool:
    return isinstance(mask, bool | np.bool_)


def _left_out_by_mask(node: Node, mask: Any) -> Iterator[int]:
    if _is_bool(mask) or not node.span:
        yield from () if mask else node.span
    elif isinstance(node, Chart):
        # A mask made from the primal has the point's form; one made from a gradient, the tangent's.
        if type(mask) is not node.point.level.cls:
            yield from _left_out_by_mask(node.tangent, mask)
        elif len(list(_left_out_by_mask(node.point, mask))) == len(node.point.span):
            yield from node.span
    elif isinstance(node, Branch) and not is_leaf(mask):
        if type(mask) is node.level.cls:
            masks = node.level.children_of(mask)
        else:
            level, masks = open_node(mask, spec_of(type(mask)))
            by_name = dict(zip(level.names, masks, strict=True))
            fits = by_name.keys() == set(node.level.names)
            masks = [by_name[name] for name in node.level.names] if fits else None
        if masks is None:
            raise _misfit(node, f"a {type(mask).__name__} of another form", node.level.describe())
        for child, child_mask in zip(node.children, masks, strict=True):
            yield from _left_out_by_mask(child, child_mask)
    elif not isinstance(node, Leaf) or node.role is Role.TANGENT:
        raise _misfit(node, repr(mask), "a buffer" if isinstance(node, Leaf) else "a subtree")


def _misfit(node: Node, given: str, wanted: str) -> ValueError:
    return ValueError(
        f"{errors.place('wrt', node.path)} holds {given}, where the argument has {wanted}. Give "
        "paths as strings, or a prefix of the argument's tree with True or False at its leaves."
    )
