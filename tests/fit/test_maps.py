"""Batches as instruments give them: with empty and dead pixels, on two axes, and saved."""

import concurrent.futures
import os
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

from jax_diffspec._free.unravel import Unravel
from jax_diffspec.constraints import between, derived, orthogonal, positive, simplex, unit_norm
from jax_diffspec.fit import ConvergenceError, Status, least_squares, least_squares_batch
from jax_diffspec.fit._batch import chunks

pytestmark = pytest.mark.usefixtures("double_precision")

T = np.linspace(0, 6, 24)
START = [30.0, 1.5, 2.0]
CUBE = np.random.default_rng(0).normal(3, 1, (2, 3, 4))


def decay(p, y, xp=jnp):
    return p[0] * xp.exp(-T / p[1]) + p[2] - y


def decays(count):
    """Every other pixel has only noise. Pixel 1 is dead, and pixel 3 has a gap."""
    sizes = np.resize([40.0, 0], (count, 1))
    data = np.random.default_rng(0).normal(sizes * np.exp(-T / 2) + 3)
    data[1] = 0
    data[3, 5] = np.nan
    return data


def fit_decays(data):
    return least_squares_batch(decay, START, data, in_axes=(None, 0))


def means(data=CUBE, **options):
    options = {"in_axes": (None, 0), "batch_ndim": 2} | options
    return least_squares_batch(lambda p, y: p - y, 0.0, data, **options)


@pytest.mark.slow
def test_a_map_with_empty_and_dead_pixels(monkeypatch):
    data = decays(80)
    with monkeypatch.context() as patch:
        patch.setattr(scipy.optimize, "least_squares", None)  # no fit may go one at a time
        fits = fit_decays(data)
    assert fits.status[[0, 1, 3]].tolist() == [0, Status.UNDETERMINED, Status.NO_DATA]
    assert [fits.params[0][1], fits.params[2][1], fits.errors["1"][1]] == [0, 0, np.inf]
    failed = np.flatnonzero(fits.status == Status.NO_MINIMUM)
    assert f"no usable data: 1\n  no minimum: {len(failed)}\n" in str(fits)
    with pytest.raises(ConvergenceError, match=f"fit {failed[0]} failed.*Give"):
        fits[failed[0]]

    values, errors = np.transpose(fits.params), np.transpose([*fits.errors.values()])
    assert fits.converged[::2].all()
    for number in np.flatnonzero(fits.status == Status.CONVERGED):
        theirs = scipy.optimize.least_squares(decay, values[number], args=(data[number], np))
        assert fits.chi_square[number] < 2 * theirs.cost * (1 + 0.05 / len(T))
    for number in np.flatnonzero(fits.converged)[:8]:
        alone = least_squares(decay, values[number].tolist(), data[number])
        assert_allclose([*alone.errors.values()], errors[number], 0.02)


@pytest.mark.slow
def test_a_fit_does_not_depend_on_the_others():
    data = decays(600)
    whole = fit_decays(data)
    for rows in (np.arange(599, 0, -7), np.flatnonzero(~whole.converged)[-1:], [5], [0]):
        part = fit_decays(data[rows])
        assert_array_equal(part.status, whole.status[rows])
        assert_array_equal(part.params, np.array(whole.params)[:, rows])
        assert_array_equal(part.covariance, whole.covariance[rows])


@pytest.mark.slow
def test_slopes_that_autodiff_gives_as_nan():
    doses = np.append(0, np.geomspace(0.1, 10, 9))

    def response(x, top, half, power):
        return top / (1 + (x / half) ** power)

    data = np.random.default_rng(0).normal(response(doses, 50, 1, 0.7), 1, (3, 10))
    fits = least_squares_batch(
        lambda p, y: response(jnp.asarray(doses), *p) - y, [40.0, 2.0, 0.8], data, in_axes=(None, 0)
    )
    at_zero = fits.error_of(lambda p: response(jnp.asarray(doses), *p))[:, 0]
    assert_allclose(at_zero, fits.errors["0"], 1e-5)
    for number, y in enumerate(data):
        values, covariance = scipy.optimize.curve_fit(response, doses, y, [40, 2, 0.8])
        assert_allclose(np.array(fits.params)[:, number], values, 1e-3)
        assert_allclose(fits.covariance[number], covariance, 1e-2)


