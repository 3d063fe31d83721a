"""What is particular to optax: `lookahead`, extra arguments, and the layout of states."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from .._declare.libraries import nnx
from .._declare.types import AnyLeaf, KeyPath, PyTree

OptState: TypeAlias = PyTree
"""The state of an optax transformation."""

StatePath: TypeAlias = tuple[str, ...]
"""The way to a leaf of a state, with each key as a string."""

Update: TypeAlias = Callable[..., tuple[PyTree, OptState]]
"""An optimizer's `update(gradient, state, params)`."""


def library() -> Any:
    """The module `optax`. It is optional, so it is imported only when it is needed."""
    try:
        import optax
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "wrap_optimizer needs optax, an optional extra. Run: pip install optax"
        ) from error
    return optax


def halves(params: PyTree) -> list[PyTree]:
    """The parameters; for `lookahead`, the fast ones, which have a gradient, and the slow."""
    if isinstance(params, library().LookaheadParams):
        return list(params)
    return [params]


def joined(trees: list[PyTree]) -> PyTree:
    """Undoes `halves`."""
    if len(trees) == 1:
        return trees[0]
    return library().LookaheadParams(*trees)


def refuse_shared_halves(params: PyTree) -> None:
    if not isinstance(params, library().LookaheadParams):
        return
    fast = nnx.variables_in(params.fast)
    slow = nnx.variables_in(params.slow)
    if fast.keys() & slow.keys():
        raise ValueError(
            "the fast and the slow parameters share NNX Variables, so they could never differ. "
            "Give LookaheadParams(model, nnx.clone(model))."
        )


def extra_argument(
    name: str,
    value: Any,
    to_params: Callable[[PyTree], PyTree],
    to_free_gradient: Callable[..., PyTree],
) -> Any:
    """Translates an extra argument of `update` from the user's parameters to the free tree."""
    if name == "grad":
        return to_free_gradient(value, "grad=")
    if name not in ("value_fn", "obj_fn", "grad_fn") or value is None:
        return value

    @functools.wraps(value, updated=())  # a line search reads the signature
    def of_free_tree(free: PyTree, *args: Any, **kwargs: Any) -> Any:
        result = value(to_params(free), *args, **kwargs)
        if name == "grad_fn":
            return to_free_gradient(result, "the result of grad_fn", at=free)
        return result

    return of_free_tree


def stored_parameters(state: OptState) -> list[Any]:
    """The copies of the parameters that L-BFGS stores in `update`, and not yet in `init`."""
    return [node.params for node in _nodes(state, library().ScaleByLBFGSState)]


def without_stored_value(state: OptState) -> OptState:
    """The state, with the loss that a line search has stored set to infinity.

    That makes `optax.value_and_grad_from_state` compute the gradient afresh, not reuse its own.
    """
    optax = library()
    searches = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState

    def forgotten(node: Any) -> Any:
        if not isinstance(node, searches):
            return node
        return node._replace(value=jnp.full_like(node.value, jnp.inf))

    return jax.tree.map(forgotten, state, is_leaf=lambda node: isinstance(node, searches))


def names_of_history(state: OptState) -> set[StatePath]:
    """The leaves that describe the loss as a function of all the coordinates together."""
    optax = library()
    types = [optax.ScaleByLBFGSState, optax.contrib.MomoState, optax.contrib.MomoAdamState]
    # A line search starts from the length of its last step.
    types += [optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState]
    return {name for name, _ in _leaves_inside(state, *types)}


def names_of_moments(state: OptState) -> set[StatePath]:
    """The leaves that average each entry's own past gradients, and so can wait for the next."""
    return {name for name, _ in _leaves_inside(state, *_types_of_moments())}


@functools.cache
def _types_of_moments() -> list[type]:
    """The classes of the states with moments, found by making one of each: some are private."""
    optax = library()
    transformations = [
        optax.trace(0.9),
        optax.scale_by_adadelta(),
        optax.scale_by_adam(),
        optax.scale_by_amsgrad(),
        optax.scale_by_belief(),
        optax.scale_by_lion(),
        optax.scale_by_rms(),
        optax.scale_by_rss(),
        optax.scale_by_stddev(),
        optax.scale_by_rms(bias_correction=True),
        optax.scale_by_stddev(bias_correction=True),
    ]
    return [type(jax.eval_shape(each.init, ())) for each in transformations]


def names_of_options(state: OptState) -> set[StatePath]:
    """The leaves that hold what the optimizer was made with."""
    optax = library()
    types = optax.InjectStatefulHyperparamsState, optax.contrib.ScheduleFreeState
    leaves = _leaves_inside(state, *types)
    return {name for name, field in leaves if field in ("hyperparams", "b1")}


