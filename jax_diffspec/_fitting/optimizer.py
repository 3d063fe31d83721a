"""An optax transformation that sees tangent buffers only."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax

from .._classes.no_tangent import NoTangent
from .._integrations import nnx, nnx_changes
from .._integrations.optax_states import without_former_parameters
from .._selecting.selectors import parameters
from .._spaces.recentring import recentred
from .._tangents.pairing import warn_of_other_patterns
from .._tangents.reading import align, check_shapes
from .._trees.free_tree import BareTree
from .._trees.leaves import shape_of

if TYPE_CHECKING:
    import optax


def wrap_optimizer(
    optimizer: optax.GradientTransformation, wrt: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Makes an optax optimizer see, and keep state for, tangent buffers only.

    The optimizer sees the `free` tree of `partition`. Its updates hold `NoTangent` in every other
    slot, so both `jax_diffspec.apply_updates` and `optax.apply_updates` leave those alone. The
    wrapper goes outermost, around `chain`, `MultiSteps` and the like.

    Args:
        optimizer: any optax transformation.
        wrt: narrows it to some tangent buffers, as for `grad`.

    Returns:
        An optax transformation of the user's own parameters and gradients.

    Examples:
        >>> import optax
        >>> A = SparseMatrix.fromdense(jnp.eye(2))
        >>> optimizer = jds.wrap_optimizer(optax.sgd(0.25))
        >>> updates, state = optimizer.update(jds.grad(SparseMatrix.sum)(A), optimizer.init(A), A)
        >>> print(jds.apply_updates(A, updates).data)
        [0.75 0.75]
    """
    try:
        import optax
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "wrap_optimizer needs optax, an optional extra. Run: pip install optax"
        ) from error
    wrapper = Wrapper(optax.with_extra_args_support(optimizer), wrt, optax.LookaheadParams)
    return optax.GradientTransformationExtraArgs(wrapper.init, wrapper.update)


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper:
    inner: Any
    wrt: Any
    lookahead_params: type

    def bare_trees(self, params: Any, label: str = "params") -> list[BareTree]:
        """One, or for `lookahead` two: the fast parameters, which have a gradient, and the slow."""
        trees = params if isinstance(params, self.lookahead_params) else [params]
        return [BareTree(parameters(tree, label, self.wrt)) for tree in trees]  # type: ignore[attr-defined]

    def _joined(self, trees: list[Any]) -> Any:
        return trees[0] if len(trees) == 1 else self.lookahead_params(*trees)

    def init(self, params: Any) -> Any:
        if isinstance(params, self.lookahead_params):
            _refuse_shared_halves(params)
        return self.inner.init(self._joined([x.of_arrays() for x in self.bare_trees(params)]))

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        trees = self.bare_trees(*((updates, "the gradient") if params is None else (params,)))
        bare, state = trees[0], nnx.restore_dicts(state, params)
        gradient = _read_gradient(bare, updates, "the gradient")
        if gradient is None:  # nothing trains, and optax would take that for missing parameters
            return self._joined([x.parts.derivative([], False) for x in trees]), state
        bare_params = None if params is None else self._joined([x.of_arrays() for x in trees])
        like = gradient if params is None else bare_params
        state = without_former_parameters(state, bare.parts.plan, self.inner.init, like)
        if params is None:
            per_example = _check_state(self.inner, state, gradient)
        else:
            per_example = _shapes(bare.buffers(gradient)) != _shapes(bare.parts.buffers)
        extra = {name: _for_bare_tree(bare, name, value) for name, value in extra.items()}
        steps, new_state = self.inner.update(gradient, state, bare_params, **extra)
        steps = [steps] if len(trees) == 1 else steps
        if per_example:
            _check_examples_were_merged(bare, steps[0], state, new_state, params is not None)
        if params is not None:
            new_state = recentred(self.inner.init, bare, bare_params, steps[0], new_state)
        pairs = zip(trees, steps, strict=True)
        return self._joined([x.parts.derivative(x.buffers(y), False) for x, y in pairs]), new_state