@pytest.mark.slow
def test_minima_on_a_kink():
    x = np.arange(12.0)
    data = np.random.default_rng(0).normal(x / 2 + 2 * np.maximum(x - 4, 0), 0.3, (60, 12))
    fits = least_squares_batch(
        lambda p, y: p[0] + p[1] * x + p[2] * jnp.maximum(x - p[3], 0) - y,
        [1.0, 0.5, 2.0, 4.2],
        data,
        in_axes=(None, 0),
    )
    assert fits.converged.all() and np.any(abs(fits.params[3] - 4) < 1e-3)
    for y, at, chi_square in zip(data, fits.params[3], fits.chi_square, strict=True):
        nearby = at + np.linspace(-0.01, 0.01, 5)
        designs = (np.c_[np.ones(12), x, np.maximum(x - each, 0)] for each in nearby)
        assert chi_square < min(np.linalg.lstsq(a, y, rcond=None)[1][0] for a in designs) * (
            1 + 0.05 / 12
        )


@pytest.mark.slow
def test_residuals_whose_squares_underflow_are_no_exact_fit():
    fits = fit_decays(np.outer([1, 1e-200], 3 * np.exp(-T / 1.2)))
    assert fits.converged.tolist() == [True, False]
    with pytest.raises(ConvergenceError, match=r"too small to square.*Divide"):
        least_squares(lambda p: p - 1e-200 * T, 1e-200)
    assert_allclose(least_squares(lambda p: (p - 1e-200 * T) / 1e-100, 1e-200).params, 3e-200)


@pytest.mark.slow
def test_two_axes_of_fits():
    errors = CUBE.std(axis=2, ddof=1) / 2
    for fits in (means(), means(np.moveaxis(CUBE, 2, 0), in_axes=(None, -2))):
        assert_allclose(fits.params, CUBE.mean(axis=2), 1e-3)
        assert_allclose([fits.errors[""], fits.covariance[..., 0, 0] ** 0.5], [errors] * 2, 1e-3)
        assert fits.shape == fits.status.shape == fits.chi_square.shape == (2, 3)
        assert_allclose(fits[1, -3].residuals, fits.params[1, 0] - CUBE[1, 0])
    with pytest.raises(ValueError, match="the first of 2 axes"):
        means(in_axes=(None, 2))
    with pytest.raises(ValueError, match="batch_ndim is 0"):
        means(batch_ndim=0)
    with pytest.raises(ValueError, match=r"3 by 2 fits.*has 2 by 3"):
        least_squares_batch(lambda p, y: p - y, np.ones((3, 2)), CUBE, batch_ndim=2)


def test_pythons_operators():
    fits = means()
    assert len(fits) == 2 and fits[0, 1] == fits[0, 1] != fits[1, 1]
    for misuse in (bool, list, lambda x: x == means(), lambda x: x[0], lambda x: x[0, :]):
        with pytest.raises(TypeError, match="fits"):
            misuse(fits)
    assert [fit.chi_square for fit in means(CUBE[0], batch_ndim=1)] == list(fits.chi_square[0])


