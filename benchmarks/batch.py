"""Many fits at once, with their errors, beside loops of SciPy and of lmfit.

It fits clean peaks, and then maps as instruments give them. `--only-maps` skips the first.
"""

import itertools
import resource
import sys
import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import optimistix
import scipy.optimize
from timing import print_machine, race

from jax_diffspec.constraints import between, positive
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


def fading(xp: Any, x: Any, size: Any, rate: Any, level: Any) -> Any:
    return size * xp.exp(-rate * x) + level


def binding(xp: Any, dose: Any, top: Any, half: Any, steepness: Any) -> Any:
    """Autodiff gives NaN for its slopes at the control well, whose dose is zero."""
    return top - top / (1 + (dose / half) ** steepness)


def ringing(xp: Any, time: Any, size: Any, life: Any, speed: Any, phase: Any) -> Any:
    """XLA's sine and cosine are slow in float64, so this leaves a batch the least to gain."""
    return size * xp.exp(-time / life) * xp.cos(speed * time + phase)


# Each has a model, its x, and its usual values. The first value is zero where there is no signal.
MAPS = {
    "decays": (fading, np.linspace(0, 8, 80), [150.0, 0.6, 10.0]),
    "a plate of doses": (binding, np.append(0, np.geomspace(0.03, 30, 15)), [80.0, 1.0, 0.9]),
    "peaks": (peak, X, [40.0, 5.0, 1.0, 2.0]),
    "damped waves": (ringing, X, [60.0, 5.0, 2.5, 0.4]),
}


def real_map(name: str, count: int, empty_part: float, within: Any = None) -> None:
    """Beside the pixels that hold only noise, 2% are all zeros and 1% have a NaN.

    The loop gets no bounds, since SciPy is many times slower with them.
    """
    model, x, usual = MAPS[name]
    random = np.random.default_rng(0)
    truth = random.uniform(0.95, 1.05, (count, len(usual))) * usual
    truth[random.random(count) < empty_part, 0] = 0
    data = random.normal(model(np, x, *truth.T[:, :, None]))
    data[::50] = 0
    data[1::100, 2] = np.nan

    def batch() -> Any:
        options = {"in_axes": (None, 0), "constraints": within, "progress": False}
        fits = least_squares_batch(lambda p, y: model(jnp, x, *p) - y, usual, data, **options)
        return fits.status

    def loop() -> None:
        with warnings.catch_warnings(action="ignore"):
            for y in data:
                scipy.optimize.leastsq(
                    lambda p, y: model(np, x, *p) - y, usual, y, full_output=True
                )

    seconds = race({"ours": batch, "loop": loop}, 3)
    print(
        f"{name}{', positive' if within else ''}, {empty_part:.0%} empty: "
        f"{seconds['loop'] / seconds['ours']:.1f} times as fast as leastsq "
        f"({seconds['ours']:.2f} s and {seconds['loop']:.2f} s); "
        f"of each status {np.bincount(batch(), minlength=4)}"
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
    if "--only-maps" not in sys.argv:
        if "--only-speeds" not in sys.argv:
            a_million()
        speeds()
    if "--only-speeds" not in sys.argv:
        for name in MAPS:
            real_map(name, 5000, empty_part=0.2)
            real_map(name, 1000, empty_part=1)
        real_map("decays", 5000, empty_part=0.2, within={"*": positive})
        real_map("decays", 1000, empty_part=1, within={"*": positive})
