"""Large tables on a mesh: the result of one device, and only a few rows between devices."""

import importlib.util
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import leaves_close

import jax_diffspec as jds
from jax_diffspec.constraints import only

pytestmark = pytest.mark.every_jax

TABLE = np.random.default_rng(0).normal(size=(4000, 4)).astype("f")
IDS = np.array([[3, 3999, 1000, 3], [999, -1, 2500, 7]])
COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\S*\("
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh


def most_entries_sent(compiled):
    results = " ".join(re.findall(COLLECTIVE, compiled.as_text()))
    shapes = re.findall(r"\[([\d,]+)\]", results)
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def stepper(optimizer, gradient):
    def step(table, state, ids):
        updates, state = optimizer.update(gradient(table, ids), state, table)
        return jds.apply_updates(table, updates), state

    return step


def loss_with(**sharding):
    def loss(table, ids):
        return jnp.sum(jnp.sin(table.at[ids].get(**sharding)))

    return loss


def in_microbatches(loss):
    def gradient(table, batches):
        return jax.lax.map(lambda ids: jds.grad(loss, rows=True)(table, ids), batches).sum(0)

    return gradient


class MeshesTest(parameterized.TestCase):
    def check(self, optimizer, gradient_of, axis_type, spec):
        """One step on a mesh, beside the dense step on one device."""
        dense_step = jax.jit(stepper(optimizer, jax.grad(loss_with())))
        expected = dense_step(jnp.asarray(TABLE), optimizer.init(TABLE), IDS)
        mesh = jax.make_mesh((4,), ("i",), devices=jax.devices("cpu"), axis_types=(axis_type,))
        table = jax.device_put(TABLE, NamedSharding(mesh, spec))
        ids = jax.device_put(IDS, NamedSharding(mesh, P(None, "i")))
        loss = loss_with(out_sharding=P("i")) if axis_type == AxisType.Explicit else loss_with()
        with set_mesh(mesh):
            state = optimizer.init(table)
            step = jax.jit(stepper(optimizer, gradient_of(loss)))
            compiled = step.lower(table, state, ids).compile()
            result = compiled(table, state, ids)
        leaves_close(jax.device_get(result), jax.device_get(expected), tol=1e-4)
        for leaf in jax.tree.leaves(result):
            if leaf.shape == TABLE.shape:
                self.assertTrue(leaf.sharding.is_equivalent_to(table.sharding, 2))
        self.assertLess(most_entries_sent(compiled), 100)

    @parameterized.product(axis_type=[AxisType.Explicit, AxisType.Auto], spec=[P(), P("i")])
    @pytest.mark.slow
    def test_a_step_by_rows(self, axis_type, spec):
        inner = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1)), 2)
        self.check(jds.wrap_optimizer(inner), in_microbatches, axis_type, spec)

    @parameterized.parameters(
        (np.s_[995:1005],), (np.s_[1003:990:-2, 1],), (np.s_[995:1005, np.array([0, 2])],)
    )
    @pytest.mark.slow
    def test_only_on_a_table_that_is_sharded_by_rows(self, index):
        def of_each(loss):
            return jax.grad(lambda table, ids: loss(table, ids[0]) + loss(table, ids[1]))

        optimizer = jds.wrap_optimizer(optax.adam(0.1), constraints={"": only(index)})
        self.check(optimizer, of_each, AxisType.Explicit, P("i"))
        if importlib.util.find_spec("jax.experimental.shard_alike"):
            self.check(optimizer, of_each, AxisType.Auto, P("i"))

    @pytest.mark.slow
    def test_eagerly_with_the_stack_and_the_columns_sharded(self):
        dense = np.asarray(jax.grad(loss_with())(jnp.asarray(TABLE), IDS))
        mesh = jax.make_mesh(
            (2, 2), ("i", "j"), devices=jax.devices("cpu"), axis_types=(AxisType.Explicit,) * 2
        )
        optimizer = jds.wrap_optimizer(optax.sgd(1.0, momentum=0.5))
        with set_mesh(mesh):
            table = jax.device_put(TABLE, NamedSharding(mesh, P(None, "j")))
            # JAX 0.6 cannot map over an explicit axis what uses automatic ones inside.
            stack = P("i") if jax.__version_info__ >= (0, 7) else P()
            ids = jax.device_put(IDS, NamedSharding(mesh, stack))
            gradient = jds.grad(loss_with(out_sharding=P(None, "j")), rows=True)
            rows = jax.vmap(gradient, (None, 0))(table, ids).sum(0)
            moved, _ = stepper(optimizer, lambda *_: rows)(table, optimizer.init(table), ids)
            results = rows.todense(), moved, jds.tree.vdot(rows, table), jds.tree.vdot(rows, -rows)
        expected = dense, TABLE - dense, np.vdot(dense, TABLE), -np.vdot(dense, dense)
        leaves_close(jax.device_get(results), expected, tol=1e-4)
