"""`check_grads`: derivatives against finite differences, one tangent buffer at a time."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.types import PyTree
from .._tree.parts import Parts
from .._tree.spaces.conversion import buffers_around
from .._tree.training import all_tangents

Arrays = list[jax.Array]
FlatFunction = Callable[[Arrays], Arrays]
Wide: TypeAlias = Any  # a NumPy array or number in double precision, real or complex

_DIRECTIONS = 2  # one random direction can hide an error by chance


def check_grads(
    f: Callable[..., PyTree],
    args: Sequence[PyTree],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
) -> None:
    """Checks derivatives against finite differences, one tangent buffer at a time.

    Args:
        f: a function of any trees.
        args: the arguments at which to check.
        order: the highest order of derivative.
        modes: `"fwd"`, `"rev"` or both. A `custom_vjp` has no forward mode.
        atol: the absolute tolerance, on top of the estimated error of the differences. It defaults
            to what the dtype allows.
        rtol: the relative tolerance, likewise.

    Raises:
        AssertionError: naming the mode, the order and the buffer whose derivative is wrong.

    Examples:
        >>> jds.check_grads(lambda p: p["w"] ** p["power"], ({"w": 2.0, "power": 3},), order=2)
    """
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if not modes or not set(modes) <= {"fwd", "rev"} or order < 1:
        raise ValueError(
            f"check_grads got order={order} and modes={modes}. Give an order of 1 or more, and "
            "modes from 'fwd' and 'rev'."
        )
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a {type(args).__name__}. Pass a tuple of the arguments of f.")
    inputs = [all_tangents(arg, f"argument {number}") for number, arg in enumerate(args)]
    point: Arrays = []
    input_names: list[str] = []
    for parts in inputs:
        point += map(jnp.asarray, parts.buffers)
        input_names += _names(parts)

    def evaluate(buffers: Arrays) -> Parts:
        remaining = iter(buffers)
        moved_args = []
        for parts in inputs:
            own_buffers = [next(remaining) for _ in parts.chosen]
            moved_args.append(parts.perturbed(own_buffers))
        return all_tangents(f(*moved_args), "the output")

    output_at_point = evaluate(point)
    if not point or not output_at_point.chosen:
        raise ValueError(
            "there is nothing to check: the arguments or the output hold no tangent buffer. "
            "jax_diffspec.explain shows why."
        )

    def flat(buffers: Arrays) -> Arrays:
        output_buffers = buffers_around(output_at_point, evaluate(buffers))
        return [jnp.asarray(buffer) for buffer in output_buffers]

    checker = _Checker(point, input_names, modes, atol, rtol)
    checker.check(_Subject(flat, _names(output_at_point), inner_modes=()), order)


def _names(parts: Parts) -> list[str]:
    return [parts.place(position) for position in parts.chosen]


class _Subject(NamedTuple):
    """A function whose first derivatives are checked: the user's, or a derivative of that."""

    function: FlatFunction
    output_names: list[str]
    inner_modes: tuple[str, ...]  # the modes that made it from the user's function, last first


class _Slope(NamedTuple):
    """A derivative in one direction, by finite differences, and an estimate of its error."""

    value: Wide
    error: float


@dataclasses.dataclass
class _Checker:
    """Compares autodiff with finite differences at `point`, which has all the tangent buffers."""

    point: Arrays
    input_names: list[str]
    modes: tuple[str, ...]
    atol: float | None
    rtol: float | None
    rng: np.random.Generator = dataclasses.field(default_factory=lambda: np.random.default_rng(0))

    def check(self, subject: _Subject, order: int) -> None:
        """Checks the first derivatives, and then those of each mode's derivative, up to `order`."""
        values = subject.function(self.point)
        for index, buffer in enumerate(self.point):
            if not buffer.size:
                continue
            for _ in range(_DIRECTIONS):
                self._check_buffer(subject, values, index)
        if order > 1 and "fwd" in self.modes:
            self.check(self._forward_derivative(subject), order - 1)
        if order > 1 and "rev" in self.modes:
            self.check(self._reverse_derivative(subject, values), order - 1)

    def _forward_derivative(self, subject: _Subject) -> _Subject:
        """The derivative of the subject along a random direction."""
        direction = [self._random(buffer) for buffer in self.point]

        def derivative(buffers: Arrays) -> Arrays:
            tangents: Arrays = jax.jvp(subject.function, (buffers,), (direction,))[1]
            return tangents

        names = [f"the derivative of {name}" for name in subject.output_names]
        return _Subject(derivative, names, ("fwd", *subject.inner_modes))

    def _reverse_derivative(self, subject: _Subject, values: Arrays) -> _Subject:
        """The gradient of a randomly weighted sum of the subject's outputs."""
        weights = [self._random(value) for value in values]

        def gradient(buffers: Arrays) -> Arrays:
            _, pullback = jax.vjp(subject.function, buffers)
            cotangents: Arrays = pullback(weights)[0]
            return cotangents

        names = [f"the gradient in {name}" for name in self.input_names]
        return _Subject(gradient, names, ("rev", *subject.inner_modes))

    def _check_buffer(self, subject: _Subject, values: Arrays, index: int) -> None:
        """Checks the derivative of each output along one random direction in one buffer."""

        def of_one_buffer(buffer: jax.Array) -> Arrays:
            buffers = list(self.point)
            buffers[index] = buffer
            return subject.function(buffers)

        def compare(mode: str, output: str, got: Wide, expected: Wide, tolerance: Wide) -> None:
            difference = np.abs(got - expected)
            if np.all(difference <= tolerance):
                return
            worst = np.argmax(np.nan_to_num(difference - tolerance, nan=np.inf))
            modes = (mode, *subject.inner_modes)
            raise AssertionError(
                f"wrong derivative of {output} with respect to {self.input_names[index]} (order "
                f"{len(modes)}, mode {' of '.join(modes)}): in a test direction, "
                f"autodiff gives {np.ravel(got)[worst]:.6g} and finite differences give "
                f"{np.ravel(expected)[worst]:.6g}. Check the rules that this buffer passes."
            )

        buffer = self.point[index]
        direction = self._random(buffer)
        eps = max(map(_machine_epsilon, (buffer, *values)))
        slopes = _finite_differences(of_one_buffer, buffer, direction, eps)
        tolerances = [self._tolerance(slope, eps) for slope in slopes]
        if "fwd" in self.modes:
            _, tangents = jax.jvp(of_one_buffer, (buffer,), (direction,))
            for number, output in enumerate(subject.output_names):
                got = _wide(tangents[number])
                compare("fwd", output, got, slopes[number].value, tolerances[number])
        if "rev" in self.modes:
            _, pullback = jax.vjp(of_one_buffer, buffer)
            for number, output in enumerate(subject.output_names):
                # Reverse mode gives no slope, so both sides are reduced to one weighted sum of it.
                cotangents = [jnp.zeros_like(value) for value in values]
                cotangents[number] = self._random(values[number])
                weights = _wide(cotangents[number])
                gradient = _wide(pullback(cotangents)[0])
                got = np.sum(gradient * _wide(direction)).real
                expected = np.sum(weights * slopes[number].value).real
                tolerance = np.linalg.norm(np.ravel(weights * tolerances[number]))
                compare("rev", output, got, expected, tolerance)

    def _tolerance(self, slope: _Slope, eps: float) -> Wide:
        atol = 100 * eps**1.1 if self.atol is None else self.atol
        rtol = eps**0.4 if self.rtol is None else self.rtol
        return atol + rtol * np.abs(slope.value) + 4 * slope.error

    def _random(self, like: jax.Array) -> jax.Array:
        real, imaginary = self.rng.standard_normal((2, *like.shape))
        if jnp.iscomplexobj(like):
            return jnp.asarray(real + 1j * imaginary, like.dtype)
        return jnp.asarray(real, like.dtype)


