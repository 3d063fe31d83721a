"""Batches of fits, against one fit at a time, SciPy and simulation."""

import collections
import dataclasses
import io
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from careless_fits import CURVES, judge, tasks
from numpy.testing import assert_allclose
from support import Positive, compilations, x64

import jax_diffspec as jds
from jax_diffspec import constraints as c
from jax_diffspec.fit import ConvergenceError, Status, least_squares, least_squares_batch

X = np.linspace(0, 10, 60)
START = {"height": 2.0, "centre": 5.0, "width": 1.0, "level": 0.1}
WITHIN = {
    "height": c.positive,
    "centre": c.between(2, 8),
    "width": c.between(0.3, 3),
    "level": c.positive,
}
in_double = pytest.mark.usefixtures("double_precision")


def peak(xp, height, centre, width, level):
    return height * xp.exp(-(((X - centre) / width) ** 2) / 2) + level


def residuals(params, y):
    return peak(jnp, **params) - y


def spectra(count, seed=0):
    """About a fifth have a level below zero, and so end on its bound."""
    random = np.random.default_rng(seed)
    truth = random.uniform([1, 4, 0.7, -0.05], [3, 6, 1.3, 0.2], (count, 4))
    return random.normal(peak(np, *truth.T[:, :, None]), 0.05)


def check_against_one_fit(fits, number, fit):
    values = jds.split(jax.tree.map(lambda x: x[number], fits.params))[0]
    for path, value in jds.split(fit.params)[0].items():
        assert np.all(abs(values[path] - value) <= abs(fit.errors[path]) / 100), (number, path)
        assert_allclose(fits.errors[path][number], fit.errors[path], 0.01)
    assert fits.names == fit.names
    assert fits.degrees_of_freedom[number] == fit.degrees_of_freedom
    assert_allclose(fits.chi_square[number], fit.chi_square, 1e-5)
    scale = np.sqrt(np.outer(*[fit.covariance.diagonal()] * 2))
    assert_allclose(fits.covariance[number] / scale, fit.covariance / scale, atol=0.01)


