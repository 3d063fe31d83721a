"""A fit ends in a minimum or an error."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from careless_fits import judge, tasks
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from support import x64

from jax_diffspec import constraints as c
from jax_diffspec.fit import ConvergenceError, least_squares

T = np.linspace(0, 5, 80)
NOISE = np.random.default_rng(3).normal(size=80)
in_double = pytest.mark.usefixtures("double_precision")


def outcome(task):
    try:
        fit = least_squares(
            lambda p, x, y: task.function(jnp, x, *p) - y,
            task.start,
            task.x,
            task.y,
            constraints={"**": c.between(task.low, None)},
            allow_float32=True,
            **task.options,
        )
    except ConvergenceError:
        return "error"
    return judge(task, fit.params, fit.errors[""])


def check_careless_fits(count, seed):
    outcomes = collections.Counter(map(outcome, tasks(count, seed)))
    assert not outcomes["wrong"] and outcomes["right"] >= 0.9 * count, outcomes


@in_double
@pytest.mark.slow
def test_careless_fits():
    check_careless_fits(48, seed=0)


@pytest.mark.slow
@pytest.mark.sweep
def test_many_careless_fits_in_either_precision():
    check_careless_fits(160, seed=1)
    with x64():
        check_careless_fits(160, seed=2)


@in_double
def test_the_residuals_and_chi_square_are_those_at_the_result():
    y = 2 * np.exp(0.6 * T) + 5 + NOISE / 10

    def growth(p):
        return {"y": p["a"] * jnp.exp(6 * p["k"] * T) + p["c"] - y, "z": 1j * (p["c"] - 5)}

    start = {"a": 1.0, "k": 1.0, "c": 1.0}
    fit = least_squares(growth, start, constraints={"a": c.positive, "c": c.positive})
    assert_allclose([fit.params[name] for name in "akc"], [2, 0.1, 5], 0.03)
    expected = growth(fit.params)
    for name, residuals in expected.items():
        assert_allclose(fit.residuals[name], residuals, atol=1e-12)
    assert_allclose(fit.chi_square, sum(np.vdot(x, x).real for x in expected.values()))


@in_double
@pytest.mark.parametrize("options", [{"ftol": 0.9}, {"xtol": 10.0}, {"gtol": 1e9}])
def test_no_tolerance_turns_the_test_off(options):
    y = 1e6 * np.exp(-T) + 1e4 * NOISE
    try:
        fit = least_squares(lambda p: p[0] * jnp.exp(-p[1] * T) - y, [1.0, 0.2], **options)
    except ConvergenceError:
        fit = least_squares(lambda p: p[0] * jnp.exp(-p[1] * T) - y, [1.0, 0.2])
    assert_allclose(fit.params, [1e6, 1], 0.03)


@in_double
@pytest.mark.parametrize(
    ("model", "start", "truth"),
    [
        (lambda a, k: a * (1 - jnp.exp(-k * T)), [0.0, 0.0], [3, 2]),
        (lambda a, t: a * jnp.exp(-T / t), [1.0, 1e-6], [3, 2]),
        (lambda a, t: a * jnp.exp(-T / t), [1.0, 1e30], [3, 2]),
        (lambda a, m, w: a * jnp.exp(-(((2 * T - m) / w) ** 2)), [3.0, 17.0, 1.0], [3, 5, 1]),
        (lambda a, m: a * jnp.exp(-((2 * T - m) ** 2)), [3.0, 170.0], [3, 5]),
    ],
)
def test_a_start_on_a_plateau_is_no_answer(model, start, truth):
    y = model(*truth) + NOISE / 50
    try:
        found = least_squares(lambda p: model(*p) - y, start).params
    except ConvergenceError as error:
        assert np.sum((model(*error.params) - y) ** 2) <= np.sum((model(*start) - y) ** 2)
    else:
        assert_allclose(np.abs(found), truth, 0.03)


@in_double
def test_a_start_with_no_slope_finds_its_way_off():
    y = 3 * (1 - np.exp(-2 * T))
    fit = least_squares(lambda p: p[0] * (1 - jnp.exp(-p[1] * T)) - y, [0.0, 0.0])
    assert_allclose(fit.params, [3, 2])


@in_double
@pytest.mark.parametrize(
    ("residuals", "start"),
    [
        (lambda p: p["a"] * jnp.exp(-T / p["t"]) - (T == 0) + 0.1 * (T > 0), {"a": 1.0, "t": 1.0}),
        (lambda p: p["a"] * jnp.expm1(-T / p["t"]) + T + T**2 / 50, {"a": 1.0, "t": 1.0}),
        (lambda p: jnp.tanh(p["t"]) - 2 + NOISE, {"t": 0.5}),
    ],
    ids=["to zero", "down a valley", "to infinity"],
)
@pytest.mark.slow
def test_a_parameter_that_runs_off_is_an_error(residuals, start):
    within = {"t": c.between(0, None)} if "a" in start else None
    with pytest.raises(ConvergenceError, match=r"'[at]'.*Give") as caught:
        least_squares(residuals, start, constraints=within)
    assert np.sum(residuals(caught.value.params) ** 2) < np.sum(residuals(start) ** 2)


@in_double
def test_the_centre_of_an_absent_peak_is_not_determined():
    y = 1 - 0.2 * np.exp(-((T - 2) ** 2)) + NOISE / 100
    fit = least_squares(
        lambda p: p["b"] + p["h"] * jnp.exp(-10 * (T - p["m"]) ** 2) - y,
        {"b": 1.0, "h": 0.1, "m": 2.0},
        constraints={"h": c.positive, "m": c.between(1.8, 2.2)},
    )
    assert (fit.params["h"], fit.errors["m"]) == (0, np.inf)
    assert_allclose(fit.params["b"], y.mean())


@in_double
@pytest.mark.parametrize(
    ("model", "start", "truth"),
    [
        (lambda a, t: 293.15 + a * jnp.exp(-T / t), [0.1, 1.0], [0.003, 2]),
        (lambda a, b: a * T + b, [1.0, 1.0], [0, 0]),
        (lambda m, w: 1 / (1 + ((4e11 + T - m) / w) ** 2), [4e11 + 2, 2.0], [4e11 + 3, 0.7]),
    ],
    ids=["a large constant", "zero", "a large parameter"],
)
def test_an_exact_fit_passes_by_rounding(model, start, truth):
    y = np.nextafter(model(*truth), np.inf * NOISE) * (truth != [0, 0])
    fit = least_squares(lambda p: model(*p) - y, start)
    assert_allclose(fit.params, truth, rtol=0, atol=1e-4)


@in_double
def test_a_minimum_on_a_kink():
    x, ends_on_a_sample = np.arange(12.0), 0
    for seed in range(25):
        y = np.random.default_rng(seed).normal(1 + x / 2 + 2 * np.maximum(x - 4, 0), 0.3)
        fit = least_squares(
            lambda p, y: p[0] + p[1] * x + p[2] * jnp.maximum(x - p[3], 0) - y,
            [1.0, 0.5, 2.0, 4.2],
            y,
        )
        nearby = fit.params[3] + np.linspace(-0.01, 0.01, 21)
        designs = (np.c_[np.ones(12), x, np.maximum(x - at, 0)] for at in nearby)
        lowest = min(np.linalg.lstsq(design, y, rcond=None)[1][0] for design in designs)
        assert fit.chi_square < lowest * (1 + 0.05 / 12)
        ends_on_a_sample += abs(fit.params[3] - 4) < 1e-3
    assert ends_on_a_sample


@in_double
@pytest.mark.parametrize("within", [{}, {"1": c.positive}])
def test_a_parameter_that_enters_squared_may_end_at_zero(within):
    x = T + 1
    y = x - 0.05 / x + NOISE / 100
    fit = least_squares(lambda p: jnp.hypot(p[0] * x, p[1]) - y, [2.0, 1.0], constraints=within)
    assert_allclose(fit.params, [x @ y / (x @ x), 0], atol=1e-4)


@in_double
def test_the_place_of_a_step_is_not_returned_as_it_started():
    y = np.where(T > 2, 3, 1) + NOISE / 10
    with pytest.raises(ConvergenceError, match=r"plateau.*'2'.*freeze"):
        least_squares(lambda p: jnp.where(p[2] < T, p[1], p[0]) - y, [1.0, 3.0, 2.5])


def check_a_narrow_line(centre, width):
    def line(x, height, middle, width, level):
        return height / (1 + ((x - middle) / width) ** 2) + level

    x = np.arange(-40, 40) * width / 8
    y = line(x, 1, 0, width, 0.1) + NOISE / 50
    start = [1.2, centre, 1.3 * width, 0.0]
    fit = least_squares(lambda p, x: line(x, *p) - y, start, centre + x, allow_float32=True)
    covariance = scipy.optimize.curve_fit(line, x, y, [1, 0, width, 0])[1]
    assert_allclose([*fit.errors.values()], np.sqrt(covariance.diagonal()), 0.02)


def test_a_narrow_line_far_from_zero():
    check_a_narrow_line(6563.0, 2.0**-5)
    with x64():
        check_a_narrow_line(4.29e14, 1024.0)


@in_double
def test_parameters_that_the_precision_cannot_part():
    years = 2015 + 2 * T
    y = (years - 2020) ** 5 / 100 + NOISE / 100
    with pytest.raises(ConvergenceError, match=r"float64.*middle of its range"):
        least_squares(lambda p: jnp.polyval(p, years) - y, np.zeros(6))
    centred = least_squares(lambda p: jnp.polyval(p, years - 2020) - y, np.zeros(6))
    assert_allclose(centred.params, np.polyfit(years - 2020, y, 5), 1e-6)


@in_double
def test_a_slope_that_autodiff_gives_as_nan():
    def stretched(xp, t, a, s, b):
        return a * xp.exp(-((t / s) ** b))

    y = stretched(np, T, 1, 1.5, 0.7) + NOISE / 100
    fit = least_squares(lambda p: stretched(jnp, T, *p) - y, jnp.ones(3))
    values, covariance = scipy.optimize.curve_fit(lambda *x: stretched(np, *x), T, y, np.ones(3))
    assert_allclose(fit.params, values, 1e-5)
    assert_allclose(fit.covariance, covariance, 1e-3)
    assert_allclose(fit.error_of(lambda p: stretched(jnp, T, *p))[0], fit.errors[""][0], 1e-6)


@in_double
@pytest.mark.parametrize("truth", [[0.7, 0.35, -0.05, 0], [1.3, -0.1, -0.1, -0.1], [0.25] * 4])
def test_fractions_may_end_at_zero(truth):
    basis = np.random.default_rng(0).random((80, 4))
    y = basis @ truth + NOISE / 100
    fit = least_squares(
        lambda p: basis @ p["f"] - y, {"f": np.eye(4)[3]}, constraints={"f": c.simplex}
    )
    expected = scipy.optimize.nnls(np.vstack([basis, np.full(4, 1e6)]), [*y, 1e6])[0]
    assert_allclose(fit.params["f"], expected, atol=1e-8)

    into_all = np.vstack([np.eye(3), -np.ones(3)])
    design = basis @ into_all
    covariance = into_all @ np.linalg.inv(design.T @ design) @ into_all.T * fit.chi_square / 77
    assert_allclose(fit.errors["f"], np.sqrt(covariance.diagonal()), 1e-6)


@in_double
def test_ordered_entries_may_meet():
    y = np.linspace(0, 1, 12) + NOISE[:12] / 3
    fit = least_squares(lambda p: p["v"] - y, {"v": np.arange(12.0)}, constraints={"v": c.ordered})
    assert_allclose(fit.params["v"], scipy.optimize.isotonic_regression(y).x, atol=1e-10)


@in_double
def test_a_residual_under_a_mask_is_no_datum():
    y, is_kept = 2 * T + NOISE, np.arange(80) % 4 == 0
    y[1] = np.nan
    masked = least_squares(lambda p: jnp.where(is_kept, p[0] * T + p[1] - y, 0), jnp.ones(2))
    values, covariance = np.polyfit(T[is_kept], y[is_kept], 1, cov=True)
    assert masked.degrees_of_freedom == 18
    assert_allclose(masked.params, values)
    assert_allclose(masked.covariance, covariance)


def test_a_height_at_its_bound_whose_peak_has_run_off():
    y = 4e6 - 2e6 / (1 + (T - 2) ** 2) + 4e4 * NOISE

    def fit_from(centre, width):
        return least_squares(
            lambda p: p[0] - p[1] / (1 + ((T - p[2]) / p[3]) ** 2) - y,
            np.array([y.mean(), 0, centre, width]),
            constraints={"**": c.positive},
            allow_float32=True,
        )

    assert_allclose(fit_from(40, 0.1).params, [4e6, 2e6, 2, 1], 0.05)
    # From so far off it takes luck to find the peak. But a height of zero is no answer.
    try:
        assert_allclose(fit_from(4e6, 1e-3).params, [4e6, 2e6, 2, 1], 0.05)
    except ConvergenceError as error:
        assert "plateau" in str(error)


@in_double
def test_a_maximum_is_no_answer():
    t = np.linspace(0, 2 * np.pi, 1000, endpoint=False)
    fit = least_squares(lambda phase: jnp.sin(t + phase) + np.sin(t), 0.0)
    assert_allclose(np.cos(fit.params), -1)


@in_double
def test_data_sets_in_units_far_apart():
    large, small = 2 * np.exp(-T) + NOISE / 50, 1e-9 * (3 * np.exp(-T / 2) + NOISE[::-1] / 50)

    def decay(p, y):
        return p[0] * jnp.exp(-T / p[1]) - y

    alone = least_squares(decay, [1e-9, 1.0], small)
    both = least_squares(
        lambda p: [decay(p[0], large), decay(p[1], small)], [[1.0, 1.0], [1e-9, 1.0]]
    )
    assert_allclose(both.params[1], alone.params, 1e-2)


@in_double
@pytest.mark.slow
@pytest.mark.sweep
def test_an_ode_solver_is_not_probed_with_wild_rates():
    def residuals(p):
        return odeint(lambda y, t: -(p[1] + p[2]) * y, p[0], T) - 2 * np.exp(-T) - NOISE / 100

    fit = least_squares(residuals, [1.0, 0.3, 0.3])
    assert_allclose([fit.params[0], fit.params[1] + fit.params[2]], [2, 1], 0.02)


@in_double
def test_an_exact_fit_whose_answer_is_zero():
    t = np.linspace(0, 1, 20)
    assert abs(least_squares(lambda d: (1 + d) * 0.1 * t * 3 - 0.3 * t, 0.3).params) < 1e-14


@in_double
def test_a_tiny_answer_is_not_taken_for_zero():
    fit = least_squares(lambda a: a * T - 1e-19 * (T + NOISE), 1.0)
    assert_allclose(fit.params, 1e-19 * (T + NOISE) @ T / (T @ T))


@in_double
def test_a_repeated_eigenvalue_has_no_slope():
    def levels(p):
        """The eigenvalues of `[[p[0], p[1]], [p[1], -p[0]]]`."""
        return jnp.sqrt(p[0] ** 2 + p[1] ** 2) * np.array([-1, 1])

    def residuals(p, split):
        return [levels(p) - split * np.array([-1, 1]), p]

    with pytest.raises(ConvergenceError, match=r"is nan.*repeated eigenvalue") as caught:
        least_squares(residuals, np.zeros(2), np.array(0.0))
    assert "root" not in str(caught.value)
    apart = least_squares(residuals, np.zeros(2), np.array(3.0))
    assert_allclose(np.linalg.norm(apart.params), 2, 1e-6)
    at_zero = least_squares(lambda p: p, np.zeros(2), absolute_sigma=True)
    assert np.isnan(at_zero.error_of(levels)).all()


@in_double
def test_verbose_prints_the_real_cost(capsys):
    least_squares(lambda p: p - np.array([1.0, 3.0]), 0.0, verbose=1)
    assert "initial cost 5.0000e+00, final cost 1.0000e+00" in capsys.readouterr().out