def _machine_epsilon(array: jax.Array) -> float:
    return float(jnp.spacing(jnp.ones((), array.real.dtype)))


def _wide(array: jax.Array) -> Wide:
    """The array in NumPy's double precision, so that the check adds no rounding of its own."""
    dtype = complex if jnp.iscomplexobj(array) else float
    return np.asarray(array).astype(dtype)


def _finite_differences(
    function: Callable[[jax.Array], Arrays], buffer: jax.Array, direction: jax.Array, eps: float
) -> list[_Slope]:
    """The slope of each output along `direction`.

    No one step suits every function, so it tries a ladder of them and keeps the steadiest slope.
    """
    centre = _wide(buffer)
    along = _wide(direction)
    steps = _ladder_of_steps(centre)
    ahead = []
    behind = []
    for step in steps:
        ahead.append(function(jnp.asarray(centre + step * along, buffer.dtype)))
        behind.append(function(jnp.asarray(centre - step * along, buffer.dtype)))

    slopes = []
    with np.errstate(all="ignore"):  # a long step may leave the function's domain
        for number in range(len(ahead[0])):
            ups = [_wide(outputs[number]) for outputs in ahead]
            downs = [_wide(outputs[number]) for outputs in behind]
            slopes.append(_steadiest(_candidate_slopes(ups, downs, steps, eps)))
    return slopes


def _ladder_of_steps(centre: Wide) -> Wide:
    """Steps from large to small for a buffer of this size, each a quarter of the one before."""
    size = float(np.sqrt(np.mean(np.abs(centre) ** 2)))
    if size == 0 or not np.isfinite(size):
        size = 1.0
    largest = 0.1 * max(size, 1.0)
    smallest = 1e-5 * min(size, 1.0)
    count = np.ceil(np.log(largest / smallest) / np.log(4)) + 1
    return largest / 4.0 ** np.arange(count)


def _candidate_slopes(ups: list[Wide], downs: list[Wide], steps: Wide, eps: float) -> list[_Slope]:
    """Slopes from an output's values at each step ahead of the point and behind it."""
    samples = zip(ups, downs, steps, strict=True)
    central = [(up - down) / (2 * step) for up, down, step in samples]
    # Richardson's extrapolation: a quarter of the step has a sixteenth of the leading error.
    refined = [(16 * fine - coarse) / 15 for coarse, fine in itertools.pairwise(central)]
    candidates = []
    for rung, (slope, finer) in enumerate(itertools.pairwise(refined)):
        rounding = eps * np.abs(ups[rung]) / steps[rung + 1]
        error = float(np.max(np.abs(slope - finer) + rounding, initial=0))
        if not np.isfinite(error):
            error = np.inf
        candidates.append(_Slope(slope, error))
    return candidates


def _steadiest(candidates: list[_Slope]) -> _Slope:
    """The slope with the least error. If none is finite it is NaN, which fails every comparison."""
    best = min(candidates, key=_relative_error)
    if _relative_error(best) > 0.05:  # the slope is zero but for noise
        best = min(candidates, key=lambda slope: slope.error)
    if not np.isfinite(best.error):
        return _Slope(best.value * np.nan, 0.0)
    return best


def _relative_error(slope: _Slope) -> float:
    size = float(np.max(np.abs(slope.value), initial=0))
    return slope.error / size if 0 < size < np.inf else np.inf