def fixed_hyperparameters(state: OptState) -> dict[StatePath, AnyLeaf]:
    """The injected hyperparameters that follow no schedule, and so can be set by hand."""
    cls = library().InjectStatefulHyperparamsState
    found = {}
    for path, node in jax.tree.leaves_with_path(state, lambda node: isinstance(node, cls)):
        if not isinstance(node, cls):
            continue
        for key in sorted(node.hyperparams.keys() - node.hyperparams_states.keys()):
            found[*names(path), "hyperparams", key] = node.hyperparams[key]
        for name, leaf in fixed_hyperparameters(node.inner_state).items():
            found[*names(path), "inner_state", *name] = leaf
    return found


def _leaves_inside(state: OptState, *types: type) -> Iterator[tuple[StatePath, str]]:
    """Each leaf under a named tuple of these types, and the field of that tuple which holds it.

    A leaf under several such tuples comes once for each.
    """

    def is_wanted(node: PyTree) -> bool:
        return isinstance(node, types)

    for path, node in jax.tree.leaves_with_path(state, is_wanted):
        if not is_wanted(node):
            continue
        for field in node._fields:
            prefix = (*names(path), field)
            value = getattr(node, field)
            for name in by_name(value):
                yield (*prefix, *name), field
            for name, inner_field in _leaves_inside(value, *types):
                yield (*prefix, *name), inner_field


def is_placeholder(params: PyTree) -> bool:
    """Whether `params` is what `optax.tree_map_params` gives `init`, to learn a state's form.

    Its class is private, so it is known by being optax's own and having no leaves.
    """
    return type(params).__module__.startswith("optax.") and not jax.tree.leaves(params)


def accepted(update: Update, extra: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments that `update` takes, by its signature.

    The optimizer's type would not tell, for `MultiSteps`.
    """
    if not extra:
        return {}
    parameters = inspect.signature(update).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(extra)
    return {name: value for name, value in extra.items() if name in parameters}


def tied_to_past_parameters(state: OptState) -> list[Any]:
    """The states that depend on past parameters in a way that no shift of them can mend."""
    optax = library()
    return _nodes(state, optax.LookaheadState, optax.contrib.MomoState, optax.contrib.MomoAdamState)


def has_its_classes(state: OptState) -> bool:
    """Whether the state has a named tuple. A checkpoint with no target has only dicts and lists."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, tuple))
    for node in nodes:
        if isinstance(node, tuple) and (hasattr(node, "_fields") or has_its_classes(list(node))):
            return True
    return False


def _nodes(state: OptState, *types: type) -> list[Any]:
    """The outermost nodes of these types in a state."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, types))
    return [node for node in nodes if isinstance(node, types)]


def owners(paths: list[KeyPath], buffers: dict[KeyPath, int]) -> dict[KeyPath, int]:
    """For each of a state's leaves that lies in a copy of the free tree, its buffer's number.

    Args:
        paths: the key paths of all the state's leaves, in order.
        buffers: the number of the buffer at each key path of the free tree.
    """
    return _owners(paths, buffers, depth=0)


def _owners(paths: list[KeyPath], buffers: dict[KeyPath, int], depth: int) -> dict[KeyPath, int]:
    """`owners` for the leaves under one node of the state, which is `depth` keys down."""
    numbers = {}
    for path in paths:
        number = _owner(path, buffers, depth)
        if number is not None:
            numbers[path] = number
    if len(numbers) == len(paths):  # so this node is a copy of the free tree
        return numbers

    in_children: dict[KeyPath, int] = {}
    deeper = [path for path in paths if len(path) > depth]
    for _, of_one_child in itertools.groupby(deeper, key=lambda path: path[depth]):
        in_children |= _owners(list(of_one_child), buffers, depth + 1)
    return in_children


def _owner(path: KeyPath, buffers: dict[KeyPath, int], depth: int) -> int | None:
    """The buffer that a leaf is about, if a copy of the free tree starts `depth` keys down."""
    number = buffers.get(path[depth:])
    if number is not None:
        return number
    # `optax.sm3` keeps a list for each buffer.
    if 0 < depth < len(path) and isinstance(path[-1], jax.tree_util.SequenceKey):
        return buffers.get(path[depth:-1])
    return None


def by_name(state: OptState) -> dict[StatePath, AnyLeaf]:
    """A state's leaves by the names of their keys, which a checkpoint keeps if it loses types."""
    return {names(path): leaf for path, leaf in jax.tree_util.tree_leaves_with_path(state)}


def names(path: KeyPath) -> StatePath:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def is_an_average(state: OptState) -> bool:
    """Whether it is the state of `optax.ema` alone, which is given parameters, not gradients."""
    is_a_chain = isinstance(state, tuple) and not hasattr(state, "_fields")
    if is_a_chain and len(state) == 1:
        return is_an_average(state[0])
    return isinstance(state, library().EmaState)
