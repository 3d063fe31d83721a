"""Gradients by rows with padding, microbatches, loss scaling and JAX's debugging settings."""

import contextlib
import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from support import bits, leaves_close

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax

TABLE = np.random.default_rng(0).normal(size=(8, 2)).astype("f")
TABLE[-1, 0] = -0.0
BATCHES = np.array([[1, 5, 1], [2, 1, -1], [0, 5, 6], [3, 3, 3]])
JOIN = r"tree.map\(lambda g: g.mean\(0\), stacked\)"


def loss(table, ids):
    return jnp.sum(jnp.sin(table[ids]))


by_rows = jds.grad(loss, rows=True)


def stepper(optimizer, gradient=by_rows):
    def step(table, state, *args):
        updates, state = optimizer.update(gradient(table, *args), state, table)
        return jds.apply_updates(table, updates), state

    return step


def stacked(batches=BATCHES):
    return jax.vmap(by_rows, (None, 0))(jnp.asarray(TABLE), batches)


class PaddingTest(parameterized.TestCase):
    def test_a_masked_id_is_as_if_it_were_not_in_the_batch(self):
        def masked(table, ids, mask):
            return jnp.sum(jnp.sin(table[ids]) * mask[:, None])

        inner = optax.chain(optax.trace(0.9), optax.clip_by_global_norm(1), optax.adamw(0.1))
        optimizer = jds.wrap_optimizer(inner)
        step = jax.jit(stepper(optimizer, jds.grad(masked, rows=True)))
        _, state = step(TABLE, optimizer.init(TABLE), np.array([2, -1]), np.ones(2))
        padded = step(TABLE, state, np.array([2, -1]), np.array([1.0, 0.0]))
        leaves_close(padded, step(TABLE, state, np.array([2]), np.ones(1)))
        for new, old in zip(*map(jax.tree.leaves, (padded, (TABLE, state))), strict=True):
            if new.ndim:
                self.assertEqual(bits(new[-1]), bits(old[-1]))


class MicrobatchesTest(parameterized.TestCase):
    @parameterized.parameters(
        lambda f, xs: jax.vmap(f)(xs),
        lambda f, xs: jax.lax.map(f, xs),
    )
    def test_a_stack_joins_into_the_gradient_of_the_whole_batch(self, stack):
        params = {"table": jnp.asarray(TABLE), "gain": 2.0}

        def with_gain(params, ids):
            return params["gain"] * loss(params["table"], ids)

        @jax.jit
        def joined():
            parts = stack(lambda ids: jds.grad(with_gain, rows="table")(params, ids), BATCHES)
            return jds.tree.map(lambda g: g.mean(0), parts), parts["table"].sum(0)

        mean, total = joined()
        dense = jax.grad(with_gain)(params, BATCHES)
        leaves_close(total.todense(), dense["table"])
        leaves_close(
            [4 * mean["table"].todense(), 4 * mean["gain"]], [total.todense(), dense["gain"]]
        )
        self.assertEqual(total.indices.tolist(), [0, 1, 2, 3, 5, 6, 7] + [8] * 5)

    @pytest.mark.slow
    def test_each_axis_of_a_stack_of_stacks(self):
        twice = jax.vmap(stacked)(np.stack([BATCHES, BATCHES[::-1] + 1]))
        for axis in (0, 1):
            leaves_close(twice.mean(axis).todense(), np.mean(twice.todense(), axis))

    def test_a_mean_in_half_precision_does_not_overflow(self):
        large = jax.vmap(lambda x: jds.Rows([1], x, (2,)))(np.full((2, 1), 60_000, np.float16))
        self.assertEqual(large.mean(0).dtype, np.float16)
        self.assertEqual(large.mean(0).todense().tolist(), [0, 60_000])

    def test_another_axis_or_dtype_is_refused(self):
        for axis in (None, 1, -1):
            with self.assertRaisesRegex(ValueError, r"no axis of this stack.*sum\(0\)"):
                stacked().sum(axis)
        with self.assertRaisesRegex(ValueError, "single Rows.*todense"):
            stacked().sum(0).mean(0)
        with self.assertRaisesRegex(TypeError, "cannot be cast.*todense"):
            stacked().astype(int)

    @parameterized.parameters(
        lambda g: jax.lax.scan(lambda total, _: (total + g, None), g, length=2),
        lambda g: jax.lax.scan(lambda total, _: (g, None), TABLE, length=2),
        lambda g: jnp.add(g, g),
        lambda g: jax.tree.map(jnp.add, g, g),
        lambda g: jds.tree.map(jnp.add, g, g),
        lambda g: jds.tree.map(lambda x: jnp.mean(x, 0), stacked()),
        lambda g: first_step(optax.MultiSteps(optax.sgd(0.1), 2), g),
        lambda g: first_step(optax.sgd(0.1), stacked()),
    )
    def test_other_ways_to_accumulate_point_to_it(self, use):
        with self.assertRaisesRegex((TypeError, ValueError), JOIN):
            use(by_rows(jnp.asarray(TABLE), BATCHES[0]))

    def test_leaves_that_were_concatenated_stand_for_the_sum(self):
        parts = [by_rows(jnp.asarray(TABLE), ids) for ids in BATCHES]
        joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
        dense = jax.grad(loss)(jnp.asarray(TABLE), BATCHES)
        leaves_close(jds.tree.norm(joined), np.linalg.norm(dense))
        leaves_close(jds.tree.vdot(parts[0], joined), np.vdot(parts[0].todense(), dense))
        inner = optax.adam(0.1)
        leaves_close(first_step(inner, joined), first_step(inner, dense))

    def test_they_need_no_scratch_of_the_tables_size(self):
        def gradient(table, batches):
            return jax.lax.map(lambda ids: by_rows(table, ids), batches).mean(0)

        optimizer = jds.wrap_optimizer(optax.apply_if_finite(optax.adam(0.1), 3))
        table = jax.ShapeDtypeStruct((10**7, 2), "float32")
        step = jax.jit(stepper(optimizer, gradient), donate_argnums=(0, 1))
        compiled = step.lower(table, jax.eval_shape(optimizer.init, table), BATCHES).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 100_000)


