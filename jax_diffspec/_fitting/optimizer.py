"""An optax transformation that sees tangent buffers only."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from .._integrations import nnx
from .._integrations import optax as optax_support
from .._integrations.equinox import as_updates
from .._selecting.selectors import parameters
from .._spaces.recentring import recentred
from .._tangents.reading import check_shapes
from .._trees.free_tree import FreeTree
from .._trees.leaves import is_array
from .assigning import assign
from .coordinates import Coordinates
from .gradient_shapes import (
    check_state_kept_its_shapes,
    fits_only_by_example,
    read_gradient,
    shapes,
)
from .position import ConstrainedState, Position, kept

if TYPE_CHECKING:
    import optax


def wrap_optimizer(
    optimizer: optax.GradientTransformation, wrt: Any = None, *, constraints: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Makes an optax optimizer see, and keep state for, tangent buffers only.

    The optimizer sees the `free` tree of `partition`. Its updates hold `NoTangent` in every other
    slot, so both `jax_diffspec.apply_updates` and `optax.apply_updates` leave those alone. The
    wrapper goes outermost, around `chain`, `MultiSteps` and the like.

    Where a buffer has a constraint, the optimizer sees its free coordinates and their gradient.
    The updates come back in natural units, and `update` needs `params`. If any buffer is kept in a
    set, the optimizer's own state is `state.inner`.

    Args:
        optimizer: any optax transformation.
        wrt: narrows it to some tangent buffers, as for `grad`.
        constraints: a dict from path patterns to constraints, which adds to those of the fields.
            A later entry wins, and `None` lifts one.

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
    constraints = dict(constraints) if isinstance(constraints, Mapping) else constraints
    wrapper = Wrapper(optax.with_extra_args_support(optimizer), wrt, constraints)
    return optax.GradientTransformationExtraArgs(wrapper.init, wrapper.update)


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper:
    inner: Any
    wrt: Any
    constraints: Any = None  # a released pickle has none

    def coordinates(self, params: Any, label: str = "params") -> list[Coordinates]:
        """Those of the parameters; for `lookahead`, of each half."""
        halves = [parameters(x, label, self.wrt) for x in optax_support.halves(params)]
        return [Coordinates(parts, assign(parts, self.constraints)) for parts in halves]

    def init(self, params: Any) -> Any:
        optax_support.refuse_shared_halves(params)
        starts = [(x, x.start()) for x in self.coordinates(params)]
        free = optax_support.joined([FreeTree(x.parts).of_arrays(start) for x, start in starts])
        state = self.inner.init(free)
        if not starts[0][0].sets:
            return state
        coordinates = optax_support.joined([kept(x, start) for x, start in starts])
        # A copy, since the optimizer may keep these arrays too, and none can be donated twice.
        return ConstrainedState(state, jax.tree.map(jnp.copy, coordinates))

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if optax_support.is_an_average(state):
            _refuse_to_drop_buffers(updates, self.wrt)
        positions, state = self._resume(updates, nnx.restore_dicts(state, params), params)
        here, tree, parts = positions[0], positions[0].tree, positions[0].parts
        stored = optax_support.stored_gradients(state) if here.coordinates.constrained else []

        def to_free_gradient(gradient: Any, what: str, at: Any = None) -> Any:
            return here.free_gradient(read_gradient(parts, gradient, what), at, stored)

        gradient = to_free_gradient(updates, "the gradient")
        if gradient is None:  # nothing trains, and optax would take that for missing parameters
            return optax_support.joined(
                [as_updates(x.parts, [], updates) for x in positions]
            ), state
        free = None
        if params is not None:
            free = optax_support.joined([x.tree.of_arrays(x.free) for x in positions])
        like = gradient if params is None else free
        state = optax_support.without_former_parameters(state, parts.plan, self.inner.init, like)
        if params is None:
            by_example = fits_only_by_example(self.inner, state, gradient)
        else:
            by_example = shapes(tree.buffers(gradient)) != shapes(here.free)
        for name, value in extra.items():
            extra[name] = optax_support.extra_argument(name, value, here.params, to_free_gradient)

        result, new_state = self.inner.update(gradient, state, free, **extra)

        steps = [result] if len(positions) == 1 else result
        if by_example:
            if params is not None:
                stepped = parts.with_buffers(tree.buffers(steps[0]))
                check_shapes(parts.with_buffers(here.free), stepped.leaves, "the gradient")
            check_state_kept_its_shapes(state, new_state)
        if params is not None:
            new_state = recentred(self.inner.init, tree, free, steps[0], new_state)
        moves = [x.after(step) for x, step in zip(positions, steps, strict=True)]
        if here.coordinates.sets:
            new_state = ConstrainedState(new_state, optax_support.joined([x for _, x in moves]))
        pairs = zip(positions, moves, strict=True)
        return optax_support.joined(
            [as_updates(x.parts, move, updates) for x, (move, _) in pairs]
        ), new_state

    def _resume(self, updates: Any, state: Any, params: Any) -> tuple[list[Position], Any]:
        """The position of each half of the parameters, and the state of the inner optimizer."""
        if params is not None:
            halves = self.coordinates(params)
        else:
            halves = self.coordinates(updates, "the gradient")
            if halves[0].constrained:
                raise ValueError(
                    f"{halves[0].place(min(halves[0].constrained))} has a constraint, so update "
                    "needs the parameters. Call update(gradient, state, params)."
                )
        if not isinstance(state, ConstrainedState):
            return [Position(x, None) for x in halves], state
        pairs = zip(halves, optax_support.halves(state.free_coordinates), strict=True)
        return [Position(x, its_own) for x, its_own in pairs], state.inner


def _refuse_to_drop_buffers(tree: Any, wrt: Any) -> None:
    parts = parameters(tree, "the tree", wrt)
    for position in sorted(set(range(len(parts.leaves))).difference(parts.chosen)):
        if is_array(parts.leaves[position]):
            raise ValueError(
                f"{parts.place(position)} does not train, so a wrapped optax.ema would leave it "
                "out of the average. Average parameters with "
                "jax_diffspec.tree.map(f, average, params, frozen=True)."
            )