def check_a_map(count, compared):
    data = spectra(count)
    empty = np.arange(3, count, 500)
    data[empty] = np.random.default_rng(1).normal(0.1, 0.05, (len(empty), len(X)))
    data[5, 7] = np.nan
    fits = least_squares_batch(residuals, START, data, in_axes=(None, 0), constraints=WITHIN)

    has_a_peak = np.setdiff1d(np.arange(count), [5, *empty])
    assert fits.converged[has_a_peak].all() and not fits.converged[5]
    assert np.isnan([fits.params["width"][5], fits.errors["width"][5], fits.chi_square[5]]).all()
    assert np.all(fits.params["height"][empty[fits.converged[empty]]] < 0.3)
    assert 0.1 < np.mean(fits.params["level"] == 0) < 0.3
    for number in has_a_peak[:: len(has_a_peak) // compared]:
        fit = least_squares(residuals, START, data[number], constraints=WITHIN)
        check_against_one_fit(fits, number, fit)
    return fits


@in_double
def test_a_map():
    fits = check_a_map(40, compared=8)
    assert str(fits).startswith("40 fits of 4 parameters; 1 failed, the first being fits[5]")
    check_against_one_fit(fits, 39, fits[-1])
    with pytest.raises(ConvergenceError, match=r"fit 5 failed.*NaN"):
        fits[5]
    area = fits.error_of(lambda p: {"area": p["height"] * p["width"]})["area"]
    assert_allclose(area[0], fits[0].error_of(lambda p: p["height"] * p["width"]), 1e-6)
    assert np.isnan(area[5])
    assert_allclose(pickle.loads(pickle.dumps(fits[0])).chi_square, fits.chi_square[0])


@in_double
@pytest.mark.slow
def test_a_large_map():
    check_a_map(10_000, compared=100)


@in_double
def test_against_curve_fit_along_another_axis_and_with_no_new_program():
    def fit(data):
        return least_squares_batch(residuals, START, data.T, in_axes=(None, 1), absolute_sigma=True)

    fit(spectra(40, seed=1))
    data = spectra(40)
    assert compilations(lambda: fit(data).chi_square) == 0
    fits = fit(data)
    for number in range(0, 40, 7):
        values, covariance = scipy.optimize.curve_fit(
            lambda _, *x: peak(np, *x), X, data[number], [*START.values()], absolute_sigma=True
        )
        assert_allclose([fits.params[name][number] for name in START], values, atol=1e-4)
        assert_allclose(
            [fits.errors[name][number] for name in START], covariance.diagonal() ** 0.5, 1e-3
        )


@in_double
def test_a_start_for_each_fit_of_which_one_is_hopeless_and_one_is_nan():
    x = np.linspace(0, 1, 20)
    data = np.random.default_rng(0).normal(3 * np.tanh(2 * x), 0.05, (4, 20))
    data[1] = 3.0 * (x > 0) - 0.1 * x  # its best rate is infinite
    start = {"size": data.max(axis=1), "rate": np.array([1.0, 1, 3, np.nan])}
    fits = least_squares_batch(lambda p, y: p["size"] * jnp.tanh(p["rate"] * x) - y, start, data)
    assert fits.converged.tolist() == [True, False, True, False]
    assert_allclose(fits.params["rate"], [2, np.nan, 2, np.nan], 0.1)
    with pytest.raises(ConvergenceError, match=r"fit 1 failed.*'rate'"):
        fits[1]


@jds.register
@dataclasses.dataclass(frozen=True)
class Line:
    height: float
    centre: float
    width: float = jds.field(constraint=c.positive)
    name: str = jds.field("static", default="line")


@in_double
def test_a_bootstrap_with_ties_scatters_as_the_errors_say():
    x = np.linspace(0, 10, 300)

    def doublet(lines, x, y):
        return sum(p.height * jnp.exp(-(((x - p.centre) / p.width) ** 2)) for p in lines) - y

    random = np.random.default_rng(0)
    y = random.normal(doublet([Line(3.0, 4.0, 0.8), Line(2.0, 6.0, 0.8)], x, 0), 0.1)
    within = {"*.width": c.shared(), "1.centre": c.derived(lambda p: p[0].centre + 2)}
    best = least_squares(
        doublet, [Line(2.0, 4.2, 1.0), Line(2.0, 6.0, 1.0)], x, y, constraints=within
    )
    picks = random.integers(300, size=(256, 300))
    fits = least_squares_batch(
        doublet, best.params, x[picks], y[picks], in_axes=(None, 0, 0), constraints=within
    )
    assert fits.converged.all() and fits.params[1].name == "line"
    for path, values in jds.split(fits.params)[0].items():
        assert_allclose(np.std(values), best.errors[path], 0.25)
    assert_allclose(fits.params[1].centre, fits.params[0].centre + 2)
    one = least_squares(doublet, best.params, x[picks[0]], y[picks[0]], constraints=within)
    check_against_one_fit(fits, 0, one)


@in_double
@pytest.mark.parametrize("options", [{}, {"loss": "soft_l1", "f_scale": 0.1}])
def test_frozen_buffers_complex_residuals_and_masks_that_differ(options):
    def impedance(p, y, mask):
        return jnp.where(mask, p["z"] + p["gain"] / (1 + 1j * X * p["tau"]) - y, 0)

    random = np.random.default_rng(0)
    gains = np.arange(1.0, 5)
    data = 1 + 2j + gains[:, None] / (1 + 0.7j * X) + random.normal(0, 0.05, (4, 120)).view(complex)
    data[:, 11] += 2
    masks = random.random((4, 60)) < 0.7
    start = jds.freeze({"z": 0j, "tau": 1.0, "gain": gains}, "gain")
    axes = {"z": None, "tau": None, "gain": 0}
    fits = least_squares_batch(impedance, start, data, masks, in_axes=(axes, 0, 0), **options)
    assert fits.params["gain"].tolist() == gains.tolist()
    for number in (0, 3):
        own = jds.freeze({"z": 0j, "tau": 1.0, "gain": gains[number]}, "gain")
        fit = least_squares(impedance, own, data[number], masks[number], **options)
        check_against_one_fit(fits, number, fit)


@in_double
@pytest.mark.slow
def test_the_status_of_fits_in_a_tangent_space():
    """The third has data, but an infinite slope at its start."""
    start = jax.tree.map(lambda _: np.array([2, 2, 1, np.nan]), Positive(1.0))
    data = np.array([[1, 1.2], [np.nan, 1], [1, 1.2], [1, 1.2]])
    fits = least_squares_batch(lambda p, y: jnp.sqrt(p.value - 1) - y, start, data)
    assert fits.status.tolist() == [0, Status.NO_DATA, Status.NO_MINIMUM, Status.NO_DATA]


@in_double
@pytest.mark.slow
def test_a_start_outside_is_refused_before_any_fit_in_a_tangent_space(monkeypatch):
    monkeypatch.setattr(scipy.optimize, "least_squares", None)
    start = [jax.tree.map(lambda _: np.ones(2), Positive(1.0)), np.array([1.0, -1])]
    with pytest.raises(ValueError, match="in fit 1"):
        least_squares_batch(
            lambda p, y: p[0].value + p[1] * X - y,
            start,
            np.zeros((2, len(X))),
            in_axes=([0, 0], 0),
            constraints={"1": c.positive},
        )


@in_double
def test_a_simplex_a_tangent_space_and_two_offsets():
    data = np.random.default_rng(0).normal([[0.3, 0.7, 0.3], [0.6, 0.4, 0.6]], 0.01)
    fractions = least_squares_batch(
        lambda p, y: p["f"][np.array([0, 1, 0])] - y,
        {"f": np.ones(2) / 2},
        data,
        in_axes=(None, 0),
        constraints={"f": c.simplex},
    )
    assert_allclose(fractions.params["f"][:, 0], (data @ [1, -1, 1] + 1) / 3)

    points = least_squares_batch(lambda p, y: p.value - y, Positive(1.0), data, in_axes=(None, 0))
    assert_allclose(points.params.value, data.mean(axis=1))

    offsets = least_squares_batch(lambda p, y: p[0] + p[1] - y, [1.0, 0.5], data, in_axes=(None, 0))
    assert np.isinf(offsets.errors["0"]).all()
    assert_allclose(offsets.error_of(sum), data.std(axis=1, ddof=2) / np.sqrt(3))


@in_double
def test_a_maximum_is_no_answer():
    t = np.linspace(0, 2 * np.pi, 50, endpoint=False)
    fits = least_squares_batch(
        lambda phase, sign: jnp.sin(t + phase) - sign * np.sin(t), 0.0, [1, -1], in_axes=(None, 0)
    )
    assert_allclose(np.cos(fits.params), [1, -1])


def careless_outcomes(count, seed):
    """Those of the batch and of single fits. Each batch has one model, loss and bound."""
    groups = collections.defaultdict(list)
    for task in tasks(count, seed):
        groups[task.function, task.loss, task.low].append(task)
    together, alone = collections.Counter(), collections.Counter()
    for (function, loss, low), group in groups.items():

        def misfit(p, x, y, noise, function=function):
            return (function(jnp, x, *p) - y) / noise

        options = {"constraints": {"**": c.between(low, None)}, "loss": loss, "f_scale": 2}
        arrays = [
            np.array([getattr(x, name) for x in group]) for name in ("start", "x", "y", "noise")
        ]
        fits = least_squares_batch(misfit, *arrays, allow_float32=True, **options)
        for number, task in enumerate(group):
            found = fits.params[number], fits.errors[""][number]
            together[judge(task, *found) if fits.converged[number] else "error"] += 1
            try:
                fit = least_squares(
                    misfit, *(x[number] for x in arrays), allow_float32=True, **options
                )
                alone[judge(task, fit.params, fit.errors[""])] += 1
            except ConvergenceError:
                alone["error"] += 1
    return together, alone


@pytest.mark.slow
@pytest.mark.sweep
def test_careless_starts():
    with x64():
        together, alone = careless_outcomes(25 * len(CURVES), seed=0)
    assert not together["wrong"] and together["right"] >= alone["right"] - 2, (together, alone)


@pytest.mark.every_jax
def test_single_precision_and_data_as_people_hold_them():
    counts = np.random.default_rng(0).poisson(100 * np.exp(-X / 3), (3, 60)).astype("uint16")

    def decay(p, y):
        return -y + p[0] * jnp.exp(-X.copy() / p[1])

    with pytest.raises(ValueError, match="jax_enable_x64"):
        least_squares_batch(decay, [50.0, 1.0], counts, in_axes=(None, 0))
    fits = least_squares_batch(decay, [50.0, 1.0], counts, in_axes=(None, 0), allow_float32=True)
    expected = scipy.optimize.curve_fit(lambda x, a, t: a * np.exp(-x / t), X, counts[2])[0]
    assert_allclose(np.array(fits.params)[:, 2], expected, 1e-3)


@in_double
@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((START, np.ones((3, 60))), {"in_axes": None}, "maps nothing.*least_squares"),
        ((START, np.ones((3, 60))), {"in_axes": (0,)}, "needs 2 entries"),
        ((START, np.ones((3, 60))), {}, r"0 for params at 'centre', which has shape \(\).*None"),
        (
            (START | {"width": np.ones(2)}, np.ones((3, 60))),
            {"in_axes": (dict.fromkeys(START) | {"width": 0}, 0)},
            "'width' has 2 fits.*args at '0' has 3",
        ),
        (
            (START | {"width": np.array([1, 1, 9.0])}, np.ones((3, 60))),
            {"in_axes": (dict.fromkeys(START) | {"width": 0}, 0), "constraints": WITHIN},
            "in fit 2, params at 'width' holds 9.*within the bounds",
        ),
        (
            (START, np.ones((3, 60))),
            {"in_axes": (None, 0), "method": "lm"},
            "no method=.*least_squares",
        ),
        ((START, np.ones((3, 60))), {"in_axes": (None, 0), "loss": abs}, "only by its name"),
        (
            (START | {"width": 1}, np.ones((3, 60))),
            {"in_axes": (None, 0)},
            "'width' is the integer",
        ),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        least_squares_batch(residuals, *arguments, **options)


@in_double
@pytest.mark.parametrize("axis", [None, 0])
def test_an_empty_batch(axis):
    start = START if axis is None else dict.fromkeys(START, np.zeros(0))
    fits = least_squares_batch(
        residuals, start, np.zeros((0, 60)), in_axes=(axis, 0), constraints=WITHIN
    )
    assert (len(fits), fits.params["width"].shape, fits.covariance.shape) == (0, (0,), (0, 4, 4))
    assert fits.errors["width"].shape == fits.error_of(lambda p: p["width"]).shape == (0,)


@in_double
@pytest.mark.parametrize(("is_terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_a_bar_shows_only_where_someone_watches(is_terminal, progress, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr("jax_diffspec.fit._batch.api._SECONDS_BEFORE_A_BAR", 0)
    least_squares_batch(residuals, START, spectra(40), in_axes=(None, 0), progress=progress)
    assert ("40/40" in screen.getvalue()) == (is_terminal and progress)


@in_double
def test_one_fit_of_a_batch_is_what_it_was_when_the_data_change():
    data = spectra(40)
    expected = least_squares(residuals, START, data[0])
    fits = least_squares_batch(residuals, START, data, in_axes=(None, 0))
    assert_allclose(fits[0].residuals, expected.residuals, atol=1e-4)
    data[:] = spectra(40, seed=1)
    assert_allclose(fits[0].covariance, expected.covariance, 1e-2)
    assert_allclose(fits[0].chi_square, expected.chi_square, 1e-6)
    assert fits[0].residuals is None and "width" in str(fits[0])


@pytest.mark.parametrize("scale", [1e-19, 1e20])
def test_single_precision_where_squares_leave_its_range(scale):
    data = pd.DataFrame(np.random.default_rng(0).normal(2, 0.1, (2, 30)) * scale)
    fits = least_squares_batch(
        lambda p, y: p - y, scale, data, in_axes=(None, 0), allow_float32=True
    )
    assert_allclose(fits.params, data.mean(axis=1), 1e-5)
    assert_allclose(fits.errors[""], data.sem(axis=1), 1e-3)


@in_double
def test_a_flat_pixel_has_no_lifetime_and_a_masked_one_has_no_fit():
    def masked(p, y):
        model = p["height"] * jnp.exp(-X[:8] / p["tau"]) + p["level"]
        return jnp.where(jnp.isnan(y), 0, model - jnp.nan_to_num(y))

    pixels = np.array([np.nan, 5, 255, 4095])[:, None] * np.ones(8)
    start = {"height": 1.0, "tau": 1.0, "level": 0.0}
    fits = least_squares_batch(masked, start, pixels, in_axes=(None, 0))
    assert fits.converged.tolist() == [False, True, True, True]
    assert_allclose(fits.params["level"][1:], pixels[1:, 0])
    assert np.isinf(fits.errors["tau"][1:]).all()
    with pytest.raises(ConvergenceError, match="no data to fit"):
        fits[0]