def _refuse_shared_halves(params: Any) -> None:
    fast, slow = ({id(x) for _, x in nnx_changes.objects_in({"": half})} for half in params)
    if fast & slow:
        raise ValueError(
            "the fast and the slow parameters share NNX Variables, so they could never differ. "
            "Give LookaheadParams(model, nnx.clone(model))."
        )


def _for_bare_tree(bare: BareTree, name: str, value: Any) -> Any:
    """One of optax's extra arguments, which the user wrote for their own parameters."""
    if name == "grad":
        return _read_gradient(bare, value, "grad=")
    if name not in ("value_fn", "obj_fn", "grad_fn") or value is None:
        return value

    @functools.wraps(value, updated=())  # a line search reads the signature
    def on_bare(tree: Any, *args: Any, **kwargs: Any) -> Any:
        result = value(bare.parts.perturbed(bare.buffers(tree)), *args, **kwargs)
        return (
            _read_gradient(bare, result, "the result of grad_fn") if name == "grad_fn" else result
        )

    return on_bare


def _read_gradient(bare: BareTree, gradient: Any, what: str) -> Any:
    """It may have one more leading axis in every buffer, for examples."""
    parts = bare.parts
    found = align(parts, gradient, what)
    buffers = [found[i] for i in parts.chosen]
    for path, buffer in zip(parts.paths, buffers, strict=True):
        if buffer is NoTangent:
            raise ValueError(
                f"{what} has NoTangent at {path!r}, which the optimizer trains, so weight decay or "
                "momentum would move it. Give wrap_optimizer the same wrt= as the gradient, or "
                "freeze the field."
            )
    if _one_example(buffers) != _shapes(parts.buffers):
        check_shapes(parts, found, what)
    warn_of_other_patterns(parts, found, gradient, what)
    return bare.of_arrays(buffers)


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [shape_of(leaf) for leaf in jax.tree.leaves(tree)]


def _one_example(tree: Any) -> list[tuple[int, ...]] | None:
    """The shapes without their first axis, if they share one."""
    shapes = _shapes(tree)
    shared = len({shape[:1] for shape in shapes}) == 1 and all(shapes)
    return [shape[1:] for shape in shapes] if shared else None


def _check_state(inner: Any, state: Any, gradient: Any) -> bool:
    """With no parameters to compare it with, a gradient could broadcast against the state.

    True if it fits only as a gradient for each example.
    """
    misfit = _first_misfit(jax.eval_shape(inner.init, gradient), state)
    if misfit and _one_example(gradient) is not None:
        one = jax.eval_shape(lambda g: inner.init(jax.tree.map(lambda x: x[0], g)), gradient)
        if not _first_misfit(one, state):
            return True
    if misfit:
        raise ValueError(misfit)
    return False


def _check_examples_were_merged(
    bare: BareTree, steps: Any, state: Any, new_state: Any, knows_shapes: bool
) -> None:
    """An axis of examples is for an optimizer such as `dpsgd`. Any other would broadcast it."""
    parts = bare.parts
    if knows_shapes:
        check_shapes(parts, parts.with_buffers(bare.buffers(steps)).leaves, "the gradient")
    misfit = _first_misfit(new_state, state)
    if misfit:
        raise ValueError(misfit)


def _first_misfit(wanted: Any, state: Any) -> str | None:
    held = dict(jax.tree_util.tree_leaves_with_path(state))
    for path, leaf in jax.tree_util.tree_leaves_with_path(wanted):
        if shape_of(held.get(path, leaf)) != shape_of(leaf):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            return (
                f"the gradient for the state at {name!r} has shape {shape_of(leaf)}, but the state "
                f"has {shape_of(held[path])}. Nothing is broadcast: give the parameter's shape."
            )
    return None