def first_step(inner, gradient):
    optimizer = jds.wrap_optimizer(inner)
    return jax.jit(stepper(optimizer, lambda _: gradient))(TABLE, optimizer.init(TABLE))


class LossScalingTest(parameterized.TestCase):
    def test_apply_if_finite_skips_the_steps_that_optax_skips(self):
        def scaled(table, scale):
            return scale * loss(table.astype(jnp.float16), BATCHES[0]).astype("f")

        inner = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1)), 2)
        optimizer = jds.wrap_optimizer(inner)
        step = jax.jit(stepper(optimizer, jds.grad(scaled, rows=True)))
        dense_step = jax.jit(stepper(inner, jax.grad(scaled)))
        ours = TABLE, optimizer.init(TABLE)
        theirs = TABLE, inner.init(TABLE)
        for scale in (1.0, 1e9, 2.0, np.nan, np.inf, 4.0):
            ours = step(*ours, scale)
            theirs = dense_step(*theirs, scale)
            leaves_close(jax.tree.leaves(ours), jax.tree.leaves(theirs), tol=1e-3)
        self.assertEqual(ours[1].total_notfinite, 3)

    def test_what_mixes_rows_is_refused_inside_it_too(self):
        with self.assertRaisesRegex(ValueError, "needs all the rows"):
            first_step(optax.apply_if_finite(optax.lamb(0.1), 2), stacked().sum(0))

    def test_a_cast(self):
        half = jds.tree.map(lambda g: g.astype(jnp.bfloat16), stacked().sum(0))
        dense = stacked().sum(0).todense().astype(jnp.bfloat16)
        self.assertEqual(bits(half.todense()), bits(dense))


class DebuggingTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_a_step_without_jit(self):
        self.check_a_step(jax.disable_jit)

    @parameterized.named_parameters(
        ("enable_checks", lambda: jax.enable_checks(True)),
        ("transfer_guard", lambda: jax.transfer_guard("disallow")),
        ("strict_promotion", lambda: jax.numpy_dtype_promotion("strict")),
    )
    def test_a_step(self, setting):
        self.check_a_step(setting)

    def check_a_step(self, setting):
        def gradient(table, batches):
            return jax.vmap(by_rows, (None, 0))(table, batches).mean(0)

        # optax's own adam fails under strict promotion.
        inner = optax.chain(optax.clip_by_global_norm(1), optax.lion(0.1, weight_decay=0))
        optimizer = jds.wrap_optimizer(optax.apply_if_finite(inner, 2))
        args = jax.device_put((TABLE, optimizer.init(TABLE), BATCHES))
        with setting():
            table, _ = jax.jit(stepper(optimizer, gradient))(*args)
        dense = jax.grad(loss)(args[0], BATCHES)
        leaves_close(table, TABLE - 0.1 * np.sign(dense), tol=1e-4)

    def test_half_precision_under_strict_promotion(self):
        table = jnp.asarray(TABLE, jnp.bfloat16)
        optimizer = jds.wrap_optimizer(optax.clip_by_global_norm(1.0))
        with jax.numpy_dtype_promotion("strict"):
            updates, _ = jax.jit(optimizer.update)(by_rows(table, BATCHES), optimizer.init(table))
        leaves_close(jds.tree.norm(updates), 1.0, tol=2e-2)

    def test_eager_arithmetic_sends_nothing_to_the_device(self):
        table, stack = jnp.asarray(TABLE), stacked()
        with jax.transfer_guard("disallow"):
            rows = stack.mean(0)
            results = (table + (rows + rows), jds.apply_updates(table, rows), rows.todense())
        dense = jax.grad(loss)(table, BATCHES) / 4
        leaves_close(results, (table + 2 * dense, table + dense, dense))

    def test_debug_print(self):
        rows = by_rows(jnp.asarray(TABLE), BATCHES[0])
        with contextlib.redirect_stdout(io.StringIO()) as output:
            jax.jit(lambda rows: jax.debug.print("{}", rows))(rows)
            jax.effects_barrier()
        self.assertRegex(output.getvalue(), r"Rows\(indices=.*\[1, 5, 8\]")