@pytest.mark.slow
def test_a_batch_is_pickled_without_its_function():
    data = CUBE.copy()
    data[1, 2] = np.nan
    start = {"mean": data[..., 0]}
    fits = least_squares_batch(lambda p, y: p["mean"] - y, start, data, batch_ndim=2)
    again = pickle.loads(pickle.dumps(fits))
    assert_allclose(again.params["mean"], data.mean(axis=2), 1e-3)
    assert_allclose(again.error_of(lambda p: 2 * p["mean"]), data.std(axis=2, ddof=1), 1e-3)
    assert again[0, 1] == fits[0, 1] and again[0, 1].residuals is None and str(again) == str(fits)
    with pytest.raises(ConvergenceError, match=r"fit 1, 2 failed.*NaN"):
        again[1, 2]


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_mapped_list_with_two_readings_is_refused(kind):
    with pytest.raises(ValueError, match=r"args at '0.y' is a list.*np.stack.*an axis for each"):
        least_squares_batch(
            lambda p, d: p - jnp.asarray(d["y"]), 0.0, {"y": kind(CUBE[0])}, in_axes=(None, 0)
        )


@pytest.mark.slow
def test_a_mapped_list_with_one_reading():
    rows = list(CUBE[0])
    by_columns = least_squares_batch(
        lambda p, y: p - jnp.asarray(y), 0.0, rows, in_axes=(None, [0, 0, 0])
    )
    assert_allclose(by_columns.params, CUBE[0].mean(axis=0), 1e-3)
    assert_allclose(means(np.stack(rows), batch_ndim=1).params, CUBE[0].mean(axis=1), 1e-3)

    def of_a_pair(p, pair):
        y, offset = pair
        return p - y - offset

    pair = least_squares_batch(of_a_pair, 0.0, tuple(CUBE), in_axes=(None, 0))
    assert_allclose(pair.params, CUBE.sum(axis=0).mean(axis=1), 1e-3)


def test_with_no_stderr(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert means().converged.all()


@pytest.mark.slow
def test_a_peak_that_has_run_off_is_no_minimum():
    x = np.linspace(0, 10, 100)

    def peak(p, y):
        return p[0] * jnp.exp(-(((x - p[1]) / p[2]) ** 2) / 2) + p[3] - y

    noise = np.random.default_rng(1).normal(2, 1, (500, len(x)))
    fits = least_squares_batch(peak, np.array([40.0, 5, 1, 2]), noise, in_axes=(None, 0))
    assert fits.converged.sum() > 300
    assert np.all(abs(fits.params[fits.converged, 1]) < 1e6)


@pytest.mark.slow
def test_slopes_that_become_nan_on_the_way():
    """At dose zero they are finite for the start's exponent of 1, and NaN for any below."""
    dose = np.append(0, np.logspace(-3, 1, 11))

    def hill(p, y):
        return p[0] / (1 + (dose / p[1]) ** p[2]) + p[3] - y

    start = np.array([100, 0.1, 1, 0])
    wells = np.random.default_rng(0).normal(hill([90, 0.2, 0.95, 10], 0), 4, (20, len(dose)))
    fits = least_squares_batch(hill, start, wells, in_axes=(None, 0))
    expected = np.array([scipy.optimize.leastsq(hill, start, y)[0] for y in wells])
    assert np.all(abs(fits.params - expected) < fits.errors[""] / 100)


@pytest.mark.slow
@pytest.mark.parametrize("spoiler", [lambda p: p[1] / p[0], lambda p: jnp.sqrt(p[0])])
def test_an_infinite_result_leaves_the_errors_of_the_others(spoiler):
    def line(p, y):
        return p[0] + p[1] * T + p[2] * T**2 - y

    data = np.random.default_rng(0).normal(5 * T - 3, 0.1, (2, len(T)))
    fits = least_squares_batch(
        line, [1.0, 1.0, 0.0], data, in_axes=(None, 0), constraints={"0": positive}
    )
    assert not fits.params[0].any()
    for fit in (fits, fits[0]):
        twice, spoilt = fit.error_of(lambda p: (2 * p[1], spoiler(p)))
        assert_allclose(twice, 2 * fit.errors["1"], 1e-6)
        assert not np.isfinite(spoilt).any()


@pytest.mark.slow
def test_the_error_of_a_function_that_has_only_one_mode():
    def by_a_loop(p):
        return jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, 2 * s[1]), (0, p))[1]

    @jax.custom_vjp
    def with_a_backward_rule(p):
        return jnp.full(2, 8) * p

    with_a_backward_rule.defvjp(lambda p: (jnp.full(2, 8) * p, None), lambda _, g: (8 * g.sum(),))
    fits = means()
    errors = 8 * CUBE.std(axis=2, ddof=1) / 2
    assert_allclose(fits.error_of(by_a_loop), errors, 1e-3)
    assert_allclose(fits.error_of(with_a_backward_rule)[..., 1], errors, 1e-3)


