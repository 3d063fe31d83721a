"""Fit the range and the noise of a Gaussian Markov random field, by the marginal likelihood.

The precision is that of a Matern field of smoothness 1 on a grid, with a variance near 1. `kron`
builds it, `solve` gives the field's posterior mean, and `sparsax` the log-determinants.
"""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
import scipy.optimize
import sparsax
from matplotlib.figure import Figure

import jax_diffspec as jds
from jax_diffspec.constraints import positive
from jax_diffspec.sparse import diags, eye, kron, solve


@jds.register
@dataclasses.dataclass(frozen=True)
class Model:
    range: float = jds.field(constraint=positive)  # in cells
    noise: float = jds.field(constraint=positive)

    @property
    def kappa_squared(self):
        return 8 / self.range**2


def laplacian(side):
    differences = (diags(jnp.ones(side - 1), 1) - eye(side))[:-1]
    line = differences.T @ differences
    return kron(line, eye(side)) + kron(eye(side), line)


def precisions(model, side):
    """Those of the field before the observations, and after."""
    root = laplacian(side) + model.kappa_squared * eye(side**2)
    prior = root @ root / (4 * jnp.pi * model.kappa_squared)
    return prior, (prior + eye(side**2) / model.noise**2).sum_duplicates(prior.nse)


def log_determinant(A):
    """It reads one triangle, which is right here since A is symmetric for every model."""
    return sparsax.logdet(A.indices[:, 0], A.indices[:, 1], A.data, A.shape[0])


def cholmod(A, b):
    return sparsax.solve(A.indices[:, 0], A.indices[:, 1], A.data, b)


def loss_and_field(model, observed):
    """Minus the marginal log-likelihood, up to a constant; and the field's posterior mean."""
    prior, posterior = precisions(model, len(observed))
    y = observed.ravel()
    mean = solve(posterior, y / model.noise**2, cholmod)
    misfit = y @ (y - mean) / model.noise**2 + y.size * jnp.log(model.noise**2)
    loss = (misfit + log_determinant(posterior) - log_determinant(prior)) / 2
    return loss, mean.reshape(observed.shape)


def spectrum(model, side):
    """The variance of each mode of the cosine transform, which diagonalises the precision."""
    line = 2 - 2 * np.cos(np.pi * np.arange(side) / side)
    return 4 * np.pi * model.kappa_squared / (model.kappa_squared + line[:, None] + line[None]) ** 2


def exact_loss(model, observed):
    variances = spectrum(model, len(observed)) + model.noise**2
    return jnp.sum(scipy.fft.dctn(observed, norm="ortho") ** 2 / variances + jnp.log(variances)) / 2


def plot(panels, path):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    every = figure.subplots(1, len(panels))
    for axes, (title, field) in zip(every, panels.items(), strict=True):
        image = axes.imshow(field, origin="lower", cmap="RdBu_r", vmin=-3, vmax=3)
        axes.set_title(title)
    figure.colorbar(image, ax=every)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=100, help="cells along each side")
    parser.add_argument("--plot", default="random_field.png", metavar="FILE.png")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    truth, side = Model(range=15.0, noise=0.5), options.side
    modes, errors = np.random.default_rng(0).normal(size=(2, side, side))
    field = scipy.fft.idctn(np.sqrt(spectrum(truth, side)) * modes, norm="ortho")
    observed = field + truth.noise * errors

    start, unravel = jds.ravel(Model(range=5.0, noise=1.0), constraints={})
    objective = jax.jit(jax.value_and_grad(lambda v: loss_and_field(unravel(v), observed)[0]))
    fit = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B")
    model = unravel(fit.x)
    # sparsax has first derivatives only, so the Hessian comes from differences of the gradient.
    hessian = scipy.optimize.approx_fprime(fit.x, lambda v: np.asarray(objective(v)[1]), 1e-5)
    deviations = unravel.standard_errors(fit.x, np.linalg.inv(hessian))

    print(f"{side} by {side} cells, {fit.nit} iterations")
    for name in unravel.names:
        value, deviation, true = getattr(model, name), deviations[name], getattr(truth, name)
        print(f"{name}: {value:.3f} +- {deviation:.3f}, truly {true}")
        assert abs(value - true) < 4 * deviation
    _, mean = loss_and_field(model, observed)
    plot({"True field": field, "Observed": observed, "Posterior mean": mean}, options.plot)
    print(f"wrote {options.plot}")

    exact = jax.value_and_grad(lambda v: exact_loss(unravel(v), observed))
    for vector in (start, fit.x):
        np.testing.assert_allclose(
            np.hstack(objective(vector)), np.hstack(exact(vector)), atol=1e-5
        )
    assert np.std(mean - field) < truth.noise / 2


if __name__ == "__main__":
    main()
