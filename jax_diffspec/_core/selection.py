"""`wrt=`: narrowing one call to fewer tangent buffers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._classes import errors
from .forms import Role
from .parts import Parts, take_apart
from .plan import Branch, Chart, Leaf, Node
from .scan import is_leaf, open_node


def parameters(tree: Any, label: str, wrt: Any = None) -> Parts:
    """A tree that is to be trained, taken apart and narrowed by `wrt`."""
    return narrow([take_apart(tree, label)], wrt)[0].checked()


def narrow(trees: list[Parts], wrt: Any, one_mask_each: bool = False) -> list[Parts]:
    """The trees, with the tangent leaves that `wrt` leaves out made constant."""
    if wrt is None:
        return trees
    paths = [wrt] if isinstance(wrt, str) else wrt
    if isinstance(paths, list | tuple | set | frozenset) and all(type(p) is str for p in paths):
        unmatched = set(
            _left_out_by_paths([x for parts in trees for x in parts.plan.leaves], paths)
        )
        return [
            parts.narrowed(leaf.span.start for leaf in parts.plan.leaves if leaf in unmatched)
            for parts in trees
        ]
    masks = wrt if one_mask_each and not _is_bool(wrt) else [wrt] * len(trees)
    if not isinstance(masks, list | tuple) or len(masks) != len(trees):
        raise ValueError(
            f"wrt is a {type(wrt).__name__}, but argnums is a sequence. Give paths, or a tuple "
            f"of {len(trees)} trees of bools, one for each differentiated argument."
        )
    pairs = zip(trees, masks, strict=True)
    return [
        parts.narrowed(_left_out_by_mask(parts, parts.plan.root, mask)) for parts, mask in pairs
    ]


def _left_out_by_paths(leaves: list[Leaf], paths: Any) -> list[Leaf]:
    patterns = {_steps(path): path for path in paths}
    # One look-up for each arrangement of wildcards keeps many paths on many leaves linear.
    arrangements = {tuple(step == "*" for step in pattern) for pattern in patterns}
    found: dict[tuple[str, ...], Leaf] = {}
    left_out = []
    for leaf in leaves:
        steps = _steps(leaf.path)
        prefixes = {
            tuple("*" if wild else step for wild, step in zip(wilds, steps, strict=False))
            for wilds in arrangements
            if len(wilds) <= len(steps)
        }
        matched = [prefix for prefix in prefixes if prefix in patterns]
        if not matched:
            left_out.append(leaf)
        for pattern in matched:
            if leaf.role is Role.TANGENT or pattern not in found:
                found[pattern] = leaf
    for pattern, path in patterns.items():
        if pattern not in found:
            known = [leaf.path for leaf in leaves if leaf.role is Role.TANGENT]
            raise ValueError(
                f"the wrt path {path!r} matches nothing. {errors.suggest(path, known)} Paths start "
                "inside the differentiated argument; jax_diffspec.explain lists them."
            )
        if (leaf := found[pattern]).role is not Role.TANGENT:
            raise ValueError(
                f"the wrt path {path!r} matches no tangent buffer: {leaf.path!r} is "
                f"{leaf.role.value} ({leaf.why}). wrt can only narrow: drop the path, or make the "
                "field tangent."
            )
    return left_out


def _steps(path: str) -> tuple[str, ...]:
    return tuple(path.split(".")) if path else ()


def _is_bool(mask: Any) -> bool:
    return isinstance(mask, bool | np.bool_)


def _left_out_by_mask(parts: Parts, node: Node, mask: Any) -> Iterator[int]:
    if _is_bool(mask) or not node.span:
        yield from () if mask else node.span
    elif isinstance(node, Chart):
        # A mask made from the primal has the point's form; one made from a gradient, the tangent's.
        if type(mask) is not node.point.form.cls:
            yield from _left_out_by_mask(parts, node.tangent, mask)
        elif len(list(_left_out_by_mask(parts, node.point, mask))) == len(node.point.span):
            yield from node.span
    elif isinstance(node, Branch) and not is_leaf(mask):
        if type(mask) is node.form.cls:
            masks = node.form.children_of(parts.statics[node.number], mask)
        else:
            form, _, masks = open_node(mask)
            by_name = dict(zip(form.names, masks, strict=True))
            fits = by_name.keys() == set(node.form.names)
            masks = [by_name[name] for name in node.form.names] if fits else None
        if masks is None:
            raise _misfit(
                node,
                f"a {type(mask).__name__} of another form",
                node.form.describe(parts.statics[node.number]),
            )
        for child, child_mask in zip(node.children, masks, strict=True):
            yield from _left_out_by_mask(parts, child, child_mask)
    elif not isinstance(node, Leaf) or node.role is Role.TANGENT:
        raise _misfit(node, repr(mask), "a buffer" if isinstance(node, Leaf) else "a subtree")


def _misfit(node: Node, given: str, wanted: str) -> ValueError:
    return ValueError(
        f"{errors.place('wrt', node.path)} holds {given}, where the argument has {wanted}. Give "
        "paths as strings, or a prefix of the argument's tree with True or False at its leaves."
    )
