"""What is particular to optax: `lookahead`, extra arguments, and the layout of states."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .._declare.libraries import nnx

KeyPath = tuple[Any, ...]
StatePath = tuple[str, ...]


def library() -> Any:
    try:
        import optax
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "wrap_optimizer needs optax, an optional extra. Run: pip install optax"
        ) from error
    return optax


def halves(params: Any) -> list[Any]:
    """The parameters; for `lookahead`, the fast ones, which have a gradient, and the slow."""
    return list(params) if isinstance(params, library().LookaheadParams) else [params]


def joined(trees: list[Any]) -> Any:
    """Undoes `halves`."""
    return trees[0] if len(trees) == 1 else library().LookaheadParams(*trees)


def refuse_shared_halves(params: Any) -> None:
    if not isinstance(params, library().LookaheadParams):
        return
    fast, slow = (nnx.variables_in(half).keys() for half in params)
    if fast & slow:
        raise ValueError(
            "the fast and the slow parameters share NNX Variables, so they could never differ. "
            "Give LookaheadParams(model, nnx.clone(model))."
        )


def extra_argument(
    name: str,
    value: Any,
    to_params: Callable[[Any], Any],
    to_free_gradient: Callable[..., Any],
) -> Any:
    """An extra argument of `update`, written for the user's parameters, for the free tree."""
    if name == "grad":
        return to_free_gradient(value, "grad=")
    if name not in ("value_fn", "obj_fn", "grad_fn") or value is None:
        return value

    @functools.wraps(value, updated=())  # a line search reads the signature
    def of_free_tree(free: Any, *args: Any, **kwargs: Any) -> Any:
        result = value(to_params(free), *args, **kwargs)
        if name == "grad_fn":
            return to_free_gradient(result, "the result of grad_fn", at=free)
        return result

    return of_free_tree


def stored_parameters(state: Any) -> list[Any]:
    """The copies that only `update` stores, which `init` therefore does not reveal."""
    return [node.params for node in _nodes(state, library().ScaleByLBFGSState)]


def without_stored_value(state: Any) -> Any:
    """With an infinite value, `value_and_grad_from_state` computes the gradient afresh."""
    optax = library()
    searches = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState

    def forgotten(node: Any) -> Any:
        if not isinstance(node, searches):
            return node
        return node._replace(value=jnp.full_like(node.value, jnp.inf))

    return jax.tree.map(forgotten, state, is_leaf=lambda node: isinstance(node, searches))


def names_of_history(state: Any) -> set[StatePath]:
    """The leaves that describe the loss as a function of all the coordinates together."""
    optax = library()
    types = optax.ScaleByLBFGSState, optax.contrib.MomoState, optax.contrib.MomoAdamState
    return {name for name, _ in _inside(state, *types)}


def names_of_moments(state: Any) -> set[StatePath]:
    """The leaves that average each entry's own past gradients, and so can wait for the next."""
    return {name for name, _ in _inside(state, *_types_of_moments())}


@functools.cache
def _types_of_moments() -> list[type]:
    """By example, since optax does not export them all."""
    optax = library()
    kinds = ["adadelta", "adam", "amsgrad", "belief", "lion", "rms", "rss", "stddev"]
    steps = [optax.trace(0.9), *(getattr(optax, f"scale_by_{kind}")() for kind in kinds)]
    steps += [f(bias_correction=True) for f in (optax.scale_by_rms, optax.scale_by_stddev)]
    return [type(jax.eval_shape(step.init, ())) for step in steps]


def names_of_options(state: Any) -> set[StatePath]:
    """The leaves that hold what the optimizer was made with."""
    optax = library()
    types = optax.InjectStatefulHyperparamsState, optax.contrib.ScheduleFreeState
    return {name for name, field in _inside(state, *types) if field in ("hyperparams", "b1")}


def _inside(state: Any, *types: type) -> Iterator[tuple[StatePath, str]]:
    """Each leaf under a node of these types, and the field of that node which holds it."""
    for path, node in jax.tree.leaves_with_path(state, lambda node: isinstance(node, types)):
        for field in node._fields if isinstance(node, types) else ():  # type: ignore[attr-defined]
            prefix, value = (*names(path), field), getattr(node, field)
            yield from (((*prefix, *name), field) for name in by_name(value))
            yield from (((*prefix, *name), inner) for name, inner in _inside(value, *types))


def is_placeholder(params: Any) -> bool:
    """Whether it is what `optax.tree_map_params` gives `init`, to learn the form of the state."""
    return type(params).__module__.startswith("optax.") and not jax.tree.leaves(params)


def accepted(update: Callable[..., Any], extra: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments that it takes. The type of `MultiSteps` does not tell."""
    parameters = inspect.signature(update).parameters if extra else {}
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    return {name: value for name, value in extra.items() if takes_any or name in parameters}


def tied_to_past_parameters(state: Any) -> list[Any]:
    """The states that depend on past parameters in a way that no shift of them can mend."""
    optax = library()
    return _nodes(state, optax.LookaheadState, optax.contrib.MomoState, optax.contrib.MomoAdamState)


def with_a_learned_step_size(state: Any) -> str | None:
    """The name of a part of the state that sets the step size from the distance travelled."""
    contrib = library().contrib
    found = _nodes(state, contrib.DAdaptAdamWState, contrib.ProdigyState, contrib.MechanicState)
    return type(found[0]).__name__ if found else None


def _nodes(state: Any, *types: type) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, types))
    return [node for node in nodes if isinstance(node, types)]


def owners(paths: list[KeyPath], buffers: dict[KeyPath, int]) -> dict[KeyPath, int]:
    """The number of the buffer for each of these paths that lies in a copy of the free tree."""
    return _owners(paths, buffers, depth=0)


def _owners(paths: list[KeyPath], buffers: dict[KeyPath, int], depth: int) -> dict[KeyPath, int]:
    def owner(path: KeyPath) -> int | None:
        # `sm3` keeps a list for each buffer.
        in_list = 0 < depth < len(path) and isinstance(path[-1], jax.tree_util.SequenceKey)
        return buffers.get(path[depth:], buffers.get(path[depth:-1]) if in_list else None)

    found = {path: number for path in paths if (number := owner(path)) is not None}
    if len(found) == len(paths):
        return found
    found = {}
    deeper = (path for path in paths if len(path) > depth)
    for _, group in itertools.groupby(deeper, key=lambda path: path[depth]):
        found |= _owners(list(group), buffers, depth + 1)
    return found


def by_name(state: Any) -> dict[tuple[str, ...], Any]:
    """The leaves by the names of their steps, which a checkpoint keeps where it loses types."""
    return {names(path): leaf for path, leaf in jax.tree_util.tree_leaves_with_path(state)}


def names(path: KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def is_an_average(state: Any) -> bool:
    """Whether it is the state of `optax.ema` alone, which is given parameters, not gradients."""
    if isinstance(state, tuple) and not hasattr(state, "_fields") and len(state) == 1:  # a chain
        return is_an_average(state[0])
    return isinstance(state, library().EmaState)
