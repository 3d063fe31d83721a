"""Fit a fluorescence lifetime in each pixel of an image, and plot the maps of values and errors.

Each pixel has a histogram of photon arrival times. Two kinds of cell glow with different lifetimes
in a dim medium, and one row of the detector is dead.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from jax_diffspec.constraints import between, positive
from jax_diffspec.fit import least_squares_batch

SIDE = 64
TIMES = np.linspace(0, 12.5, 64)  # in nanoseconds
BACKGROUND = 5.0  # counts in each bin
DEAD_ROW = 40


def decay(params):
    return params["brightness"] * jnp.exp(-TIMES / params["lifetime"]) + params["background"]


def residuals(params, counts):
    """Anscombe's transform gives Poisson counts a variance of 1, and their mean a known shift."""
    return 2 * (jnp.sqrt(decay(params) + 1 / 8) - jnp.sqrt(counts + 3 / 8))


def specimen():
    """The true lifetime and brightness of each pixel."""
    y, x = np.mgrid[:SIDE, :SIDE] / SIDE
    lifetime, brightness = np.full((SIDE, SIDE), 1.0), np.full((SIDE, SIDE), 100.0)
    for cell_x, cell_y, radius, its_lifetime in [(0.3, 0.35, 0.22, 2.0), (0.7, 0.65, 0.25, 3.2)]:
        distance = np.hypot(x - cell_x, y - cell_y) / radius
        lifetime[distance < 1] = its_lifetime
        brightness += 800 * np.clip(1 - distance**2, 0, None)
    return lifetime, brightness


def plot(lifetimes, errors, path):
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    maps = {"lifetime, ns": lifetimes, "its standard error, ns": errors}
    for axes, (title, values) in zip(figure.subplots(1, 2), maps.items(), strict=True):
        figure.colorbar(axes.imshow(values), ax=axes)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="lifetimes.png", metavar="FILE.png")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    truth, brightness = specimen()
    expected = brightness[..., None] * np.exp(-TIMES / truth[..., None]) + BACKGROUND
    counts = np.random.default_rng(0).poisson(expected).astype(float)
    counts[DEAD_ROW] = np.nan
    counts = counts.reshape(-1, len(TIMES))

    # Each pixel starts from its own first bin. The other two starts are the same for all.
    start = {"brightness": counts[:, 0], "lifetime": 2.0, "background": 1.0}
    axes = {"brightness": 0, "lifetime": None, "background": None}
    within = {"*": positive, "lifetime": between(0.1, 10)}
    fits = least_squares_batch(
        residuals, start, counts, in_axes=(axes, 0), constraints=within, absolute_sigma=True
    )
    print(fits)
    lifetimes = fits.params["lifetime"].reshape(SIDE, SIDE)
    errors = fits.errors["lifetime"].reshape(SIDE, SIDE)
    plot(lifetimes, errors, options.plot)
    print(f"wrote {options.plot}")

    assert np.array_equal(np.flatnonzero(~fits.converged) // SIDE, [DEAD_ROW] * SIDE)
    misses = (lifetimes - truth) / errors
    assert abs(np.nanmean(misses)) < 0.1 and 0.95 < np.nanstd(misses) < 1.05


if __name__ == "__main__":
    main()
