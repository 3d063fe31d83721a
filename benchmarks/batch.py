"""10,000 fits of a peak at once, with their errors, beside loops of `curve_fit` and of lmfit."""

import itertools
import resource
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import optimistix
import scipy.optimize
from timing import print_machine, race

from jax_diffspec.constraints import between
from jax_diffspec.fit import least_squares_batch

COUNT = 10_000
X = np.linspace(0, 10, 100)
START = {"height": 2.0, "centre": 5.0, "width": 1.0, "level": 0.1}
BOUNDS = {"height": (0, np.inf), "centre": (0, 10), "width": (0.1, 5), "level": (0, np.inf)}
WITHIN = {name: between(*bounds) for name, bounds in BOUNDS.items()}
# A loop takes the same time for each fit, so it is timed on one in this many.
SAMPLE = 20


def peak(xp: Any, x: Any, height: Any, centre: Any, width: Any, level: Any) -> Any:
    return height * xp.exp(-(((x - centre) / width) ** 2) / 2) + level


def residuals(params: dict[str, Any], x: Any, y: Any) -> Any:
    return peak(jnp, x, **params) - y


def spectra(count: int) -> np.ndarray:
    random = np.random.default_rng(0)
    found = np.empty((count, len(X)))
    for block in np.array_split(found, count // COUNT):
        truth = random.uniform([1, 4.5, 0.7, 0], [3, 5.5, 1.3, 0.3], (len(block), 4))
        block[:] = random.normal(peak(np, X, *truth.T[:, :, None]), 0.05)
    return found


def ours(data: np.ndarray, within: Any = None, x: np.ndarray = X) -> np.ndarray:
    fits = least_squares_batch(
        residuals, START, x, data, in_axes=(None, None, 0), constraints=within, progress=False
    )
    assert fits.converged.all()
    return np.array([fits.params["width"], fits.errors["width"]])


def by_curve_fit(data: np.ndarray, bounds: Any = (-np.inf, np.inf)) -> np.ndarray:
    def one(y: np.ndarray) -> tuple[float, float]:
        start = list(START.values())
        values, covariance = scipy.optimize.curve_fit(model, X, y, start, bounds=bounds)
        return values[2], np.sqrt(covariance[2, 2])

    def model(x: np.ndarray, *values: float) -> np.ndarray:
        return peak(np, x, *values)

    return np.transpose([one(y) for y in data])


def by_lmfit(data: np.ndarray) -> None:
    for y in data:
        lmfit.minimize(
            lambda p, y: peak(np, X, **p.valuesdict()) - y, lmfit.create_params(**START), args=(y,)
        )


@jax.jit
@jax.vmap
def by_optimistix(y: jax.Array) -> Any:
    """It gives no errors, and takes no bounds."""
    solver = optimistix.LevenbergMarquardt(rtol=1e-6, atol=1e-6)
    start = jax.tree.map(jnp.asarray, START)
    return optimistix.least_squares(lambda p, y: residuals(p, X, y), solver, start, y).value


def speeds() -> None:
    data = spectra(COUNT)
    sample = data[: COUNT // SAMPLE]
    bounds = tuple(np.transpose(list(BOUNDS.values())))
    np.testing.assert_allclose(ours(data)[:, :100], by_curve_fit(data[:100]), 1e-3)
    lengths = itertools.count(1)

    def afresh() -> np.ndarray:
        # One point fewer each time, so that no program serves again.
        jax.clear_caches()
        first = next(lengths)
        return ours(data[:, first:], x=X[first:])

    contenders = {
        "ours": lambda: ours(data),
        "ours with bounds": lambda: ours(data, WITHIN),
        "optimistix": lambda: by_optimistix(data),
        "curve_fit": lambda: by_curve_fit(sample),
        "curve_fit with bounds": lambda: by_curve_fit(sample, bounds),
        "lmfit": lambda: by_lmfit(sample),
    }
    races = [race(contenders, 1) for _ in range(5)]
    for seconds in races:
        seconds |= race({"ours with compiling": afresh}, 1)
        for loop in ("curve_fit", "curve_fit with bounds", "lmfit"):
            seconds[loop] *= SAMPLE
    for mine, peer in [
        ("ours", "curve_fit"),
        ("ours with compiling", "curve_fit"),
        ("ours with bounds", "curve_fit with bounds"),
        ("ours", "lmfit"),
        ("ours", "optimistix"),
    ]:
        factors = [seconds[peer] / seconds[mine] for seconds in races]
        times = [np.median([seconds[name] for seconds in races]) for name in (mine, peer)]
        print(
            f"{mine}: {np.median(factors):.1f} ({min(factors):.1f}) times as fast as {peer} "
            f"({times[0]:.2f} s and {times[1]:.2f} s)"
        )


def a_million() -> None:
    data = spectra(100 * COUNT)
    few = race({"few": lambda: ours(data[:COUNT])}, 5)["few"]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    ours(data)
    seconds = time.perf_counter() - start
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024  # on Linux
    print(
        f"a million fits: {seconds / few:.0f} times as long, and {added / 1e6:.0f} MB beside "
        f"{data.nbytes / 1e6:.0f} MB of data"
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_machine()
    if "--only-speeds" not in sys.argv:
        a_million()
    speeds()
