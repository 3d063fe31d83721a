"""Derivatives through a step by rows, where the gradient of a read row is zero."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import x64

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax

IDS = np.array([1, 4, 2])
OPTIMIZERS = {
    "sgd": optax.sgd,
    "momentum": lambda rate: optax.sgd(rate, momentum=0.9),
    "adam": lambda rate: optax.adam(rate, eps_root=1e-2),
    "adagrad": optax.adagrad,
    "clipped": lambda rate: optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(rate)),
}


def losses(params):
    return (params["table"][IDS] @ params["head"] - jnp.array([1.0, 0.0, -1.0])) ** 2


def after_two_steps(make, rows, weights_and_rate):
    weights, rate = weights_and_rate[:3], weights_and_rate[3]
    params = {"table": jnp.arange(12.0).reshape(6, 2) / 10, "head": jnp.array([1.0, -0.5])}
    optimizer = jds.wrap_optimizer(make(rate)) if rows else make(rate)

    def step(carry, _):
        params, state = carry
        gradient = jds.grad(lambda p: weights @ losses(p), rows=rows)(params)
        updates, state = optimizer.update(gradient, state, params)
        return (jds.apply_updates(params, updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), length=2)
    return losses(params).sum()


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, jax.hessian])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
@pytest.mark.sweep
def test_by_example_weights_of_zero(name, derivative):
    with x64():
        point = jnp.array([1.0, 0.0, 0.0, 0.1])
        by_rows = derivative(lambda at: after_two_steps(OPTIMIZERS[name], "table", at))(point)
        dense = derivative(lambda at: after_two_steps(OPTIMIZERS[name], None, at))(point)
    np.testing.assert_allclose(by_rows, dense, rtol=1e-9, atol=1e-12)


@pytest.mark.slow
def test_a_masked_row_has_no_slope_from_weight_decay():
    def stepped(table, rate):
        optimizer = jds.wrap_optimizer(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(rate)))
        gradient = jds.grad(lambda t: t[IDS] @ jnp.array([1.0, 0.0, 1.0]), rows=True)(table)
        return jds.apply_updates(table, optimizer.update(gradient, optimizer.init(table), table)[0])

    by_table, by_rate = jax.jacrev(stepped, (0, 1))(jnp.ones(5), 0.1)
    np.testing.assert_allclose(by_table, np.diag([1, 0.95, 0.95, 1, 1]), atol=1e-6)
    np.testing.assert_allclose(by_rate, [0, -1.5, -1.5, 0, 0], atol=1e-6)


def test_the_tangent_of_a_gradient_by_rows_names_the_way_to_its_rows():
    def loss(table):
        return jnp.sin(table[IDS]).sum()

    table, along = (jnp.arange(6.0),), (jnp.ones(6),)
    primal, tangent = jds.jvp(jds.grad(loss, rows=True), table, along)
    with pytest.raises(TypeError, match=r"Rows\(primal.indices, tangent.values, primal.shape\)"):
        tangent.todense()
    product = jds.Rows(primal.indices, tangent.values, primal.shape).todense()
    np.testing.assert_allclose(product, jax.jvp(jax.grad(loss), table, along)[1])


@pytest.mark.parametrize(
    "derivative", [jax.grad, jax.jacfwd, pytest.param(jax.hessian, marks=pytest.mark.sweep)]
)
@pytest.mark.slow
def test_the_spare_slots_of_adam_give_no_nan(derivative):
    def stepped(rows, at):
        table = at[0] * jnp.array([[1.0, 2], [3, -1]])
        optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(at[1], b2=at[2], eps=0.1))
        optimizer = jds.wrap_optimizer(optimizer) if rows else optimizer
        gradient = jds.grad(lambda t: jnp.sum(t[np.array([1, 0, 1])] ** 2), rows=rows)(table)
        updates, _ = optimizer.update(gradient, optimizer.init(table), table)
        return jnp.sum(jds.apply_updates(table, updates) ** 3)

    with x64():
        point = jnp.array([1.0, 0.1, 0.9])
        by_rows, dense = (derivative(stepped, 1)(rows, point) for rows in (True, None))
    np.testing.assert_allclose(by_rows, dense, rtol=1e-9, atol=1e-12, equal_nan=False)
