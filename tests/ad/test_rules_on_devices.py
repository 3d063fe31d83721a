"""Rules and steps under `shard_map`, against the same program on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from support import around_shard_map, close, mesh

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax

X = np.arange(1, 9, dtype="f") / 4


def loss(w, x):
    return jnp.sin(w * x).sum()


def with_a_saved_slope():
    function = jds.custom_vjp(loss)
    function.defvjp(jax.value_and_grad(loss), lambda slope, g: (g * slope, None))
    return function


def with_an_inner_gradient():
    function = jds.custom_jvp(loss)
    function.defjvp(lambda p, t: (loss(*p), jax.grad(loss)(*p) * t[0]))
    return function


@pytest.mark.parametrize("make", [with_a_saved_slope, with_an_inner_gradient])
def test_a_rule_that_sums_over_devices_is_refused_until_its_argument_is_cast(make):
    def gradient(cast):
        def total(w, x):
            return jax.lax.psum(make()(cast(w), x), "d")

        with around_shard_map():
            sharded = jax.shard_map(total, mesh=mesh(), in_specs=(P(), P("d")), out_specs=P())
            return jax.jit(jax.grad(sharded))(0.5, X)

    if not hasattr(jax.lax, "pcast"):
        pytest.skip("this JAX does not check what a rule returns")
    with pytest.raises((TypeError, ValueError), match=r"[Vv]arying|V:d"):
        gradient(lambda w: w)
    close(gradient(lambda w: jax.lax.pcast(w, "d", to="varying")), jax.grad(loss)(0.5, X))


def test_a_step_by_rows_of_each_devices_own_table():
    optimizer = jds.wrap_optimizer(optax.chain(optax.clip_by_global_norm(1), optax.adagrad(0.1)))

    def step(rows, table):
        gradient = jds.grad(lambda table: jnp.sin(table[np.array([1, 1])]).sum(), rows=rows)(table)
        return jds.apply_updates(table, optimizer.update(gradient, optimizer.init(table), table)[0])

    sharded = jax.shard_map(lambda t: step(True, t), mesh=mesh(), in_specs=P("d"), out_specs=P("d"))
    close(jax.jit(sharded)(X), np.concatenate([step(None, table) for table in X.reshape(4, 2)]))
