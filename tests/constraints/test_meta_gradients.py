"""Derivatives of an optimizer's steps, against finite differences of those steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import x64

import jax_diffspec as jds
from jax_diffspec import constraints as c

pytestmark = pytest.mark.every_jax

SQUARE = np.random.default_rng(0).normal(size=(3, 3))
# Each set, with a curve through it.
CURVES = {
    "positive": (c.positive, lambda t: jnp.exp(t * SQUARE)),
    "between": (c.between(-1, 2), lambda t: jnp.sin(t * SQUARE)),
    "simplex": (c.simplex, lambda t: jax.nn.softmax(t * SQUARE)),
    "unit_norm": (c.unit_norm, lambda t: jnp.array([jnp.cos(t), jnp.sin(t)])),
    "square": (c.orthogonal, lambda t: jnp.linalg.qr(np.eye(3) + t * SQUARE)[0]),
    "tall": (c.orthogonal, lambda t: jnp.linalg.qr(np.eye(3) + t * SQUARE)[0][:, :2]),
    "definite": (c.positive_definite, lambda t: np.eye(3) + t * SQUARE @ SQUARE.T),
    "only": (c.only(slice(1, 3), c.positive), lambda t: jnp.exp(t * SQUARE[0])),
}


@pytest.fixture(autouse=True)
def _double_precision():
    with x64():
        yield


def loss(array):
    return jnp.sum(jnp.sin(array + jnp.arange(array.size).reshape(array.shape)))


def agrees_with_differences(function, at):
    value, slope = jax.jit(function), jax.jit(jax.grad(function))
    np.testing.assert_allclose(slope(at), (value(at + 1e-5) - value(at - 1e-5)) / 2e-5, 1e-6)


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.slow
def test_by_the_parameters_with_a_state_from_an_earlier_step(name):
    constraint, curve = CURVES[name]
    optimizer = jds.wrap_optimizer(optax.sgd(0.1, momentum=0.5), constraints={"**": constraint})
    state = jax.jit(lambda: optimizer.init(curve(0.3)))()

    def after_a_step(t):
        updates, _ = optimizer.update(jax.grad(loss)(curve(t)), state, curve(t))
        return loss(jds.apply_updates(curve(t), updates))

    agrees_with_differences(after_a_step, 0.3)


def test_by_an_edit_between_steps():
    optimizer = jds.wrap_optimizer(optax.adam(0.1), constraints={"**": c.positive})

    def after_two_steps(offset):
        params = jnp.array([2.0, 0.5])
        state = optimizer.init(params)
        for _ in range(2):
            updates, state = optimizer.update(jax.grad(loss)(params), state, params)
            params = jds.apply_updates(params, updates) + offset
        return loss(params)

    agrees_with_differences(after_two_steps, 0.0)


def test_by_the_rate_of_a_step_of_zero():
    constraints = {"a": c.positive, "b": c.derived(lambda params: params["a"] ** 2)}
    params = {"a": jnp.array(2.0), "b": jnp.array(4.0)}

    def after_a_step(rate):
        optimizer = jds.wrap_optimizer(optax.sgd(rate), constraints=constraints)
        updates, _ = optimizer.update({"a": 1.0, "b": 0.5}, optimizer.init(params), params)
        return sum(jds.apply_updates(params, updates).values())

    agrees_with_differences(after_a_step, 0.0)


def test_a_start_outside_the_set_has_no_finite_derivative():
    def free(weights):
        return jds.ravel(weights, constraints={"**": c.simplex})[0].sum()

    assert np.isnan(jax.jit(jax.grad(free))(jnp.array([0.5, 0.9]))).all()


@pytest.mark.slow
def test_through_many_steps_that_the_stored_value_hardly_shows():
    constraint, dtype, rate, slope = c.between(0, 1), jnp.bfloat16, 0.1, -1.0
    optimizer = jds.wrap_optimizer(optax.sgd(rate), constraints={"**": constraint})

    def by_the_wrapper(value):
        def step(_, carry):
            updates, state = optimizer.update(jnp.array(slope, dtype), carry[1], carry[0])
            return jds.apply_updates(carry[0], updates), state

        value = value.astype(dtype)
        return jax.lax.fori_loop(0, 200, step, (value, optimizer.init(value)))[0].astype(float)

    def in_coordinates(value):
        def step(_, free):
            return free - rate * slope * jax.grad(constraint.from_free)(free)

        return constraint.from_free(jax.lax.fori_loop(0, 200, step, constraint.to_free(value)))

    at = jnp.array(0.96875)
    np.testing.assert_allclose(jax.grad(by_the_wrapper)(at), jax.grad(in_coordinates)(at), 0.02)


def test_by_a_computed_bound_that_is_zero():
    def after_a_step(width):
        constraints = {"**": c.between(1 - width, 1 + width)}
        optimizer, value = (
            jds.wrap_optimizer(optax.sgd(0.1), constraints=constraints),
            jnp.array(0.7),
        )
        return value + optimizer.update(jnp.array(1.0), optimizer.init(value), value)[0]

    agrees_with_differences(after_a_step, 1.0)
