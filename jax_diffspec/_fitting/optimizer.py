"""An optax transformation that sees tangent buffers only."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from .._integrations import nnx
from .._integrations import optax as optax_support
from .._selecting.selectors import parameters
from .._spaces.recentring import recentred
from .._tangents.reading import check_shapes
from .._trees.free_tree import FreeTree
from .gradient_shapes import (
    check_state_kept_its_shapes,
    fits_only_by_example,
    read_gradient,
    shapes,
)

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
    optax = optax_support.library()
    wrapper = Wrapper(optax.with_extra_args_support(optimizer), wrt)
    return optax.GradientTransformationExtraArgs(wrapper.init, wrapper.update)


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper:
    inner: Any
    wrt: Any

    def free_trees(self, params: Any, label: str = "params") -> list[FreeTree]:
        return [FreeTree(parameters(x, label, self.wrt)) for x in optax_support.halves(params)]

    def init(self, params: Any) -> Any:
        optax_support.refuse_shared_halves(params)
        return self.inner.init(_free_params(self.free_trees(params)))

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            trees = self.free_trees(updates, "the gradient")
        else:
            trees = self.free_trees(params)
        tree, parts = trees[0], trees[0].parts
        state = nnx.restore_dicts(state, params)

        def to_params(free: Any) -> Any:
            return parts.perturbed(tree.buffers(free))

        def to_free_gradient(gradient: Any, what: str) -> Any:
            return tree.of_arrays(read_gradient(parts, gradient, what))

        gradient = to_free_gradient(updates, "the gradient")
        if gradient is None:  # nothing trains, and optax would take that for missing parameters
            return optax_support.joined([x.parts.derivative([], False) for x in trees]), state
        free = None if params is None else _free_params(trees)
        like = gradient if params is None else free
        state = optax_support.without_former_parameters(state, parts.plan, self.inner.init, like)
        if params is None:
            by_example = fits_only_by_example(self.inner, state, gradient)
        else:
            by_example = shapes(tree.buffers(gradient)) != shapes(parts.buffers)
        for name, value in extra.items():
            extra[name] = optax_support.extra_argument(name, value, to_params, to_free_gradient)

        result, new_state = self.inner.update(gradient, state, free, **extra)

        steps = [result] if len(trees) == 1 else result
        if by_example:
            if params is not None:
                stepped = parts.with_buffers(tree.buffers(steps[0]))
                check_shapes(parts, stepped.leaves, "the gradient")
            check_state_kept_its_shapes(state, new_state)
        if params is not None:
            new_state = recentred(self.inner.init, tree, free, steps[0], new_state)
        each = [x.parts.derivative(x.buffers(y), False) for x, y in zip(trees, steps, strict=True)]
        return optax_support.joined(each), new_state


def _free_params(trees: list[FreeTree]) -> Any:
    return optax_support.joined([tree.of_arrays(tree.parts.buffers) for tree in trees])
