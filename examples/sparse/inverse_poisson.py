"""Recover a conductivity field from noisy potentials, through `solve`, with SciPy's L-BFGS."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, solve


def stiffness(log_conductivity):
    """Finite volumes for -div(k grad u), with u = 0 on the boundary. Duplicates add up."""
    side = len(log_conductivity)
    cell = np.arange(side * side).reshape(side, side)
    a = np.concatenate([cell[:-1].ravel(), cell[:, :-1].ravel()])
    b = np.concatenate([cell[1:].ravel(), cell[:, 1:].ravel()])
    rim = np.concatenate([cell[0], cell[-1], cell[:, 0], cell[:, -1]])
    k = jnp.exp(log_conductivity).ravel()
    face = 2 * k[a] * k[b] / (k[a] + k[b])
    data = jnp.concatenate([face, face, -face, -face, 2 * k[rim]])
    rows, cols = np.concatenate([a, b, a, b, rim]), np.concatenate([a, b, b, a, rim])
    return SparseMatrix(data, np.stack([rows, cols], axis=1), (side * side, side * side))


def plot(truth, estimate, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    scale = {"vmin": truth.min(), "vmax": truth.max()}
    worst = np.abs(estimate - truth).max()
    panels = [
        ("True conductivity", truth, scale),
        ("Estimate", estimate, scale),
        ("Error", estimate - truth, {"cmap": "RdBu_r", "vmin": -worst, "vmax": worst}),
    ]
    for axes, (title, field, style) in zip(figure.subplots(1, 3), panels, strict=True):
        figure.colorbar(axes.imshow(field, origin="lower", extent=(0, 1, 0, 1), **style))
        axes.set_title(title)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=64, help="cells along each side")
    parser.add_argument("--plot", default="inverse_poisson.png", metavar="FILE.png")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    side = options.side
    x, y = np.meshgrid(*[(np.arange(side) + 0.5) / side] * 2)

    def bump(cx, cy, width):
        return np.exp(-((x - cx) ** 2 + (y - cy) ** 2) / width**2)

    truth = bump(0.35, 0.6, 0.16) - 0.7 * bump(0.7, 0.3, 0.13)
    places = [(cx, cy) for cx in (0.2, 0.5, 0.8) for cy in (0.2, 0.5, 0.8)]
    sources = np.stack([bump(*place, 0.08).ravel() for place in places], axis=1)

    @jax.jit
    def potentials(field):
        return solve(stiffness(field), sources)  # nine right-hand sides, one factorisation

    clean = np.asarray(potentials(truth))
    noise = 0.002 * clean.std()
    observed = clean + noise * np.random.default_rng(0).normal(size=clean.shape)

    def loss(field):
        roughness = sum(jnp.sum(jnp.diff(field, axis=axis) ** 2) for axis in (0, 1))
        return jnp.mean(((potentials(field) - observed) / noise) ** 2) + 0.01 * roughness

    start, rebuild = jds.ravel(np.zeros((side, side)))
    objective = jax.jit(jax.value_and_grad(lambda vector: loss(rebuild(vector))))
    result = scipy.optimize.minimize(
        objective, start, jac=True, method="L-BFGS-B", options={"maxiter": 150}
    )
    truth, estimate = np.exp(truth), np.exp(np.asarray(rebuild(result.x)))
    error = np.linalg.norm(estimate - truth) / np.linalg.norm(truth)
    print(f"{result.nit} iterations, loss {result.fun:.3f} (noise alone gives 1)")
    print(f"relative error of the conductivity: {error:.2%}")
    plot(truth, estimate, options.plot)
    print(f"wrote {options.plot}")
    assert error < 0.02


if __name__ == "__main__":
    main()
