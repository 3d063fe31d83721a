"""Models with a loop whose length depends on the parameters, as an adaptive ODE solver has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

from jax_diffspec.constraints import positive
from jax_diffspec.fit import ConvergenceError, least_squares, least_squares_batch

pytestmark = [pytest.mark.usefixtures("double_precision"), pytest.mark.slow]

T = np.linspace(0, 10, 20)
NOISE = np.random.default_rng(0).normal(0, 2, (30, len(T)))


def decay(size, rate):
    """It halves the exponent until that is small, and so takes longer for a higher rate."""

    def halve(state):
        return (state[0] / 2, state[1] * 2)

    small, power = jax.lax.while_loop(lambda state: abs(state[0]) > 1, halve, (rate, 1.0))
    return size * jnp.exp(-small * T * power)


def test_blank_wells_lead_to_no_wild_rate():
    rates = []

    def residuals(p, y):
        jax.debug.callback(lambda rate: rates.append(abs(float(rate))), p[1])
        return decay(*p) - y

    within = {"1": positive}
    fits = least_squares_batch(residuals, [50.0, 0.5], NOISE, in_axes=(None, 0), constraints=within)
    assert 15 < fits.converged.sum() < len(NOISE)
    with pytest.raises(ConvergenceError):
        least_squares(residuals, [50.0, 0.5], NOISE[fits.converged.argmin()], constraints=within)
    assert max(rates) < 1e4


@pytest.mark.parametrize("start", [[1.0, 0.5], [1e6, 1e-6], [1e6, 0.0], [1e6, 0.01]])
def test_a_start_that_is_far_too_small(start):
    y = 1e6 * np.exp(-0.7 * T) + 1e3 * NOISE[0]
    expected = scipy.optimize.leastsq(lambda p: p[0] * np.exp(-p[1] * T) - y, [1e6, 0.7])[0]
    for options in ({}, {"method": "lm"}):
        fit = least_squares(lambda p: decay(*p) - y, start, **options)
        assert_allclose(fit.params, expected, 1e-5)
    fits = least_squares_batch(lambda p, y: decay(*p) - y, start, y[None], in_axes=(None, 0))
    assert_allclose(np.ravel(fits.params), expected, 1e-4)
