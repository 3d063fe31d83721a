"""Robust losses: the minimum against SciPy's, and the errors against a Monte Carlo."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

from jax_diffspec.fit import least_squares

pytestmark = pytest.mark.usefixtures("double_precision")

T = np.linspace(-1, 1, 100)
ROBUST = ["soft_l1", "huber", "cauchy", "arctan"]


def line(p, y):
    return p[0] * T + p[1] - y


def samples(count, outliers):
    random = np.random.default_rng(0)
    widths = np.where(random.random((count, 100)) < outliers, 50, 1)
    return 2 * T + widths * random.normal(size=(count, 100))


def quartic(z):
    return np.array([z + z**2, 1 + 2 * z, np.full_like(z, 2)])


@pytest.mark.parametrize("loss", [*ROBUST, quartic])
def test_the_minimum_and_its_cost(loss):
    (y,) = samples(1, 0.1)
    fit = least_squares(line, jnp.array([2.0, 0]), y, loss=loss, f_scale=2)
    theirs = scipy.optimize.least_squares(line, [2, 0], args=(y,), loss=loss, f_scale=2, ftol=1e-15)
    assert_allclose(fit.params, theirs.x, atol=1e-4)
    assert_allclose(fit.chi_square, 2 * theirs.cost)


@pytest.mark.parametrize("outliers", [0, 0.1])
@pytest.mark.parametrize(("loss", "scale"), [*((loss, 2) for loss in ROBUST), ("huber", 0.02)])
@pytest.mark.slow
def test_the_errors_are_the_scatter_of_many_fits(loss, scale, outliers):
    data, options = samples(200, outliers), {"loss": loss, "f_scale": scale}
    slopes = [scipy.optimize.least_squares(line, [2, 0], args=(y,), **options).x[0] for y in data]
    fits = [least_squares(line, jnp.array([2.0, 0]), y, **options) for y in data[:8]]
    assert_allclose(np.mean([fit.errors[""][0] for fit in fits]), np.std(slopes), 0.2)


def test_a_stated_noise_is_the_least_that_the_errors_assume():
    y = samples(1, 0)[0] / 100
    fits = [least_squares(line, jnp.ones(2), y, absolute_sigma=True, loss=x) for x in ROBUST]
    for fit in fits:
        assert_allclose(fit.errors[""], [(T @ T) ** -0.5, 0.1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "l1"}, "no loss 'l1'.*soft_l1"),
        ({"f_scale": 0}, "f_scale is 0.*positive"),
        ({"max_nfev": 0}, "max_nfev is 0"),
    ],
)
def test_a_loss_that_is_none(options, message):
    with pytest.raises(ValueError, match=message):
        least_squares(line, jnp.ones(2), T, **options)
