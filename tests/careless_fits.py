"""Everyday curves in random units and from careless starts, and a judge that does not use JAX.

The tests of fitting and `benchmarks/reliability.py` share them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize


@dataclasses.dataclass(frozen=True)
class Curve:
    """`units` gives that of each parameter from the units of x and y. x runs from 0 to 8."""

    function: Callable[..., Any]
    values: tuple[float, ...]
    units: Callable[[float, float], tuple[float, ...]]


CURVES = {
    "cooling": Curve(
        lambda xp, x, a, t, c: a * xp.exp(-x / t) + c, (6, 1.5, 2), lambda x, y: (y, x, y)
    ),
    "enzyme": Curve(lambda xp, x, v, k: v * x / (k + x), (4, 1.2), lambda x, y: (y, x)),
    "edge": Curve(
        lambda xp, x, a, m, w, c: a * xp.tanh((x - m) / w) + c,
        (3, 3.5, 0.9, 4),
        lambda x, y: (y, x, x, y),
    ),
    "ringing": Curve(
        lambda xp, x, a, k, f: a * xp.exp(-k * x) * xp.cos(f * x),
        (5, 0.4, 1.3),
        lambda x, y: (y, 1 / x, 1 / x),
    ),
    "line": Curve(
        lambda xp, x, a, m, w, c: a / xp.cosh((x - m) / w) + c,
        (4, 3, 0.8, 1),
        lambda x, y: (y, x, x, y),
    ),
    "weibull": Curve(
        lambda xp, x, a, s, b: -a * xp.expm1(-((x / s) ** b)), (3, 2.5, 1.7), lambda x, y: (y, x, 1)
    ),
    "uptake": Curve(
        lambda xp, x, a, k, r: a * (xp.exp(-k * x) - xp.exp(-r * x)),
        (7, 0.3, 2),
        lambda x, y: (y, 1 / x, 1 / x),
    ),
    "drift": Curve(
        lambda xp, x, a, t, b: a * xp.log1p(x / t) + b * x,
        (3, 0.5, 0.2),
        lambda x, y: (y, x, y / x),
    ),
}


@dataclasses.dataclass
class Task:
    function: Callable[..., Any]
    truth: np.ndarray
    start: np.ndarray
    x: np.ndarray
    y: np.ndarray
    noise: float
    low: float  # the bound of every parameter
    loss: str

    @property
    def options(self):
        return {} if self.loss == "linear" else {"loss": self.loss, "f_scale": 2 * self.noise}

    def misfit(self, values):
        return (self.function(np, self.x, *values) - self.y) / self.noise

    def cost(self, values):
        """In units of the noise's variance."""
        squares = self.misfit(values) ** 2
        return np.sum(squares if self.loss == "linear" else 8 * (np.sqrt(1 + squares / 4) - 1))

    def lowest_cost_from(self, values):
        """Its first steps are short, so that it does not jump out of a true minimum."""
        units = 1e-3 * np.where(values != 0, abs(values), self.truth)
        found = scipy.optimize.least_squares(
            lambda change: self.misfit(values + change * units),
            np.zeros(len(values)),
            bounds=((self.low - values) / units, np.inf),
            loss=self.loss,
            f_scale=2,
            ftol=1e-13,
            xtol=1e-13,
            gtol=1e-13,
        )
        return 2 * found.cost


def tasks(count, seed):
    """Starts are near, or up to four times off, or have each amplitude at 1."""
    random, curves = np.random.default_rng(seed), list(CURVES.values())
    for number in range(count):
        curve = curves[number % len(curves)]
        unit_x, unit_y = 10.0 ** random.integers(-7, 8, 2)
        truth = np.multiply(curve.values, curve.units(unit_x, unit_y))
        x = np.linspace(0, 8, 50) * unit_x
        noise = 0.05 * unit_y
        y = random.normal(curve.function(np, x, *truth), noise)

        start = truth * random.choice([1.3, 1.3, 4]) ** random.uniform(-1, 1, len(truth))
        if random.random() < 0.3:
            start[np.equal(curve.units(2, 3), 3)] = 1
        loss = random.choice(["linear", "linear", "linear", "soft_l1"])
        if loss != "linear":
            y[random.choice(50, 2)] += noise * 10 ** random.uniform(1, 5)
        low = random.choice([0, -np.inf])
        yield Task(curve.function, truth, start, x, y, noise, low, str(loss))


def judge(task, values, errors):
    """The lowest minimum is "right", and another one with finite errors is "local"."""
    with np.errstate(all="ignore"):
        values = np.array(values, float)
        cost = task.cost(values)
        if cost <= task.lowest_cost_from(task.truth) + 0.1:
            return "right"
        if not np.isfinite([cost, *values, *errors]).all():
            return "wrong"
        share = cost / len(task.x) if task.loss == "linear" else 4
        return "wrong" if task.lowest_cost_from(values) < cost - share else "local"
