"""A wrapped optimizer on gradients by rows."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import bits, leaves_close, neighbour

import jax_diffspec as jds
from jax_diffspec.constraints import only, positive

RNG = np.random.default_rng(0)
# The last rows are never read.
BATCHES = RNG.integers(0, 9, size=(20, 4))
TABLE = np.concatenate([RNG.normal(size=(11, 3)), [[-0.0, 0.0, 1.0]]]).astype("f")


@jds.register
@dataclasses.dataclass(frozen=True)
class Model:
    table: jax.Array
    head: jax.Array
    gain: float = jds.field("constant", default=2.0)


def start():
    return Model(jnp.array(TABLE), jnp.array([0.5, 1.0, 2.0]))


def loss(model, ids):
    return jnp.sum((model.gain * model.table[ids] @ model.head - jnp.cos(ids)) ** 2)


def stepper(optimizer, rows="table"):
    def step(model, state, ids):
        updates, state = optimizer.update(jds.grad(loss, rows=rows)(model, ids), state, model)
        return jds.apply_updates(model, updates), state

    return step


def train(inner, batches=BATCHES, rows="table", compile=jax.jit, **options):
    optimizer = jds.wrap_optimizer(inner, **options)
    model, state, step = start(), optimizer.init(start()), compile(stepper(optimizer, rows))
    for ids in batches:
        model, state = step(model, state, ids)
    return model, state


def lazily(inner):
    """The dense step of plain optax, with each unread row of the table and its state put back."""
    free = {"head": start().head, "table": start().table}
    state = inner.init(free)

    @jax.jit
    def step(free, state, ids):
        updates, new = inner.update(jax.grad(lambda x: loss(Model(**x), ids))(free), state, free)
        is_read = jnp.isin(jnp.arange(12), ids)[:, None]
        return jax.tree.map(
            lambda x, y: jnp.where(is_read, x, y) if jnp.shape(x) == TABLE.shape else x,
            (optax.apply_updates(free, updates), new),
            (free, state),
        )

    for ids in BATCHES:
        free, state = step(free, state, ids)
    return Model(**free), state


def by_size(tree):
    return jax.tree.map(lambda x: "big" if x.size > 30 else "small", tree)


class StepsTest(parameterized.TestCase):
    @pytest.mark.every_jax
    def test_adam_under_a_global_clip_is_numpys_lazy_adam(self):
        values = [TABLE.astype(float), np.array([0.5, 1.0, 2.0])]
        mu, nu = [0 * x for x in values], [0 * x for x in values]
        for count, ids in enumerate(BATCHES, start=1):
            table, head = values
            slopes = 4 * (2 * table[ids] @ head - np.cos(ids))
            gradients = [np.zeros_like(table), slopes @ table[ids]]
            np.add.at(gradients[0], ids, np.outer(slopes, head))
            scale = min(1, 30 / np.sqrt(sum(np.sum(g**2) for g in gradients)))
            for x, m, v, g, at in zip(
                values, mu, nu, gradients, [np.unique(ids), ...], strict=True
            ):
                m[at] = 0.9 * m[at] + 0.1 * scale * g[at]
                v[at] = 0.999 * v[at] + 0.001 * (scale * g[at]) ** 2
                size = np.sqrt(v[at] / (1 - 0.999**count)) + 1e-8
                x[at] -= 0.05 * m[at] / (1 - 0.9**count) / size
        model, state = train(optax.chain(optax.clip_by_global_norm(30.0), optax.adam(0.05)))
        leaves_close([model.table, model.head, state[1][0].mu["table"]], [*values, mu[0]], tol=1e-4)

    @parameterized.parameters(
        lambda: optax.sgd(0.01),
        lambda: optax.chain(optax.clip_by_block_rms(0.1), optax.sgd(0.1)),
        lambda: optax.chain(optax.zero_nans(), optax.clip(1.0), optax.clip_by_global_norm(0.01)),
        lambda: optax.stateless_with_tree_map(lambda g, _: -0.01 * g / jnp.mean(g**2 + 1.0)),
        lambda: optax.stateless_with_tree_map(lambda g, _: -0.01 * g / jnp.max(-jnp.abs(g) + 1)),
    )
    def test_with_no_state_it_is_the_dense_step(self, make):
        leaves_close(train(make()), train(make(), rows=None), tol=1e-5)

    @parameterized.named_parameters(
        ("momentum", optax.sgd(0.002, 0.9, nesterov=True)),
        ("adamw", optax.adamw(optax.cosine_decay_schedule(0.05, 20), weight_decay=0.5)),
        ("mask", optax.adamw(0.05, weight_decay=0.5, mask=lambda x: jax.tree.map(jnp.ndim, x))),
        ("half", optax.adam(0.05, mu_dtype=jnp.bfloat16)),
        ("adagrad", optax.adagrad(0.1)),
        ("rmsprop", optax.rmsprop(0.01, centered=True, momentum=0.5, bias_correction=True)),
        ("lion", optax.lion(0.01)),
        ("injected", optax.inject_hyperparams(optax.adam)(learning_rate=0.05)),
        ("labels", optax.partition({"big": optax.adagrad(0.1), "small": optax.adam(0.1)}, by_size)),
        ("held", optax.partition({"big": optax.set_to_zero(), "small": optax.adam(0.1)}, by_size)),
    )
    @pytest.mark.slow
    def test_entrywise_optimizers(self, inner):
        (model, state), (expected, its_state), first = train(inner), lazily(inner), train(inner, [])
        leaves_close(
            (model.head, model.table, state), (expected.head, expected.table, its_state), tol=2e-4
        )
        self.assertEqual(jax.tree.structure((model, state)), jax.tree.structure(first))
        for new, old in zip(*map(jax.tree.leaves, ((model, state), first)), strict=True):
            if jnp.shape(old) == TABLE.shape:
                self.assertEqual(bits(new[9:]), bits(old[9:]))

    @parameterized.named_parameters(
        ("adafactor", optax.adafactor(0.1)),
        ("factored", optax.adafactor(0.1, 2, multiply_by_parameter_scale=False)),
        ("muon", optax.contrib.muon(0.1)),
        ("lamb", optax.lamb(0.1)),
        ("lars", optax.lars(0.1)),
        ("sm3", optax.sm3(0.1)),
        ("lbfgs", optax.lbfgs(0.1, linesearch=None)),
        ("MultiSteps", optax.MultiSteps(optax.sgd(0.1), 2)),
        ("apply_every", optax.apply_every(2)),
        ("schedule_free", optax.contrib.schedule_free_sgd(0.1)),
        ("noise", optax.noisy_sgd(0.1, key=0)),
        ("centralize", optax.centralize()),
        ("flatten", optax.flatten(optax.adam(0.1))),
    )
    def test_one_that_mixes_rows_or_steps_is_refused(self, inner):
        with self.assertRaisesRegex(
            ValueError, "'table' is a Rows, but the optimizer.*out of rows="
        ):
            train(inner, BATCHES[:1])

    def test_lookahead_is_refused(self):
        optimizer = jds.wrap_optimizer(optax.lookahead(optax.sgd(0.1), 2, 0.5))
        both, g = optax.LookaheadParams.init_synced(start()), jds.grad(loss, rows="table")
        with self.assertRaisesRegex(
            ValueError, "'table' is a Rows, but the optimizer is lookahead"
        ):
            optimizer.update(g(both.fast, BATCHES[0]), optimizer.init(both), both)

    def test_constraints(self):
        for constraint in (only(slice(2)), jds.constraints.between(-9, 9)):
            with self.assertRaisesRegex(ValueError, "'table' has a constraint.*out of rows="):
                train(optax.sgd(0.01), constraints={"table": constraint})
        runs = [
            train(optax.sgd(0.01), rows=x, constraints={"head": positive}) for x in ("table", None)
        ]
        leaves_close(*runs, tol=1e-5)

    @pytest.mark.slow
    def test_eagerly_with_no_parameters_and_with_no_ids(self):
        optimizer, (model, state) = jds.wrap_optimizer(optax.adam(0.1)), train(optax.adam(0.1), [])
        for ids in (BATCHES[0], BATCHES[0][:0]):
            updates, state = optimizer.update(jds.grad(loss, rows="table")(model, ids), state)
            model = optax.apply_updates(model, updates)
        leaves_close(model.table, train(optax.adam(0.1), BATCHES[:1])[0].table)

    def test_from_rows_to_dense_and_back_through_checkpoints(self):
        every_row = np.tile(np.arange(12), (6, 1))
        optimizer = jds.wrap_optimizer(optax.adamw(0.05))
        run = start(), optimizer.init(start())
        for rows in ("table", None, "table"):
            step = jax.jit(stepper(optimizer, rows), donate_argnums=(0, 1))
            run = pickle.loads(pickle.dumps(step(*step(*run, every_row[0]), every_row[0])))
        leaves_close(run, train(optax.adamw(0.05), every_row, rows=None), tol=1e-4)

    @pytest.mark.every_jax
    def test_a_batch_over_several_devices(self):
        mesh = jax.make_mesh((4,), ("i",), devices=jax.devices("cpu"), axis_types=(AxisType.Auto,))
        batches = [jax.device_put(x, NamedSharding(mesh, PartitionSpec("i"))) for x in BATCHES]
        leaves_close(train(optax.adam(0.05), batches), train(optax.adam(0.05)), tol=1e-4)
        gradient = jds.grad(loss, rows="table")
        with self.assertRaisesRegex((TypeError, ValueError), "Rows|rows="):
            jax.pmap(lambda ids: jax.lax.pmean(gradient(start(), ids), "i"), "i")(BATCHES[:4])

    def test_nnxs_optimizer(self):
        nnx = neighbour("flax.nnx")
        model = nnx.Embed(12, 3, rngs=nnx.Rngs(0))
        before = np.array(model.embedding[...])
        optimizer = nnx.Optimizer(model, jds.wrap_optimizer(optax.adam(0.5)), wrt=nnx.Param)
        optimizer.update(model, jds.grad(lambda m: m(BATCHES[0]).sum(), rows="embedding")(model))
        before[BATCHES[0]] -= 0.5
        leaves_close(model.embedding[...], before, tol=1e-4)

    @pytest.mark.every_jax
    def test_a_donated_step_needs_no_scratch_of_the_tables_size(self):
        optimizer = jds.wrap_optimizer(optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1)))
        model = Model(jax.ShapeDtypeStruct((10**7, 3), "float32"), start().head)
        step = jax.jit(stepper(optimizer), donate_argnums=(0, 1))
        compiled = step.lower(model, jax.eval_shape(optimizer.init, model), BATCHES[0]).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 100_000)
