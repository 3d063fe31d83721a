"""Fit a fluorescence lifetime in each pixel of an image, and plot the values, errors and status.

Each pixel has a histogram of photon arrival times. Two kinds of cell glow with different lifetimes
on a background with no signal. One row of the detector gives NaN, and a few pixels count nothing.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from jax_diffspec.constraints import between, positive
from jax_diffspec.fit import Status, least_squares_batch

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
    lifetime, brightness = np.full((SIDE, SIDE), 1.0), np.zeros((SIDE, SIDE))
    for cell_x, cell_y, radius, its_lifetime in [(0.3, 0.35, 0.22, 2.0), (0.7, 0.65, 0.25, 3.2)]:
        distance = np.hypot(x - cell_x, y - cell_y) / radius
        lifetime[distance < 1] = its_lifetime
        brightness += np.where(distance < 1, 900 - 800 * distance**2, 0)
    return lifetime, brightness


def plot(fits, is_bright, path):
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    panels = figure.subplots(1, 3)
    maps = {"lifetime, ns": fits.params, "its standard error, ns": fits.errors}
    for axes, (title, values) in zip(panels, maps.items(), strict=False):
        figure.colorbar(axes.imshow(np.where(is_bright, values["lifetime"], np.nan)), ax=axes)
        axes.set(title=title, xticks=[], yticks=[])

    colours = ListedColormap(["lightgrey", "tab:blue", "black", "tab:red"])
    image = panels[2].imshow(fits.status, colours, vmin=-0.5, vmax=len(Status) - 0.5)
    figure.colorbar(image).set_ticks(list(Status), labels=[x.name.lower() for x in Status])
    panels[2].set(title="status", xticks=[], yticks=[])
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="lifetimes.png", metavar="FILE.png")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    truth, brightness = specimen()
    expected = brightness[..., None] * np.exp(-TIMES / truth[..., None]) + BACKGROUND
    counts = np.random.default_rng(0).poisson(expected).astype(float)
    counts[5::17, 3::13] = 0
    counts[DEAD_ROW] = np.nan

    # Each pixel starts from its own first bin. The other two starts are the same for all.
    start = {"brightness": counts[..., 0], "lifetime": 2.0, "background": 1.0}
    axes = {"brightness": 0, "lifetime": None, "background": None}
    within = {"*": positive, "lifetime": between(0.1, 10)}
    fits = least_squares_batch(
        residuals,
        start,
        counts,
        in_axes=(axes, 0),
        batch_ndim=2,
        constraints=within,
        absolute_sigma=True,
    )
    print(fits)
    # Noise alone has a best lifetime too, so only a brightness well above its error is shown.
    is_bright = fits.params["brightness"] > 5 * fits.errors["brightness"]
    plot(fits, is_bright, options.plot)
    print(f"wrote {options.plot}")

    assert np.array_equal(fits.status == Status.NO_DATA, np.isnan(counts[..., 0]))
    assert np.array_equal(is_bright, (brightness > 0) & (counts[..., 0] > 0))
    misses = ((fits.params["lifetime"] - truth) / fits.errors["lifetime"])[is_bright]
    assert abs(np.mean(misses)) < 0.1 and 0.95 < np.std(misses) < 1.05


if __name__ == "__main__":
    main()
