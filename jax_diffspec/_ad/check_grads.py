"""`check_grads`: derivatives against finite differences, one tangent buffer at a time."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._tree.parts import Parts
from .._tree.selectors import parameters
from .._tree.spaces.conversion import buffers_around

Buffers = list[jax.Array]
OnBuffers = Callable[[Buffers], Buffers]

_DIRECTIONS = 2  # one random direction can hide an error by chance


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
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
    inputs = [parameters(arg, f"argument {i}") for i, arg in enumerate(args)]

    def evaluate(buffers: Buffers) -> Parts:
        rest = iter(buffers)
        moved = [parts.perturbed([next(rest) for _ in parts.chosen]) for parts in inputs]
        return parameters(f(*moved), "the output")

    point = [jnp.asarray(buffer) for parts in inputs for buffer in parts.buffers]
    base = evaluate(point)
    if not point or not base.chosen:
        raise ValueError(
            "there is nothing to check: the arguments or the output hold no tangent buffer. "
            "jax_diffspec.explain shows why."
        )

    def flat(buffers: Buffers) -> Buffers:
        return [jnp.asarray(y) for y in buffers_around(base, evaluate(buffers))]

    checker = _Checker(point, [name for p in inputs for name in _names(p)], modes, atol, rtol)
    checker.check(flat, _names(base), order, ())


def _names(parts: Parts) -> list[str]:
    return [parts.place(position) for position in parts.chosen]


@dataclasses.dataclass
class _Checker:
    point: Buffers
    names: list[str]
    modes: tuple[str, ...]
    atol: float | None
    rtol: float | None
    rng: np.random.Generator = dataclasses.field(default_factory=lambda: np.random.default_rng(0))

    def check(self, fn: OnBuffers, outputs: list[str], order: int, inner: tuple[str, ...]) -> None:
        values = fn(self.point)
        for index, _ in itertools.product(range(len(self.point)), range(_DIRECTIONS)):
            if self.point[index].size:
                self._check_buffer(fn, values, outputs, index, inner)
        if order > 1 and "fwd" in self.modes:
            along = [self._random(x) for x in self.point]
            names = [f"the derivative of {name}" for name in outputs]
            self.check(lambda x: jax.jvp(fn, (x,), (along,))[1], names, order - 1, ("fwd", *inner))
        if order > 1 and "rev" in self.modes:
            weights = [self._random(y) for y in values]
            names = [f"the gradient in {name}" for name in self.names]
            self.check(lambda x: jax.vjp(fn, x)[1](weights)[0], names, order - 1, ("rev", *inner))

    def _check_buffer(
        self, fn: OnBuffers, values: Buffers, outputs: list[str], index: int, inner: tuple[str, ...]
    ) -> None:
        def partial(x: jax.Array) -> Buffers:
            return fn([*self.point[:index], x, *self.point[index + 1 :]])

        def compare(mode: str, output: str, got: Any, expected: Any, tolerance: Any) -> None:
            if not np.all(np.abs(got - expected) <= tolerance):
                worst = np.argmax(np.nan_to_num(np.abs(got - expected) - tolerance, nan=np.inf))
                raise AssertionError(
                    f"wrong derivative of {output} with respect to {self.names[index]} (order "
                    f"{len(inner) + 1}, mode {' of '.join((mode, *inner))}): in a test direction, "
                    f"autodiff gives {np.ravel(got)[worst]:.6g} and finite differences give "
                    f"{np.ravel(expected)[worst]:.6g}. Check the rules that this buffer passes."
                )

        x, direction = self.point[index], self._random(self.point[index])
        eps = max(float(jnp.spacing(jnp.ones((), y.real.dtype))) for y in (x, *values))
        atol = 100 * eps**1.1 if self.atol is None else self.atol
        rtol = eps**0.4 if self.rtol is None else self.rtol
        slopes = _differences(partial, x, direction, eps)
        tolerances = [atol + rtol * np.abs(slope) + 4 * error for slope, error in slopes]
        if "fwd" in self.modes:
            tangents = jax.jvp(partial, (x,), (direction,))[1]
            for j, output in enumerate(outputs):
                compare("fwd", output, _wide(tangents[j]), slopes[j][0], tolerances[j])
        if "rev" in self.modes:
            pullback = jax.vjp(partial, x)[1]
            for j, output in enumerate(outputs):
                weights = [
                    self._random(y) if k == j else jnp.zeros_like(y) for k, y in enumerate(values)
                ]
                got = np.sum(_wide(pullback(weights)[0]) * _wide(direction)).real
                expected = np.sum(_wide(weights[j]) * slopes[j][0]).real
                tolerance = np.linalg.norm(np.ravel(_wide(weights[j]) * tolerances[j]))
                compare("rev", output, got, expected, tolerance)

    def _random(self, like: jax.Array) -> jax.Array:
        real, imag = self.rng.standard_normal((2, *like.shape))
        return jnp.asarray(real + 1j * imag if jnp.iscomplexobj(like) else real, like.dtype)


def _wide(x: Any) -> Any:
    return np.asarray(x).astype(complex if jnp.iscomplexobj(x) else float)


def _differences(
    fn: Callable[[jax.Array], Buffers], x: jax.Array, direction: jax.Array, eps: float
) -> list[tuple[Any, float]]:
    """For each output, its slope along `direction` and a bound on the error of that.

    No one step suits every function, so it tries a ladder of them and keeps the steadiest.
    """
    size = float(np.sqrt(np.mean(np.abs(_wide(x)) ** 2))) or 1.0
    size = size if np.isfinite(size) else 1.0
    largest, smallest = 0.1 * max(size, 1.0), 1e-5 * min(size, 1.0)
    steps = largest / 4.0 ** np.arange(np.ceil(np.log(largest / smallest) / np.log(4)) + 1)
    centre, along = _wide(x), _wide(direction)
    samples = [[fn(jnp.asarray(centre + h * along, x.dtype)) for h in (s, -s)] for s in steps]
    found = []
    with np.errstate(all="ignore"):  # a long step may leave the function's domain
        for j in range(len(samples[0][0])):
            ends = [(_wide(up[j]), _wide(down[j])) for up, down in samples]
            central = [(up - down) / (2 * h) for (up, down), h in zip(ends, steps, strict=True)]
            refined = [(16 * fine - coarse) / 15 for coarse, fine in itertools.pairwise(central)]
            candidates = []
            for k, (slope, finer) in enumerate(itertools.pairwise(refined)):
                rounding = eps * np.abs(ends[k][0]) / steps[k + 1]
                error = float(np.max(np.abs(slope - finer) + rounding, initial=0))
                candidates.append((slope, error if np.isfinite(error) else np.inf))
            found.append(_steadiest(candidates))
    return found


def _steadiest(candidates: list[tuple[Any, float]]) -> tuple[Any, float]:
    def relative(candidate: tuple[Any, float]) -> float:
        size = float(np.max(np.abs(candidate[0]), initial=0))
        return candidate[1] / size if 0 < size < np.inf else np.inf

    best = min(candidates, key=relative)
    if relative(best) > 0.05:  # the slope is zero but for noise
        best = min(candidates, key=lambda candidate: candidate[1])
    return best if np.isfinite(best[1]) else (best[0] * np.nan, 0.0)
