"""A result stays what it was, whatever becomes of the inputs after the fit."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import neighbour

import jax_diffspec as jds
from jax_diffspec.constraints import derived, only
from jax_diffspec.fit import least_squares, least_squares_batch

X = np.linspace(0, 1, 8)
Y = np.random.default_rng(0).normal(2 * X + 1, 0.1, (2, 8))
pytestmark = pytest.mark.usefixtures("double_precision")


def slope_error(basis, y):
    """That of `y = slope * basis`, in closed form."""
    left = y - basis * (y @ basis) / (basis @ basis)
    return np.sqrt(left @ left / (len(y) - 1) / (basis @ basis))


def test_the_numpy_arrays_of_the_start_are_changed():
    def line(p, y):
        return p["v"][0] * X + p["v"][1] * p["c"][0] - y

    def product(p):
        return p["v"][0] * p["v"][1] * p["c"][0]

    start = jds.freeze({"v": np.ones(2), "c": np.ones(2)}, "c")
    within = {"v": only(0)}
    one = least_squares(line, start, Y[0], constraints=within)
    many = least_squares_batch(line, start, Y, in_axes=(None, 0), constraints=within)
    start["v"][1] = start["c"][0] = 10

    errors = [one.error_of(product), many[0].error_of(product), many.error_of(product)[0]]
    assert_allclose(errors, slope_error(X, Y[0] - 1), 1e-6)
    assert_allclose([one.params["c"], many.params["c"][0]], 1)


def test_the_copy_of_a_start_keeps_a_shared_variable_shared():
    nnx = neighbour("flax.nnx")

    class Line(nnx.Module):
        def __init__(self):
            self.slope = self.level = nnx.Param(np.ones(()))

    fit = least_squares(lambda m: m.slope[...] * X + m.level[...] - jnp.asarray(Y[0]), Line())
    assert fit.params.slope is fit.params.level
    assert_allclose(np.sqrt(fit.covariance), [[slope_error(X + 1, Y[0])]], 1e-6)


def test_what_a_derived_function_reads_is_changed():
    def line(p, y):
        return p["a"] * X + p["b"] - y

    ratio = 1.0
    start = {"a": 1.0, "b": 0.0}
    tie = {"b": derived(lambda p: ratio * p["a"])}
    one = least_squares(line, start, Y[0], constraints=tie)
    many = least_squares_batch(line, start, Y, in_axes=(None, 0), constraints=tie)
    expected = slope_error(X + 1, Y[0])
    assert_allclose([many[0].errors["b"], many.error_of(lambda p: p["b"])[0]], expected, 1e-6)

    ratio = 2.0
    assert_allclose([one.errors["b"], many.errors["b"][0]], expected, 1e-6)
    for read in (lambda: many[0], lambda: many.error_of(sum_of), lambda: one.error_of(sum_of)):
        with pytest.raises(ValueError, match="derives 'b' has changed since the fit"):
            read()


def sum_of(params):
    return params["a"] + params["b"]