@pytest.mark.slow
def test_integers_that_overflow_are_refused_whatever_the_first_fit_holds():
    def fit(hertz, data, axis):
        return least_squares_batch(
            lambda p, x, y: p * x**2 - y, 1e-19, hertz, data, in_axes=(None, axis, 0)
        )

    hertz = np.outer([1, 10**9], [4, 5, 6, 7])
    data = 2e-19 * hertz.astype(float) ** 2
    assert_allclose(fit(hertz.astype(float), data, 0).params, 2e-19)
    with pytest.raises(ValueError, match="holds integers"):
        fit(hertz, data, 0)
    data[0] = np.nan
    with pytest.raises(ValueError, match="holds integers"):
        fit(hertz[1], data, None)


@pytest.mark.slow
def test_a_tile_with_no_finite_start_has_the_form_of_the_others():
    def fit(start, within):
        fits = least_squares_batch(
            lambda p, y: p["a"][0] + p["b"] * T + p["c"] - y, start, decays(4), constraints=within
        )
        return fits.names, fits.covariance.shape

    start = {"a": np.full((4, 2), 0.5), "b": np.full(4, 2.5), "c": np.full(4, 2.5)}
    empty = jax.tree.map(lambda x: x * np.nan, start)
    for within in ({"b": between(2, 3), "c": derived(lambda p: p["b"])}, {"a": simplex}):
        assert fit(empty, within) == fit(start, within)


@pytest.mark.slow
def test_a_robust_loss_with_a_scale_far_below_the_noise_loses_no_pixel():
    random = np.random.default_rng(0)
    data = random.normal(random.uniform(500, 5000, (2000, 1)) * np.exp(-T / 2) + 100, 20)
    options = {"loss": "huber", "f_scale": 0.3}
    fits = least_squares_batch(decay, [1000.0, 1.5, 0.0], data, in_axes=(None, 0), **options)
    assert fits.converged.all()
    theirs = scipy.optimize.least_squares(decay, fits[0].params, args=(data[0], np), **options)
    assert fits.chi_square[0] == pytest.approx(2 * theirs.cost, 1e-3)


@pytest.mark.slow
def test_no_strong_dip_is_lost_at_a_width_of_zero():
    x = np.linspace(2840, 2900, 100)

    def dip(p, y):
        return p[0] * (1 - p[1] / (1 + ((x - p[2]) / p[3]) ** 2)) - y

    random = np.random.default_rng(0)
    truth = random.uniform([8e4, 0.01, 2864, 2], [12e4, 0.05, 2876, 5], (1000, 4))
    data = random.normal(dip(truth.T[:, :, None], 0), 100)
    within = {"1": positive, "3": positive}
    start = [1e5, 0.02, 2870.0, 3.0]
    fits = least_squares_batch(dip, start, data, in_axes=(None, 0), constraints=within)
    assert_allclose(fits.params[2], truth[:, 2], atol=1)


@pytest.mark.slow
def test_an_amplitude_of_zero_is_no_answer_where_another_phase_finds_a_signal():
    times = np.arange(1, 9) / 8

    def echo(p, y):
        return p[0] * jnp.exp(1j * p[1] - p[2] * times) - y

    noise = np.random.default_rng(0).normal(0, 10, (8, 2)).view(complex)[:, 0]
    data = echo([700, 3, 0.5], noise)
    fit = least_squares(echo, [0.0, 0.0, 0.4], data, constraints={"0": positive})
    assert abs(fit.params[0] - 700) < 3 * fit.errors["0"] < 50


