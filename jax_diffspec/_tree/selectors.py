"""Selectors: the one language in which `wrt=`, `freeze` and `mask` choose tangent buffers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._declare import errors
from .._declare.field_roles import Role
from .._declare.libraries import nnx
from .._declare.no_tangent import NoTangent
from .._declare.nodes import is_leaf, keyed_children, one_level
from .._declare.subclasses import original_type
from .marks import CLASSES_OF_OLD_TREEDEFS
from .parts import Parts, take_apart
from .path_patterns import PathIndex
from .plans import Branch, Leaf, Node, own_span
from .read_tangent import children_like, describe

_ONLY = (
    " A selector chooses whole buffers. To move just some entries of one, give wrap_optimizer, "
    "partition or ravel constraints={path: jax_diffspec.constraints.only(index)}."
)


def parameters(tree: Any, label: str, wrt: Any = None) -> Parts:
    """A tree that is to be trained, taken apart and narrowed by `wrt`."""
    parts = take_apart(tree, label)
    refuse_lost_marks(parts)
    if wrt is not None:
        (parts,) = narrow([parts], wrt)
    return parts.checked()


def refuse_lost_marks(parts: Parts) -> None:
    for node, change, marked_class in parts.plan.stray_marks:
        if marked_class not in CLASSES_OF_OLD_TREEDEFS:
            raise ValueError(
                f"{parts.place(node)} {change}, so it is unclear what should train. Call "
                "jax_diffspec.unfreeze on the tree, and freeze what you mean."
            )
    for node in parts.plan.lost_marks:
        if parts.plan.positions(under=node):
            raise ValueError(
                f"{parts.place(node)} was frozen, but its dict was built anew, without the mark, "
                "so it would train. Freeze the tree again: jax_diffspec.freeze(tree, []) restores "
                "such marks. To train it, call jax_diffspec.unfreeze."
            )


def narrow(trees: list[Parts], wrt: Any, one_mask_each: bool = False) -> list[Parts]:
    """The trees, without the buffers that `wrt` leaves out."""
    chosen = select(trees, [wrt], "wrt", one_mask_each)
    return [
        parts.leaving_out(leaf.span.start for leaf in parts.plan.leaves if leaf not in its_chosen)
        for parts, its_chosen in zip(trees, chosen, strict=True)
    ]


def select(
    trees: list[Parts], selectors: Sequence[Any], what: str, one_mask_each: bool = False
) -> list[set[Leaf]]:
    """For each tree, the leaves that the selectors choose, taken in order."""
    leaves = [leaf for parts in trees for leaf in parts.plan.leaves]
    # Trees of one form share a plan, so a leaf is known here by its number among those of them all.
    starts = [0, *itertools.accumulate(len(parts.leaves) for parts in trees)][:-1]
    # Any path of a shared NNX Variable stands for its first, where it trains.
    firsts = [
        start + parts.plan.first_position(position)
        for parts, start in zip(trees, starts, strict=True)
        for position in range(len(parts.leaves))
    ]
    paths = functools.cache(lambda: PathIndex(leaf.path for leaf in leaves))
    chosen: set[int] = set()
    for order, selector in enumerate(x for given in selectors for x in _listed(given)):
        if isinstance(selector, str) and selector.startswith("!") and not paths().match(selector):
            chosen = set(range(len(leaves))) if order == 0 else chosen
            chosen -= {firsts[i] for i in by_path(paths(), leaves, selector[1:], what)}
        elif isinstance(selector, str):
            matches = [firsts[i] for i in sorted(by_path(paths(), leaves, selector, what))]
            _require_a_tangent([leaves[i] for i in matches], selector, what)
            chosen.update(matches)
        else:
            matches = []
            masks = _one_each(selector, len(trees), one_mask_each)
            for parts, start, mask in zip(trees, starts, masks, strict=True):
                matches += [firsts[start + position] for position in _choose(parts, mask, what)]
            if _is_function(selector) and not any(leaves[i].role is Role.TANGENT for i in matches):
                raise _chooses_nothing(selector, what, leaves)
            chosen.update(matches)
    return [
        {leaf for number, leaf in enumerate(parts.plan.leaves, start) if number in chosen}
        for parts, start in zip(trees, starts, strict=True)
    ]


def _chooses_nothing(selector: Any, what: str, leaves: list[Leaf]) -> ValueError:
    known = [leaf.path for leaf in leaves if leaf.role is Role.TANGENT]
    example = f" such as {known[0]!r}," if known else ""
    return ValueError(
        f"the {what} selector {getattr(selector, '__name__', selector)} chooses no tangent buffer. "
        f"A function is given a path,{example} and the buffer; jax_diffspec.explain lists them, "
        "and shows what is frozen. Correct the selector, or drop it."
    )


def _listed(selector: Any) -> Sequence[Any]:
    """A collection of paths and functions stands for its members."""
    if isinstance(selector, list | tuple | set | frozenset) and all(
        isinstance(x, str) or _is_function(x) for x in selector
    ):
        if isinstance(selector, list | tuple):
            return selector
        return sorted(selector, key=lambda x: str(x).startswith("!"))
    return [selector]


def _is_function(selector: Any) -> bool:
    """A module of bools is callable too."""
    return callable(selector) and (is_leaf(selector) or type(selector) is jax.tree_util.Partial)


def by_path(paths: PathIndex, leaves: list[Leaf], path: str, what: str) -> set[int]:
    found = paths.match(path)
    if not found:
        known = [leaf.path for leaf in leaves if leaf.role is Role.TANGENT]
        raise ValueError(
            f"the {what} path {path!r} matches nothing. {errors.suggest(path, known)} Paths start "
            "inside the tree; jax_diffspec.explain lists them." + (_ONLY if "[" in path else "")
        )
    return found


def _require_a_tangent(matches: list[Leaf], path: str, what: str) -> None:
    if not any(leaf.role is Role.TANGENT for leaf in matches):
        raise ValueError(
            f"the {what} path {path!r} matches no tangent buffer: {matches[0].path!r} is "
            f"{matches[0].role.value} ({matches[0].why}). A selector can only narrow: drop the "
            "path, or make the field tangent."
        )


def _one_each(selector: Any, count: int, one_mask_each: bool) -> Sequence[Any]:
    if not one_mask_each or _is_bool(selector) or _is_function(selector):
        return [selector] * count
    if not isinstance(selector, list | tuple) or len(selector) != count:
        raise ValueError(
            f"wrt is a {type(selector).__name__}, but argnums is a sequence. Give paths, or a "
            f"tuple of {count} trees of bools, one for each differentiated argument."
        )
    return selector


def _choose(parts: Parts, selector: Any, what: str) -> set[int]:
    if nnx.is_filter(selector):
        accepts = nnx.as_predicate(selector)
        return set(_by_nnx_filter(parts.plan.root, parts.whole(), (), accepts))
    if _is_function(selector):
        return set(_by_function(parts, selector))
    root = parts.plan.root
    return set(root.span).difference(_left_out_by_mask(parts, root, selector, what))


def _by_function(parts: Parts, accepts: Callable[[str, Any], Any]) -> Iterator[int]:
    plan = parts.plan
    repeated = [plan.leaves[i] for node in plan.repeats for i in node.span]
    repeated = [
        x for x in repeated if plan.leaves[plan.first_position(x.span.start)].role is Role.TANGENT
    ]
    for node in (*plan.movers, *repeated):
        answer = accepts(node.path, parts.whole(node))
        if isinstance(answer, jax.Array | np.ndarray) and answer.size > 1:
            raise ValueError(f"a selector gave an array for {node.path!r}, not a bool.{_ONLY}")
        if answer:
            yield from node.span


def _by_nnx_filter(
    node: Node, value: Any, keys: tuple[Any, ...], accepts: Callable[[Any, Any], Any]
) -> Iterator[int]:
    """As in `nnx.grad`, it is given a tuple of keys and a Variable, and a shared one only once."""
    if isinstance(node, Branch) and node.first:
        return
    if not isinstance(node, Branch) or node.tangent or nnx.is_variable(value):
        if accepts(keys, value):
            yield from node.span
        return
    for child, (key, its_value) in zip(node.children, keyed_children(value), strict=True):
        yield from _by_nnx_filter(child, its_value, (*keys, key), accepts)


def _is_bool(mask: Any) -> bool:
    return isinstance(mask, bool | np.bool_)


def _left_out_by_mask(parts: Parts, node: Node, mask: Any, what: str) -> list[int]:
    if mask is NoTangent and isinstance(node, Branch) and node.first:  # made from a gradient
        return list(node.span)
    if _is_bool(mask) or not node.span:
        return [] if mask else list(node.span)
    if isinstance(node, Leaf):
        if node.role is Role.TANGENT:
            raise _misfit(what, node, mask, repr(mask), "a buffer")
        return []
    # A mask that was made from a gradient has the form of the tangent.
    if node.tangent and original_type(type(mask)) is not node.cls:
        return _left_out_by_mask(parts, node.tangent, mask, what)
    left_out = []
    for child, its_mask in zip(node.children, _masks_of(node, mask, what), strict=True):
        left_out += _left_out_by_mask(parts, child, its_mask, what)
    if node.tangent and len(left_out) == len(own_span(node)):  # it moves as a whole, or not at all
        return list(node.span)
    return left_out


def _masks_of(node: Branch, mask: Any, what: str) -> Sequence[Any]:
    """The mask of each child. Any node with the same names may hold them, such as a dict."""
    if is_leaf(mask):
        raise _misfit(what, node, mask, repr(mask), "a subtree")
    if original_type(type(mask)) is node.cls:
        masks = children_like(node, mask)
    else:
        names, children, _ = one_level(mask)
        by_name = dict(zip(names, children, strict=True))
        fits = by_name.keys() == set(node.names)
        masks = [by_name[name] for name in node.names] if fits else None
    if masks is None:
        given = f"a {type(mask).__name__} of another form"
        raise _misfit(what, node, mask, given, describe(node.cls, node.names, node.treedef))
    return masks


def _misfit(what: str, node: Node, mask: Any, given: str, wanted: str) -> ValueError:
    of_entries = isinstance(node, Leaf) or any(getattr(x, "ndim", 0) for x in jax.tree.leaves(mask))
    return ValueError(
        f"{errors.place(what, node.path)} holds {given}, where the argument has {wanted}. Give "
        "paths as strings, or a prefix of the argument's tree with True or False at its leaves."
        + (_ONLY if of_entries else "")
    )
