"""Fit the relaxation times of the Bloch equations, with standard errors, through diffrax.

The model is made of plain Equinox modules, whose times are declared positive. What is known is
passed as NumPy arrays, and `freeze_numpy` records that once, outside `jit`, where they can still be
told from JAX's.
"""

import argparse

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from matplotlib.figure import Figure

import jax_diffspec as jds
from jax_diffspec.constraints import positive
from jax_diffspec.fit import least_squares

TIMES, NOISE = np.linspace(0, 2, 100), 0.1


class Tissue(eqx.Module):
    t1: jax.Array = jds.field(constraint=positive)
    t2: jax.Array = jds.field(constraint=positive)
    equilibrium: jax.Array

    def relaxation(self, m):
        rest = jnp.array([0.0, 0.0, self.equilibrium])
        return (rest - m) / jnp.array([self.t2, self.t2, self.t1])


class Scan(eqx.Module):
    tissue: Tissue
    field: jax.Array

    def __call__(self):
        """The magnetisation at each time, after a pulse has tipped it onto the x axis."""
        term = diffrax.ODETerm(lambda t, m, s: jnp.cross(m, s.field) + s.tissue.relaxation(m))
        # The default adjoint works too, but forward mode is faster for a few parameters.
        options = {"saveat": diffrax.SaveAt(ts=TIMES), "adjoint": diffrax.ForwardMode()}
        start = jnp.array([1.0, 0.0, 0.0])
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 2, 0.02, start, self, **options).ys


def residuals(scan, observed):
    return (scan() - observed) / NOISE


def closed_form(t, t1, t2, equilibrium):
    """The exact solution in this field, to check the fit against."""
    transverse = np.exp(-t / t2 - 6j * t)
    return np.stack([transverse.real, transverse.imag, equilibrium * -np.expm1(-t / t1)], 1).ravel()


def plot(observed, fitted, errors, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for n, name in enumerate("xyz"):
        axes.plot(TIMES, observed[:, n], ".", color=f"C{n}", alpha=0.5)
        axes.plot(TIMES, fitted[:, n], color=f"C{n}", label=f"$M_{name}$")
        low, high = fitted[:, n] - 2 * errors[:, n], fitted[:, n] + 2 * errors[:, n]
        axes.fill_between(TIMES, low, high, color=f"C{n}", alpha=0.3, linewidth=0)
    axes.set(xlabel="time, s", ylabel="magnetisation", title="The fit, ± two standard errors")
    axes.legend()
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="bloch.png", metavar="FILE.png")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    field = np.array([0.0, 0.0, 6.0])
    truth = Scan(Tissue(t1=1.25, t2=0.6, equilibrium=1.5), field)
    observed = truth() + np.random.default_rng(1).normal(0, NOISE, (len(TIMES), 3))

    guess = jds.freeze_numpy(Scan(Tissue(t1=0.3, t2=3.0, equilibrium=1.0), field))
    print(jds.explain(guess), end="\n\n")
    fit = least_squares(residuals, guess, observed, absolute_sigma=True)
    print(fit)
    plot(observed, fit.params(), fit.error_of(lambda scan: scan()), options.plot)
    print(f"wrote {options.plot}")

    noise = {"sigma": np.full(observed.size, NOISE), "absolute_sigma": True}
    expected, covariance = scipy.optimize.curve_fit(closed_form, TIMES, observed.ravel(), **noise)
    np.testing.assert_allclose(jax.tree.leaves(fit.params.tissue), expected, rtol=1e-4)
    np.testing.assert_allclose([*fit.errors.values()], np.sqrt(np.diag(covariance)), rtol=1e-3)


if __name__ == "__main__":
    main()