@pytest.mark.slow
@pytest.mark.parametrize("height", [1.0, 0.0])
def test_a_wave_in_the_opposite_phase_is_found_at_its_own_frequency(height):
    x = np.linspace(0, 10, 100)

    def wave(p, y):
        return p[0] * jnp.sin(2 * np.pi * p[1] * x + p[2]) + p[3] - y

    phases = np.linspace(-np.pi, np.pi, 400)[:, None]
    data = np.random.default_rng(0).normal(2 * np.sin(2 * np.pi * x + phases), 0.2)
    start, within = [height, 1.0, 0.0, 0.0], {"0": positive}
    fits = least_squares_batch(wave, start, data, in_axes=(None, 0), constraints=within)
    assert np.all(fits.params[0] > 0) and np.all(abs(fits.params[1]) < 2)
    alone = least_squares(wave, [0.0, 1.002, 0.1, 0.0], data[0], constraints=within)
    assert_allclose(alone.params[:2], [2, 1], 0.05)


@pytest.mark.slow
def test_counts_in_the_first_bin_alone_give_no_lifetime():
    data = np.outer([1, 5, 4095], T == 0)
    fits = least_squares_batch(
        lambda p, y: p[0] * jnp.exp(-T / p[1]) - y, [10.0, 2.0], data, in_axes=(None, 0)
    )
    assert not np.any(fits.params[1] > fits.errors["1"])


@pytest.mark.slow
@pytest.mark.parametrize("within", [None, {"1": positive}])
def test_a_squared_parameter_that_ends_at_zero_still_widens_the_other_errors(within):
    energy = np.geomspace(2, 100, 15)
    terms = np.array([1 / energy, 1 / energy**2, np.ones(15)])

    def resolution(p, y):
        return jnp.sqrt(jnp.array(p) ** 2 @ terms) - y

    data = np.random.default_rng(0).normal(resolution([10.0, 2, 1], 0), 0.1, (40, 15))
    start = [5.0, 5.0, 1.0]
    fits = least_squares_batch(resolution, start, data, in_axes=(None, 0), constraints=within)
    at_zero = np.flatnonzero(np.isinf(fits.errors["1"]))
    assert len(at_zero) > 5
    for number in at_zero:
        values = np.array(fits.params)[:, number]
        # These are the slopes by the first, by the square of the second, and by the third.
        slopes = terms.T * [values[0], 1 / 2, values[2]] / np.sqrt(values**2 @ terms)[:, None]
        variances = np.linalg.inv(slopes.T @ slopes).diagonal() * fits.chi_square[number] / 12
        assert_allclose([fits.errors[k][number] ** 2 for k in "02"], variances[::2], 0.01)
    alone = least_squares(resolution, start, data[number], constraints=within)
    assert_allclose(alone.errors["0"], fits.errors["0"][number], 0.01)


@pytest.mark.slow
def test_two_decays_get_along_the_valley_where_a_pixel_has_one():
    x = np.linspace(0, 12, 100)

    def two(p, y):
        return p[0] * jnp.exp(-x / p[1]) + p[2] * jnp.exp(-x / p[3]) + p[4] - y

    data = np.random.default_rng(0).normal(800 * np.exp(-x / 2.5) + 5, 5, (200, len(x)))
    within = {"*": positive, "1": between(0.1, 10), "3": between(0.1, 10)}
    start = [500.0, 3.0, 500.0, 0.5, 0.0]
    fits = least_squares_batch(two, start, data, in_axes=(None, 0), constraints=within)
    assert fits.converged.mean() > 0.85
    assert_allclose((fits.params[0] + fits.params[2])[fits.converged], 800, atol=25)


