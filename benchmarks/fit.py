"""`least_squares` beside lmfit on a global fit, and beside `curve_fit` in a bootstrap."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import scipy.optimize
from timing import compare, print_machine

from jax_diffspec.constraints import positive
from jax_diffspec.fit import least_squares

X, SPECTRA, RNG = np.linspace(0, 10, 2500), 20, np.random.default_rng(0)
START = {"height": 2.0, "centre": 5.0, "width": 1.0, "offset": 0.0, "slope": 0.0}


def spectrum(xp: Any, x: Any, height: Any, centre: Any, width: Any, offset: Any, slope: Any) -> Any:
    return height * xp.exp(-(((x - centre) / width) ** 2) / 2) + offset + slope * x


def residuals(params: list[dict[str, Any]], x: Any, y: Any) -> Any:
    return jnp.stack([spectrum(jnp, x, **one) for one in params]) - y


def ours(y: np.ndarray) -> np.ndarray:
    fit = least_squares(residuals, [START] * SPECTRA, X, y, constraints={"*.width": positive})
    paths = itertools.product(range(SPECTRA), START)
    return np.array([(fit.params[n][name], fit.errors[f"{n}.{name}"]) for n, name in paths])


def by_lmfit(y: np.ndarray) -> np.ndarray:
    params = lmfit.Parameters()
    for n, name in itertools.product(range(SPECTRA), START):
        params.add(f"{name}{n}", START[name], min=0 if name == "width" else -np.inf)

    def its_residuals(params: Any) -> np.ndarray:
        values = np.reshape([x.value for x in params.values()], (SPECTRA, -1))
        return (np.stack([spectrum(np, X, *one) for one in values]) - y).ravel()

    fit = lmfit.minimize(its_residuals, params, ftol=1e-12, xtol=1e-12)
    return np.array([(x.value, x.stderr) for x in fit.params.values()])


def global_fit() -> None:
    truth = RNG.uniform([1, 4, 0.5, -1, -0.1], [3, 6, 1.5, 1, 0.1], (SPECTRA, 5))
    y = np.stack([spectrum(np, X, *one) for one in truth]) + RNG.normal(0, 0.1, (SPECTRA, len(X)))
    (values, errors), (expected, its_errors) = ours(y).T, by_lmfit(y).T
    np.testing.assert_allclose(errors, its_errors, rtol=1e-3)
    print(f"the values agree to {np.max(abs(values - expected) / errors):.0e} of their errors")
    compare("compiled, over lmfit", lambda: ours(y), lambda: by_lmfit(y), 1, wait=False)

    lengths = itertools.count(1)

    def afresh() -> None:
        # One point fewer each time, so that no program serves again.
        jax.clear_caches()
        n = next(lengths)
        start, within = [START] * SPECTRA, {"*.width": positive}
        assert least_squares(residuals, start, X[n:], y[:, n:], constraints=within).errors

    compare("with compiling, over lmfit", afresh, lambda: by_lmfit(y), 1, wait=False)


def decay(xp: Any, t: Any, size: Any, time: Any, offset: Any) -> Any:
    return size * xp.exp(-t / time) + offset


def decay_residuals(params: dict[str, Any], t: Any, y: Any) -> Any:
    return decay(jnp, t, **params) - y


def bootstrap() -> None:
    t, start = np.linspace(0, 10, 200), {"size": 1.0, "time": 1.0, "offset": 0.0}
    samples = decay(np, t, 2.5, 1.7, 0.3) + RNG.normal(0, 0.05, (20, len(t)))

    def by_scipy(y: np.ndarray) -> Any:
        return scipy.optimize.curve_fit(lambda *x: decay(np, *x), t, y, [1, 1, 0], method="trf")

    compare(
        "20 small fits, over curve_fit",
        lambda: [least_squares(decay_residuals, start, t, y).errors for y in samples],
        lambda: [by_scipy(y) for y in samples],
        rounds=5,
        wait=False,
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_machine()
    bootstrap()
    global_fit()
