"""Starts, data and precision as people have them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.special
from numpy.testing import assert_allclose

import jax_diffspec as jds
from jax_diffspec.fit import least_squares

T = np.arange(10.0)
Y = 3 * np.exp(-T / 2)
START = {"a": 1.0, "tau": 1.0}
in_double = pytest.mark.usefixtures("double_precision")


def decay(p, t, y):
    return p["a"] * jnp.exp(-t / p["tau"]) - y


def test_single_precision_must_be_asked_for():
    with pytest.raises(ValueError, match=r"update\('jax_enable_x64', True\).*allow_float32"):
        least_squares(decay, START, T, Y)
    assert_allclose(least_squares(decay, START, T, Y, allow_float32=True).params["a"], 3, 1e-5)


@in_double
@pytest.mark.parametrize(
    ("residuals", "start", "message"),
    [
        (decay, START | {"tau": np.float32(1)}, "'tau' is float32"),
        (lambda *x: decay(*x).astype("float32"), START, "computed in float32"),
        (
            lambda p, t, y: jax.jit(lambda x: x.astype("float32") + y)(decay(p, t, 2 * y)),
            START,
            "computed in float32",
        ),
    ],
)
def test_single_precision_inside_double(residuals, start, message):
    with pytest.raises(ValueError, match=message):
        least_squares(residuals, start, T, Y)
    assert_allclose(least_squares(residuals, start, T, Y, allow_float32=True).params["a"], 3, 1e-5)


def test_half_precision_is_too_coarse():
    with pytest.raises(ValueError, match=r"at least float32.*'a' is bfloat16"):
        least_squares(decay, START | {"a": jnp.bfloat16(1)}, T, Y, allow_float32=True)


@in_double
def test_products_are_traced_at_the_highest_precision():
    seen = set()

    def residuals(p):
        seen.add(jax.config.jax_default_matmul_precision)
        return decay(p, T, Y)

    least_squares(residuals, START)
    assert seen == {"highest"}


@in_double
@pytest.mark.parametrize(
    "hold",
    [
        np.ndarray.tolist,
        lambda t: t.astype(int).tolist(),
        lambda t: t.astype(">f8"),
        lambda t: t.astype("float32"),
        lambda t: t.astype("uint16"),
        lambda t: t.astype(">u8"),
        lambda t: jnp.asarray(t, "uint8"),
        lambda t: pd.Series(t, index=t[::-1]),
        lambda t: pd.Series(t).astype("Int64"),
    ],
)
def test_data_as_people_hold_them(hold):
    fit = least_squares(lambda p, d: decay(p, 100 * d["t"] / 100, Y), START, {"t": hold(T)})
    assert_allclose([*fit.params.values()], [3, 2])


@in_double
def test_the_items_of_a_list_can_still_steer_python():
    def residuals(p, powers, key):
        noise = 0 * jax.random.normal(key)
        return sum(p[n] * T**n for n in powers if n != 1) - (2 + 5 * T**2) + noise

    fit = least_squares(residuals, [1.0, 1.0, 1.0], [0, 1, 2], jax.random.PRNGKey(0))
    assert_allclose(fit.params[::2], [2, 5])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ma.masked_greater(T, 8), "masked entries.*Leave them out"),
        (2**40 + np.arange(10), "integers that int32 cannot"),
        (T.astype(object), "dtype object.*np.asarray"),
    ],
)
def test_data_that_jax_would_misread(data, message):
    with pytest.raises((TypeError, ValueError), match=f"args at '0.t' .*{message}"):
        least_squares(lambda p, d: decay(p, d["t"], Y), START, {"t": data}, allow_float32=True)


class Pair(NamedTuple):
    a: Any
    tau: Any


@in_double
@pytest.mark.parametrize("integer", [int, np.int64, np.uint8, np.array, jnp.int32])
def test_an_integer_start_is_refused_unless_it_is_fixed(integer):
    start = {"a": 1.0, "tau": integer(2)}
    for tree in (start, Pair(**start)):
        with pytest.raises(TypeError, match=r"'tau' is the integer 2.*freeze\(params, 'tau'\)"):
            least_squares(lambda p: jax.tree.leaves(p)[0] - Y, tree)

    frozen = jds.unfreeze(jds.freeze(jds.freeze(start, "tau"), "a"), "a")
    for fit in (least_squares(decay, frozen, T, Y), least_squares(decay, start, T, Y, wrt="a")):
        assert_allclose(fit.params["a"], 3)
        assert ["tau", "2", "fixed"] in map(str.split, str(fit).splitlines())


@in_double
@pytest.mark.parametrize("annotation", ["int | jax.Array", dict[int, Any], "Point"])
def test_an_annotation_with_room_for_a_float_holds_no_integer_fixed(annotation):
    Model = jds.register(dataclasses.make_dataclass("Model", ["a", ("tau", annotation)]))
    with pytest.raises(TypeError, match="'tau' is the integer 2"):
        least_squares(lambda p: decay(vars(p), T, Y), Model(1.0, 2))


@in_double
def test_the_table_shows_all_that_was_held_fixed():
    @jds.register
    @dataclasses.dataclass
    class Model:
        a: float
        order: int
        gains: Any
        tau: float = jds.field("constant")

    fit = least_squares(lambda p: decay(vars(p), T, Y), Model(1.0, 4, np.array([1, 2]), 2.0))
    lines = [line.split() for line in str(fit).splitlines()]
    assert lines[3:6] == [
        ["order", "4", "fixed"],
        ["tau", "2", "fixed"],
        ["fixed", "arrays:", "gains"],
    ]


@in_double
def test_a_constraint_that_cannot_be_hashed():
    @dataclasses.dataclass
    class Above(jds.constraints.Constraint):
        low: float

        def to_free(self, value):
            return jnp.log(value - self.low)

        def from_free(self, free):
            return self.low + jnp.exp(free)

    fit = least_squares(lambda p: p["x"] - T, {"x": 2.0}, constraints={"x": Above(1.0)})
    assert_allclose([fit.params["x"], fit.errors["x"]], [T.mean(), T.std(ddof=1) / np.sqrt(10)])


@in_double
@pytest.mark.every_jax
class TestNoProgramServesAnotherModel:
    def test_a_callback(self):
        def residuals(a, y, order):
            return a * jax.pure_callback(lambda t: scipy.special.jv(order, np.array(t)), T, T) - y

        for order in range(2):
            assert_allclose(
                least_squares(residuals, 1.0, scipy.special.jv(order, T), order).params, 1
            )

    def test_a_rule_that_has_changed(self):
        def error_with(slope):
            same = jax.custom_jvp(lambda x: x)
            same.defjvp(lambda x, dx: (x[0], slope * dx[0]))
            return least_squares(lambda p: same(p) - T, 1.0).errors[""]

        assert_allclose(error_with(1) / error_with(1.5), 1.5)

    def test_a_large_constant_inside_jit(self):
        for middle in (0.0, 5000.0):
            y = np.zeros(5000)
            y[2500] = middle
            residuals = jax.jit(lambda p, y=y: p - y)
            assert_allclose(least_squares(residuals, 0.5).params, y.mean(), atol=1e-12)

    def test_a_large_constant_that_is_closed_over(self):
        for middle in (0.0, 5000.0):
            y = np.zeros(5000)
            y[2500] = middle
            assert_allclose(least_squares(lambda p, y=y: p - y, 0.5).params, y.mean(), atol=1e-12)

    def test_an_argument_that_is_not_read(self):
        assert_allclose(least_squares(lambda p, a, b: p - a, 1.0, T, Y).params, T.mean())
        assert_allclose(least_squares(lambda p, a, b: p - b, 1.0, T, Y).params, Y.mean())

    def test_another_device(self):
        for device in jax.devices("cpu")[:2]:
            fit = least_squares(decay, START, jax.device_put(T, device), Y)
            assert_allclose(fit.params["a"], 3)

    def test_with_jit_disabled(self):
        with jax.disable_jit():
            assert_allclose(least_squares(decay, START, T, Y).errors["a"], 0, atol=1e-12)


@in_double
@pytest.mark.parametrize(("step", "power"), [(500_000_000, 2), (20_000, 4), (250, 6)])
def test_integers_whose_product_overflows_are_refused(step, power):
    def residuals(p, group, x):
        return (p[2 * group] * x**power - y) / y.max()

    x = np.arange(1, 9) * step
    y = 3 * x.astype(float) ** power
    group = np.zeros(8, int)
    for start, given in ((1.0, x), (1.0, x.tolist()), (0.0, x)):
        with pytest.raises(ValueError, match=r"args at '1' holds integers.*overflows.*astype"):
            least_squares(residuals, jnp.full(1, start), group.tolist(), given)
    assert_allclose(least_squares(residuals, jnp.ones(1), group, x.astype(float)).params, 3)
    few = x // step
    assert_allclose(least_squares(residuals, jnp.ones(1), group, few).params, 3.0 * step**power)
