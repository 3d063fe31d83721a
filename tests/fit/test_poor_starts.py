"""A batch from starts that are far off. The oracle is SciPy, started at the truth."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jax_diffspec.constraints import between, positive
from jax_diffspec.fit import least_squares_batch

pytestmark = [pytest.mark.usefixtures("double_precision"), pytest.mark.slow]


def count_lost(residuals, start, data, truth, **options):
    """How many fits fail, or end higher than the minimum beside the truth."""
    fits = least_squares_batch(residuals, start, data, in_axes=(None, 0), **options)
    lowest = []
    for values, y in zip(truth, data, strict=True):
        found = scipy.optimize.leastsq(
            lambda p, y: residuals(p, y, np).view(float), values, y, full_output=True
        )
        lowest.append(np.sum(found[2]["fvec"] ** 2))
    return np.sum(~(fits.chi_square < 1.001 * np.array(lowest)))


@pytest.mark.parametrize("within", [None, {"*": positive, "3": between(0, 1)}])
def test_impedances_whose_parameters_are_ten_to_a_hundred_times_off(within):
    speeds = np.logspace(-1, 6, 50)

    def impedance(series, parallel, capacity, power):
        return series + parallel / (1 + parallel * capacity * (1j * speeds) ** power)

    def misfit(p, z, xp=jnp):
        return (impedance(*p) - z) / abs(z)

    random = np.random.default_rng(0)
    truth = np.exp(random.uniform(*np.log([[10, 1e3, 3e-6, 0.9], [50, 1e5, 3e-5, 0.97]]), (200, 4)))
    clean = impedance(*truth.T[:, :, None])
    data = clean + abs(clean) * random.normal(0, 0.01, (200, 100)).view(complex)
    for power in (0.8, 0.5):
        assert count_lost(misfit, [10.0, 1e3, 1e-6, power], data, truth, constraints=within) == 0


def test_a_height_that_is_far_too_small_or_has_the_wrong_sign():
    dose = np.geomspace(0.1, 300, 14)

    def inhibited(p, y, xp=jnp):
        return p[0] * dose / (p[1] + dose + dose**2 / p[2]) - y

    random = np.random.default_rng(0)
    truth = random.uniform([2e3, 0.5, 20], [2e4, 4, 100], (200, 3))
    data = random.normal(inhibited(truth.T[:, :, None], 0), 50)
    for height in (1.0, 100.0, -1e4, 1e7):
        assert count_lost(inhibited, [height, 1.0, 30.0], data, truth) == 0


def test_terms_that_a_long_step_would_turn_negative():
    q = np.geomspace(0.005, 0.5, 60)

    def intensity(size, radius, tail, level, xp):
        return size * xp.exp(-((q * radius) ** 2) / 3) + tail / q**2 + level

    def misfit(p, y, xp=jnp):
        return intensity(*p, xp) / y - 1

    random = np.random.default_rng(0)
    truth = random.uniform([20, 15, 1e-4, 0.01], [200, 50, 1e-3, 0.1], (200, 4))
    data = intensity(*truth.T[:, :, None], np) * random.normal(1, 0.03, (200, len(q)))
    assert count_lost(misfit, [20.0, 8.0, 2e-3, 0.2], data, truth) == 0