@pytest.mark.slow
def test_a_height_and_a_time_that_run_off_together_seldom_pass():
    """Far out, the rounding of `1 - exp` makes stairs, which may look like kinks or minima."""
    x = np.linspace(0, 10, 40)

    def recovery(p, y):
        return p[2] + p[0] * (1 - jnp.exp(-x / p[1])) - y

    noise = np.random.default_rng(1).normal(10, 1, (5000, len(x)))
    fits = least_squares_batch(recovery, np.array([100.0, 2, 10]), noise, in_axes=(None, 0))
    assert fits.converged.sum() > 2500
    assert np.sum(abs(fits.params[:, 0]) > 1e6) <= 7


@pytest.mark.slow
def test_a_curve_that_falls_between_two_doses_ends_at_the_bound_of_its_steepness():
    dose = np.append(0, np.geomspace(0.01, 100, 9))

    def hill(p, y, xp=jnp):
        return p[0] / (1 + (xp.asarray(dose) / p[1]) ** p[2]) + p[3] - y

    random = np.random.default_rng(0)
    truth = random.uniform([40, 0.1, 5, 0], [100, 10, 6, 10], (100, 4))
    wells = random.normal(hill(truth.T[:, :, None], 0, np))
    within = {"1": between(1e-3, 1e3), "2": between(0.1, 20)}
    start = [70.0, 1.0, 1.0, 5.0]
    fits = least_squares_batch(hill, start, wells, in_axes=(None, 0), constraints=within)
    assert fits.converged.sum() >= 99 and np.sum(fits.params[2] == 20) > 10
    bounds = [-np.inf, 1e-3, 0.1, -np.inf], [np.inf, 1e3, 20, np.inf]
    for number in np.flatnonzero(fits.params[2] == 20):
        data = wells[number], np
        theirs = scipy.optimize.least_squares(hill, truth[number], bounds=bounds, args=data)
        assert fits.chi_square[number] < 2 * theirs.cost * (1 + 0.05 / len(dose))


@pytest.mark.slow
def test_threads_change_no_result(monkeypatch):
    data = decays(1500)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    alone = fit_decays(data)

    pools = []

    class Pool(concurrent.futures.ThreadPoolExecutor):
        def __init__(self, threads):
            pools.append(threads)
            super().__init__(threads)

    monkeypatch.setattr(os, "cpu_count", lambda: 5)
    monkeypatch.setattr(concurrent.futures, "ThreadPoolExecutor", Pool)
    monkeypatch.setattr(chunks, "_SECONDS_WORTH_A_THREAD", 1e-9)
    shared = fit_decays(data)
    assert 5 in pools
    assert_array_equal(shared.params, alone.params)
    assert_array_equal(shared.covariance, alone.covariance)

    def with_a_callback(p, y):
        jax.debug.callback(lambda: None)
        return p - y

    pools.clear()
    fits = least_squares_batch(with_a_callback, 0.0, data[4:], in_axes=(None, 0))
    assert_allclose(fits.params, data[4:].mean(axis=1), 1e-3)
    assert not pools  # the user's code need not be safe for threads


@pytest.mark.slow
def test_a_map_of_noise_in_single_precision():
    x = np.linspace(480, 560, 160, dtype=np.float32)

    def line(p, y):
        return p[0] + p[1] / (1 + ((x - p[2]) / p[3]) ** 2) - y

    noise = np.random.default_rng(0).normal(600, 15, (1000, len(x))).astype(np.float32)
    level = np.median(noise, axis=1)
    start = np.stack([level, noise.max(axis=1) - level, x[noise.argmax(axis=1)], 0 * level + 3], 1)
    fits = least_squares_batch(line, start, noise, allow_float32=True)
    assert 300 < fits.converged.sum() < 1000
    assert np.all((fits.chi_square < noise.var(axis=1) * len(x))[fits.converged])


