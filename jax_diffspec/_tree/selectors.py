"""Selectors: the one language in which `wrt=`, `freeze` and `mask` choose tangent buffers.

A selector is a path pattern, a function of a path and a buffer, a class, a filter of Flax NNX, a
collection of those, or a mask: a prefix of the tree with bools at its leaves. Here `what` is always
the name of the argument that the selector was given as, for errors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from numbers import Number

import jax
import numpy as np

from .._declare import errors, frameworks
from .._declare.field_roles import Role
from .._declare.frameworks import traits_of
from .._declare.leaf_kinds import ARRAYS, Kind, is_tracer
from .._declare.no_tangent import NoTangent
from .._declare.nodes import is_leaf, keyed_children, one_level
from .._declare.subclasses import original_type
from .._declare.types import BoolTree, KeyPath, PyTree, Selector
from .parts import Parts
from .path_patterns import PathIndex, names
from .plans import Branch, Leaf, Node, Plan, own_span
from .read_tangent import children_like, describe

_HINT_FOR_ENTRIES = (
    " A selector chooses whole buffers. To move just some entries of one, give wrap_optimizer, "
    "partition or ravel constraints={path: jax_diffspec.constraints.only(index)}."
)


def select(
    trees: list[Parts],
    selectors: Sequence[Selector],
    what: str,
    one_mask_each: bool = False,
    needs_asking: bool = False,
) -> list[set[Leaf]]:
    """For each tree, the leaves that the selectors choose.

    The selectors are taken in order. Each adds leaves, but a path after a `!` removes them, and if
    it comes first, it removes them from all. With `one_mask_each`, a mask is a sequence that has
    one for each tree. With `needs_asking`, an optional leaf is chosen only by a selector that means
    its Variable, and not by one that means a node above that.
    """
    forest = _Forest(trees, what, needs_asking)
    chosen: set[int] = set()
    for order, member in enumerate(members_of(selectors)):
        if forest.names_only_blanks(member):
            continue
        if not isinstance(member, str):
            chosen.update(forest.by_function_or_mask(member, one_mask_each))
        elif forest.is_exclusion(member):
            if order == 0:
                chosen = forest.everything()
            chosen.difference_update(forest.matching(member.removeprefix("!")))
        else:
            chosen.update(forest.by_pattern(member))
    return forest.leaves_of_each_tree(chosen)


class _Forest:
    """The leaves of several trees, numbered in one sequence.

    Trees of one form share a plan, and so their `Leaf` objects. Only a number tells those apart.
    """

    def __init__(self, trees: list[Parts], what: str, needs_asking: bool) -> None:
        self.trees = trees
        self.needs_asking = needs_asking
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

    def names_only_blanks(self, selector: Selector) -> bool:
        """Whether a mask's path or class means nothing but a `None`, or the nodes above one.

        A mask is often made from the tree that an optimizer sees, where `None` stands for what is
        frozen. A selector that suits the whole model must suit each stage of its training.
        """
        if self.what != "mask":
            return False
        branches = [branch for parts in self.trees for branch in parts.plan.branches]
        if isinstance(selector, type):
            spans = [branch.span for branch in branches if issubclass(branch.cls, selector)]
            return bool(spans) and not any(spans)
        if not isinstance(selector, str) or self.paths.match(selector):
            return False
        return bool(PathIndex(each.path for each in branches if not each.span).match(selector))

    def matching(self, pattern: str) -> list[int]:
        if self.names_only_blanks(pattern):
            return []
        numbers = by_path(self.paths, self.leaves, pattern, self.what)
        return [self.firsts[number] for number in sorted(numbers)]

    def everything(self) -> set[int]:
        numbered = enumerate(self.leaves)
        return {number for number, leaf in numbered if not self._is_unasked(leaf, pattern="")}

    def by_pattern(self, pattern: str) -> list[int]:
        numbers = sorted(by_path(self.paths, self.leaves, pattern, self.what))
        asked = [self.firsts[n] for n in numbers if not self._is_unasked(self.leaves[n], pattern)]
        if not any(map(self._may_train, asked)):
            raise _no_tangent(self.leaves[self.firsts[numbers[0]]], pattern, self.what)
        return asked

    def _may_train(self, number: int) -> bool:
        """A mask may mean what is frozen, since it serves each stage of training."""
        is_tangent = self.leaves[number].role is Role.TANGENT
        return is_tangent or (self.what == "mask" and number in self._frozen)

    @functools.cached_property
    def _frozen(self) -> set[int]:
        pairs = zip(self.trees, self.starts, strict=True)
        return {start + position for parts, start in pairs for position in parts.plan.frozen}

    def _is_unasked(self, leaf: Leaf, pattern: str) -> bool:
        if not self.needs_asking or leaf.variable_path is None:
            return False
        return not (names(pattern, leaf.variable_path) or names(pattern, leaf.path))

    def by_function_or_mask(self, selector: Selector, one_mask_each: bool) -> list[int]:
        own_selectors = _one_for_each_tree(selector, len(self.trees), one_mask_each)
        numbers = []
        for parts, start, own in zip(self.trees, self.starts, own_selectors, strict=True):
            optional = set(parts.plan.optional) if self.needs_asking else set()
            positions = _choose(parts, own, self.what, optional)
            numbers += [self.firsts[start + position] for position in positions]
        # A tree need not hold every kind of value that is to be frozen.
        may_choose_nothing = _is_a_class_of_values(selector) and self.what != "wrt"
        must_choose = _is_function(selector) and not may_choose_nothing
        if must_choose and not any(map(self._may_train, numbers)):
            raise _chooses_nothing(selector, self.what, self.leaves)
        return numbers

    def leaves_of_each_tree(self, numbers: set[int]) -> list[set[Leaf]]:
        leaf_sets = []
        for parts, start in zip(self.trees, self.starts, strict=True):
            numbered = enumerate(parts.plan.leaves, start)
            leaf_sets.append({leaf for number, leaf in numbered if number in numbers})
        return leaf_sets


# Telling the kinds of selector apart


def members_of(selectors: Sequence[Selector]) -> list[Selector]:
    """The selectors in order, with the members of each collection in its place."""
    members: list[Selector] = []
    for selector in selectors:
        members.extend(_members(selector))
    return members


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


def _is_a_class_of_values(selector: Selector) -> bool:
    return isinstance(selector, type) and issubclass(selector, (*ARRAYS, Number))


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


def _choose(parts: Parts, selector: PyTree, what: str, optional: set[int]) -> set[int]:
    """The positions in one tree that a filter, a class, a function or a mask chooses.

    Those in `optional` are not chosen along with a node above their Variable.
    """
    root = parts.plan.root
    if frameworks.is_filter(selector):
        if what == "mask" and not parts.plan.has_mutables and frameworks.reads_variables(selector):
            raise ValueError(
                f"the mask selector {selector!r} asks for Variables, but this tree has none. "
                "nnx.Optimizer takes them out, so choose by paths there, such as '**.lora_*'."
            )
        accepts = frameworks.as_predicate(selector)
        return set(_by_filter(root, parts.whole(), (), accepts))
    if _is_a_class_of_values(selector):
        return _of_class(parts, selector) - optional
    if isinstance(selector, type):
        return _under_class(parts.plan, selector) - optional
    if _is_function(selector):
        return _by_function(parts, selector)
    return set(root.span).difference(_left_out_by_mask(root, selector, what, optional))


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


def _no_tangent(match: Leaf, path: str, what: str) -> ValueError:
    if match.role is Role.TANGENT:
        return ValueError(
            f"the {what} path {path!r} matches no Param. To train the Variable "
            f"{match.variable_path!r}, give that path, or its class."
        )
    cure = (
        "A selector can only narrow: drop the path, or make the field tangent. To train a constant "
        "in one instance, name it in jax_diffspec.unfreeze."
    )
    if what == "unfreeze":
        cure = (
            "To train a constant, end the path with the name of its field, which must hold floats: "
            "2.0, and not 2. In an NNX module, put a bare array into a Variable."
        )
    return ValueError(
        f"the {what} path {path!r} matches no tangent buffer: {match.path!r} is "
        f"{match.role.value} ({match.why}). {cure}"
    )


# Classes


def _under_class(plan: Plan, cls: type) -> set[int]:
    """The positions under each node that is an instance of the class."""
    positions: set[int] = set()
    for branch in plan.branches:
        if issubclass(branch.cls, cls) and branch.span.start not in plan.in_spaces:
            positions.update(branch.span)
    return positions


def _of_class(parts: Parts, cls: type) -> set[int]:
    """The positions of the buffers of this class, and of each point whose floats all are."""
    positions: set[int] = set()
    for node in parts.plan.movers:
        floats = [at for at in own_span(node) if parts.plan.leaves[at].kind is Kind.FLOAT]
        values = parts.choosing(floats).buffers
        if any(map(is_tracer, values)):
            raise TypeError(
                f"{parts.place(node)} is a tracer, which no longer shows whether it was a "
                f"{cls.__name__}. Choose by that class once, outside jit and the other transforms."
            )
        if values and all(isinstance(value, cls) for value in values):
            positions.update(node.span)
    return positions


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


def _by_filter(
    node: Node, value: PyTree, keys: KeyPath, accepts: Callable[[KeyPath, PyTree], object]
) -> Iterator[int]:
    """As `nnx.grad` does, gives a filter the keys and each Variable, and a shared one just once."""
    if isinstance(node, Branch) and node.first:
        return
    if not isinstance(node, Branch) or node.tangent or traits_of(value.__class__).is_variable:
        if accepts(keys, value):
            yield from node.span
        return
    for child, (key, child_value) in zip(node.children, keyed_children(value), strict=True):
        yield from _by_filter(child, child_value, (*keys, key), accepts)


def _chooses_nothing(function: Selector, what: str, leaves: list[Leaf]) -> ValueError:
    name = getattr(function, "__name__", function)
    known = _tangent_paths(leaves)
    example = f" such as {known[0]!r}," if known else ""
    meaning = (
        "A class chooses the buffers under its instances"
        if isinstance(function, type)
        else f"A function is given a path,{example} and the buffer"
    )
    return ValueError(
        f"the {what} selector {name} chooses no tangent buffer. {meaning}; jax_diffspec.explain "
        "lists them, and shows what is frozen. Correct the selector, or drop it."
    )


# Masks


def _left_out_by_mask(node: Node, mask: BoolTree, what: str, optional: set[int]) -> list[int]:
    """The positions under a node for which its mask says `False`."""
    # A mask that was made from a gradient has `NoTangent` where a shared NNX object stands again.
    if mask is NoTangent and isinstance(node, Branch) and node.first:
        return list(node.span)
    if _is_bool(mask) or not node.span:
        if not mask:
            return list(node.span)
        is_above_variables = isinstance(node, Branch) and not traits_of(node.cls).is_optional
        return list(optional.intersection(node.span)) if optional and is_above_variables else []
    if isinstance(node, Leaf):
        if node.role is Role.TANGENT:
            raise _misfit(what, node, mask, repr(mask), "a buffer")
        return []
    # For a point, a mask that was made from a gradient has the form of the tangent.
    if node.tangent and original_type(type(mask)) is not node.cls:
        return _left_out_by_mask(node.tangent, mask, what, optional)

    left_out = []
    for child, child_mask in zip(node.children, _masks_of_children(node, mask, what), strict=True):
        left_out += _left_out_by_mask(child, child_mask, what, optional)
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
    keys, children, _ = one_level(mask)
    by_name = dict(zip(keys, children, strict=True))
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
