"""Selectors: the one language in which `wrt=`, `freeze` and `mask` choose tangent buffers.

A selector is a path pattern, a function of a path and a buffer, a filter of Flax NNX, a collection
of those, or a mask: a prefix of the tree with bools at its leaves. Here `what` is always the name
of the argument that the selector was given as, for errors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from .._declare import errors
from .._declare.field_roles import Role
from .._declare.libraries import nnx
from .._declare.no_tangent import NoTangent
from .._declare.nodes import is_leaf, keyed_children, one_level
from .._declare.subclasses import original_type
from .._declare.types import BoolTree, KeyPath, PyTree, Selector
from .marks import CLASSES_OF_OLD_TREEDEFS
from .parts import Parts, take_apart
from .path_patterns import PathIndex
from .plans import Branch, Leaf, Node, Plan, own_span
from .read_tangent import children_like, describe

_HINT_FOR_ENTRIES = (
    " A selector chooses whole buffers. To move just some entries of one, give wrap_optimizer, "
    "partition or ravel constraints={path: jax_diffspec.constraints.only(index)}."
)


def parameters(tree: PyTree, label: str, wrt: Selector | None = None) -> Parts:
    """A tree that is to be trained, taken apart and narrowed by `wrt`."""
    parts = take_apart(tree, label)
    refuse_lost_marks(parts)
    if wrt is not None:
        (parts,) = narrow([parts], wrt)
    return parts.checked()


def refuse_lost_marks(parts: Parts) -> None:
    """Refuses a tree that was edited after `freeze` so that a frozen buffer might train."""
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


def narrow(trees: list[Parts], wrt: Selector, one_mask_each: bool = False) -> list[Parts]:
    """The trees, without the buffers that `wrt` leaves out."""
    narrowed = []
    for parts, chosen in zip(trees, select(trees, [wrt], "wrt", one_mask_each), strict=True):
        left_out = [leaf.span.start for leaf in parts.plan.leaves if leaf not in chosen]
        narrowed.append(parts.leaving_out(left_out))
    return narrowed


def select(
    trees: list[Parts], selectors: Sequence[Selector], what: str, one_mask_each: bool = False
) -> list[set[Leaf]]:
    """For each tree, the leaves that the selectors choose.

    The selectors are taken in order. Each adds leaves, but a path after a `!` removes them, and if
    it comes first, it removes them from all. With `one_mask_each`, a mask is a sequence that has
    one for each tree.
    """
    members: list[Selector] = []
    for selector in selectors:
        members.extend(_members(selector))

    forest = _Forest(trees, what)
    chosen: set[int] = set()
    for order, member in enumerate(members):
        if not isinstance(member, str):
            chosen.update(forest.by_function_or_mask(member, one_mask_each))
        elif forest.is_exclusion(member):
            if order == 0:
                chosen = set(range(len(forest.leaves)))
            chosen.difference_update(forest.matching(member.removeprefix("!")))
        else:
            matches = forest.matching(member)
            _require_a_tangent([forest.leaves[number] for number in matches], member, what)
            chosen.update(matches)
    return forest.leaves_of_each_tree(chosen)


class _Forest:
    """The leaves of several trees, numbered in one sequence.

    Trees of one form share a plan, and so their `Leaf` objects. Only a number tells those apart.
    """

    def __init__(self, trees: list[Parts], what: str) -> None:
        self.trees = trees
        self.what = what
        self.leaves: list[Leaf] = []
        self.starts: list[int] = []  # The number of each tree's first leaf.
        # A shared NNX Variable trains where it first stands, so any of its paths means that place.
        self.firsts: list[int] = []
        for parts in trees:
            start = len(self.leaves)
            self.starts.append(start)
            self.leaves += parts.plan.leaves
            positions = range(len(parts.leaves))
            self.firsts += [start + parts.plan.first_position(position) for position in positions]

    @functools.cached_property
    def paths(self) -> PathIndex:
        return PathIndex(leaf.path for leaf in self.leaves)

    def is_exclusion(self, pattern: str) -> bool:
        """A key may itself start with `!`, and a pattern that matches such a key means it."""
        return pattern.startswith("!") and not self.paths.match(pattern)

    def matching(self, pattern: str) -> list[int]:
        numbers = by_path(self.paths, self.leaves, pattern, self.what)
        return [self.firsts[number] for number in sorted(numbers)]

    def by_function_or_mask(self, selector: Selector, one_mask_each: bool) -> list[int]:
        own_selectors = _one_for_each_tree(selector, len(self.trees), one_mask_each)
        numbers = []
        for parts, start, own in zip(self.trees, self.starts, own_selectors, strict=True):
            positions = _choose(parts, own, self.what)
            numbers += [self.firsts[start + position] for position in positions]
        if _is_function(selector):
            has_a_tangent = any(self.leaves[number].role is Role.TANGENT for number in numbers)
            if not has_a_tangent:
                raise _chooses_nothing(selector, self.what, self.leaves)
        return numbers

    def leaves_of_each_tree(self, numbers: set[int]) -> list[set[Leaf]]:
        leaf_sets = []
        for parts, start in zip(self.trees, self.starts, strict=True):
            numbered = enumerate(parts.plan.leaves, start)
            leaf_sets.append({leaf for number, leaf in numbered if number in numbers})
        return leaf_sets


# Telling the kinds of selector apart


def _members(selector: Selector) -> Sequence[Selector]:
    """The members of a collection of paths and functions. Any other selector is its only member."""
    if not isinstance(selector, list | tuple | set | frozenset):
        return [selector]
    if not all(isinstance(member, str) or _is_function(member) for member in selector):
        return [selector]  # It is a mask.
    if isinstance(selector, list | tuple):
        return selector
    # A set has no order of its own, so its exclusions come last.
    return sorted(selector, key=lambda member: str(member).startswith("!"))


def _is_function(selector: Selector) -> bool:
    """Being callable is not enough, since a mask in the form of a module is callable too."""
    return callable(selector) and (is_leaf(selector) or type(selector) is jax.tree_util.Partial)


def _is_bool(selector: Selector) -> bool:
    return isinstance(selector, bool | np.bool_)


def _one_for_each_tree(selector: Selector, count: int, one_mask_each: bool) -> Sequence[Selector]:
    if not one_mask_each or _is_bool(selector) or _is_function(selector):
        return [selector] * count
    if not isinstance(selector, list | tuple) or len(selector) != count:
        raise ValueError(
            f"wrt is a {type(selector).__name__}, but argnums is a sequence. Give paths, or a "
            f"tuple of {count} trees of bools, one for each differentiated argument."
        )
    return selector


def _choose(parts: Parts, selector: PyTree, what: str) -> set[int]:
    """The positions in one tree that a filter, a function or a mask chooses."""
    root = parts.plan.root
    if nnx.is_filter(selector):
        accepts = nnx.as_predicate(selector)
        return set(_by_nnx_filter(root, parts.whole(), (), accepts))
    if _is_function(selector):
        return _by_function(parts, selector)
    return set(root.span).difference(_left_out_by_mask(root, selector, what))


def _tangent_paths(leaves: list[Leaf]) -> list[str]:
    return [leaf.path for leaf in leaves if leaf.role is Role.TANGENT]


# Paths


def by_path(paths: PathIndex, leaves: list[Leaf], path: str, what: str) -> set[int]:
    """The numbers of the leaves that a pattern matches. There must be at least one."""
    numbers = paths.match(path)
    if numbers:
        return numbers
    suggestion = errors.suggest(path, _tangent_paths(leaves))
    hint = _HINT_FOR_ENTRIES if "[" in path else ""
    raise ValueError(
        f"the {what} path {path!r} matches nothing. {suggestion} Paths start "
        f"inside the tree; jax_diffspec.explain lists them.{hint}"
    )


def _require_a_tangent(matches: list[Leaf], path: str, what: str) -> None:
    if not any(leaf.role is Role.TANGENT for leaf in matches):
        raise ValueError(
            f"the {what} path {path!r} matches no tangent buffer: {matches[0].path!r} is "
            f"{matches[0].role.value} ({matches[0].why}). A selector can only narrow: drop the "
            "path, or make the field tangent."
        )


# Functions and filters


def _by_function(parts: Parts, accepts: Callable[[str, PyTree], object]) -> set[int]:
    """Asks the function about each point and tangent leaf, under every path that it has."""
    positions: set[int] = set()
    for node in (*parts.plan.movers, *_repeated_tangents(parts.plan)):
        answer = accepts(node.path, parts.whole(node))
        if isinstance(answer, jax.Array | np.ndarray) and answer.size > 1:
            raise ValueError(
                f"a selector gave an array for {node.path!r}, not a bool.{_HINT_FOR_ENTRIES}"
            )
        if answer:
            positions.update(node.span)
    return positions


def _repeated_tangents(plan: Plan) -> Iterator[Leaf]:
    """The later appearances of the shared leaves that train where they first stand."""
    for repeat in plan.repeats:
        for position in repeat.span:
            if plan.leaves[plan.first_position(position)].role is Role.TANGENT:
                yield plan.leaves[position]


def _by_nnx_filter(
    node: Node, value: PyTree, keys: KeyPath, accepts: Callable[[KeyPath, PyTree], object]
) -> Iterator[int]:
    """As `nnx.grad` does, gives a filter the keys and each Variable, and a shared one just once."""
    if isinstance(node, Branch) and node.first:
        return
    if not isinstance(node, Branch) or node.tangent or nnx.is_variable(value):
        if accepts(keys, value):
            yield from node.span
        return
    for child, (key, child_value) in zip(node.children, keyed_children(value), strict=True):
        yield from _by_nnx_filter(child, child_value, (*keys, key), accepts)


def _chooses_nothing(function: Selector, what: str, leaves: list[Leaf]) -> ValueError:
    name = getattr(function, "__name__", function)
    known = _tangent_paths(leaves)
    example = f" such as {known[0]!r}," if known else ""
    return ValueError(
        f"the {what} selector {name} chooses no tangent buffer. "
        f"A function is given a path,{example} and the buffer; jax_diffspec.explain lists them, "
        "and shows what is frozen. Correct the selector, or drop it."
    )


# Masks


def _left_out_by_mask(node: Node, mask: BoolTree, what: str) -> list[int]:
    """The positions under a node for which its mask says `False`."""
    # A mask that was made from a gradient has `NoTangent` where a shared NNX object stands again.
    if mask is NoTangent and isinstance(node, Branch) and node.first:
        return list(node.span)
    if _is_bool(mask) or not node.span:
        return [] if mask else list(node.span)
    if isinstance(node, Leaf):
        if node.role is Role.TANGENT:
            raise _misfit(what, node, mask, repr(mask), "a buffer")
        return []
    # For a point, a mask that was made from a gradient has the form of the tangent.
    if node.tangent and original_type(type(mask)) is not node.cls:
        return _left_out_by_mask(node.tangent, mask, what)

    left_out = []
    for child, child_mask in zip(node.children, _masks_of_children(node, mask, what), strict=True):
        left_out += _left_out_by_mask(child, child_mask, what)
    # A point moves as a whole, unless the mask leaves out all of its own leaves.
    if node.tangent and len(left_out) == len(own_span(node)):
        return list(node.span)
    return left_out


def _masks_of_children(node: Branch, mask: BoolTree, what: str) -> list[BoolTree]:
    """The mask of each child. Any node with the same names may hold them, such as a dict."""
    if is_leaf(mask):
        raise _misfit(what, node, mask, repr(mask), "a subtree")
    if original_type(type(mask)) is node.cls:
        masks = children_like(node, mask)
    else:
        masks = _children_by_name(node, mask)
    if masks is None:
        held = f"a {type(mask).__name__} of another form"
        raise _misfit(what, node, mask, held, describe(node.cls, node.names, node.treedef))
    return masks


def _children_by_name(node: Branch, mask: BoolTree) -> list[BoolTree] | None:
    """The children of a mask in the order of the node's; `None` if their names differ."""
    names, children, _ = one_level(mask)
    by_name = dict(zip(names, children, strict=True))
    if by_name.keys() != set(node.names):
        return None
    return [by_name[name] for name in node.names]


def _misfit(what: str, node: Node, mask: BoolTree, held: str, wanted: str) -> ValueError:
    may_mean_entries = isinstance(node, Leaf) or _holds_an_array_with_axes(mask)
    hint = _HINT_FOR_ENTRIES if may_mean_entries else ""
    return ValueError(
        f"{errors.place(what, node.path)} holds {held}, where the argument has {wanted}. Give "
        "paths as strings, or a prefix of the argument's tree with True or False at its leaves."
        f"{hint}"
    )


def _holds_an_array_with_axes(mask: BoolTree) -> bool:
    return any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(mask))