@pytest.mark.slow
def test_sets_with_idle_directions_are_linearized_for_all_fits_together(monkeypatch):
    start = {"mix": np.full((2, 3), 1 / 3), "axis": np.array([0.6, 0.8]), "turn": np.eye(3)}
    within = {"mix": simplex, "axis": unit_norm, "turn": orthogonal}
    truth = ravel_pytree(start)[0]
    design = np.random.default_rng(0).normal(size=(40, len(truth)))
    data = np.random.default_rng(1).normal(design @ truth, 0.1, (200, 40))

    def linear(p, y):
        return design @ ravel_pytree(p)[0] - y

    calls = []
    with monkeypatch.context() as patch:
        linearize = Unravel.linearize
        patch.setattr(Unravel, "linearize", lambda *args: calls.append(1) or linearize(*args))
        fits = least_squares_batch(linear, start, data, in_axes=(None, 0), constraints=within)
    assert np.all(fits.status == Status.CONVERGED) and len(calls) < 10
    alone = least_squares(linear, start, data[7], constraints=within)
    assert_allclose(fits.covariance[7], alone.covariance, atol=1e-3 * alone.covariance.max())


@pytest.mark.slow
def test_one_fit_stays_at_an_empty_pixels_answer():
    def binding(p, y):
        return p[0] * (1 - jnp.exp(-p[1] * T)) - y

    blanks = np.random.default_rng(0).normal(size=(40, len(T)))
    within = {"*": positive}
    fits = least_squares_batch(binding, [50.0, 1.0], blanks, in_axes=(None, 0), constraints=within)
    empty = np.flatnonzero(fits.status == Status.UNDETERMINED)
    assert len(empty) > 10
    for number in empty:
        again = least_squares(binding, fits[number].params, blanks[number], constraints=within)
        assert_allclose(again.params, fits[number].params)
        assert_allclose(again.covariance, fits.covariance[number], 1e-6)


@pytest.mark.slow
def test_a_weak_parameter_that_runs_off_early_is_brought_back():
    volts = np.linspace(0, 0.65, 50)

    def solar_cell(p, amps):
        light, dark, ideality, series, shunt = p
        thermal, total = 0.02585 * ideality, series + shunt
        z = jnp.log(dark * series * shunt / (thermal * total))
        z += shunt * (series * (light + dark) + volts) / (thermal * total)
        w = jnp.logaddexp(0, z)
        for _ in range(5):  # Newton's steps for Lambert's W of exp(z)
            w *= (1 + z - jnp.log(w)) / (1 + w)
        return (shunt * (light + dark) - volts) / total - thermal / series * w - amps

    random = np.random.default_rng(0)
    truth = random.uniform([0.03, 1e-10, 1.2, 0.5, 1500], [0.04, 3e-10, 1.3, 2, 3000], (200, 5))
    amps = random.normal(jax.vmap(solar_cell, (0, None))(truth, 0), 5e-5)
    start = np.array([0.035, 1e-9, 1.4, 1, 1000])
    fits = least_squares_batch(solar_cell, start, amps, in_axes=(None, 0))
    assert fits.converged.mean() > 0.95
    assert np.all((abs(fits.params - truth) < 5 * fits.errors[""])[fits.converged, 0])


@pytest.mark.slow
def test_a_saturated_pixel_shows_no_signal():
    levels = np.random.default_rng(0).integers(100, 65536, (200, 1))
    fits = fit_decays(levels * np.ones(len(T)))
    assert fits.converged.mean() > 0.9
    assert not np.any(abs(fits.params[0]) > 5 * fits.errors["0"])


@pytest.mark.slow
def test_a_robust_fit_does_not_settle_on_a_spike_in_the_first_bin():
    x = np.linspace(0, 12, 64)

    def fading(p, y):
        return p[0] * jnp.exp(-x / p[1]) + p[2] - y

    random = np.random.default_rng(0)
    truth = random.uniform([50, 1, 4], [100, 4, 6], (300, 3))
    data = random.normal(fading(truth.T[:, :, None], 0)) + 200 * (x == 0)
    options = {"in_axes": (None, 0), "loss": "cauchy", "f_scale": 2.5}
    fits = least_squares_batch(fading, [20.0, 2.0, 1.0], data, **options)
    assert np.all(abs(fits.params[1] - truth[:, 1]) < 5 * fits.errors["1"])
