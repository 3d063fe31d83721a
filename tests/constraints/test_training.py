"""A wrapped optimizer with constraints, against the same one on coordinates written by hand."""

import pickle
import tempfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from flax.training.train_state import TrainState
from support import DENSE, close, identical, lenient, mesh, neighbour, orbax, trees_close, using

import jax_diffspec as jds
from jax_diffspec.constraints import between, only, orthogonal, positive, simplex, unit_norm
from jax_diffspec.sparse import SparseMatrix

WITHIN = {"rate": positive, "share": between(0, 1), "rows": only(np.array([2, 0]))}
ROWS = np.arange(6, dtype="float32").reshape(3, 2)
ADAMW = optax.adamw(0.1, weight_decay=0.1)


def start():
    return {"rate": jnp.array([2.0, 0.5]), "rows": jnp.array(ROWS), "share": jnp.array(0.25)}


def free_start():
    return {"rate": jnp.log(start()["rate"]), "rows": start()["rows"][::-2], "share": -jnp.log(3)}


def natural(free):
    rows = jnp.asarray(ROWS).at[::-2].set(free["rows"])
    return {"rate": jnp.exp(free["rate"]), "rows": rows, "share": jax.nn.sigmoid(free["share"])}


def loss(p):
    return jnp.sum((p["rows"] @ p["rate"] * p["share"] - 1) ** 2) + jnp.sum((p["rate"] - 1) ** 2)


def stepper(optimizer, loss, apply=optax.apply_updates, **options):
    optimizer = optax.with_extra_args_support(optimizer)

    def step(params, state):
        value, gradient = jds.value_and_grad(loss)(getattr(params, "fast", params))
        extra = {"value": value, "grad": gradient, "value_fn": loss}
        updates, state = optimizer.update(gradient, state, params, **extra)
        return apply(params, updates), state

    return jax.jit(step, **options)


def run(step, params, state, steps=4):
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def scanned(step, params, state, steps):
    return jax.lax.scan(lambda carry, _: (step(*carry), None), (params, state), length=steps)[0]


def by_hand(inner, steps=4):
    step = stepper(inner, lambda free: loss(natural(free)))
    return natural(run(step, free_start(), inner.init(free_start()), steps)[0])


def wrapped(inner=ADAMW):
    return jds.wrap_optimizer(inner, constraints=WITHIN)


class TrainingTest(parameterized.TestCase):
    @parameterized.parameters([optax.apply_updates], [eqx.apply_updates], [jds.apply_updates])
    @pytest.mark.every_jax
    @pytest.mark.slow
    def test_each_way_to_apply_updates_with_donation(self, apply):
        step, params = stepper(wrapped(), loss, apply, donate_argnums=(0, 1)), start()
        trees_close(run(step, params, wrapped().init(params))[0], by_hand(ADAMW))

    @parameterized.named_parameters(
        ("lbfgs", optax.lbfgs()),
        ("multi_steps", optax.MultiSteps(ADAMW, 2).gradient_transformation()),
        ("mask", optax.adamw(0.1, weight_decay=1.0, mask=jds.mask(start(), "rate"))),
        ("clipped", optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9))),
    )
    @pytest.mark.slow
    def test_optimizers(self, inner):
        with lenient():
            params, _ = run(stepper(wrapped(inner), loss), start(), wrapped(inner).init(start()))
            trees_close(params, by_hand(inner), 1e-4)

    def test_lookahead(self):
        inner, synced = optax.lookahead(optax.sgd(0.01), 2, 0.5), optax.LookaheadParams.init_synced
        ours, _ = run(
            stepper(wrapped(inner), loss), synced(start()), wrapped(inner).init(synced(start()))
        )
        free = synced(free_start())
        theirs, _ = run(stepper(inner, lambda x: loss(natural(x))), free, inner.init(free))
        trees_close(ours.slow, natural(theirs.slow))

    @pytest.mark.slow
    def test_a_gradient_for_each_example(self):
        inner = optax.contrib.dpsgd(0.1, 1.0, 0.0, 0)
        weights, free = jnp.array([0.01, 1, 2]), free_start()

        def each(loss, params):
            return jax.vmap(jax.grad(lambda p, w: w * loss(p)), (None, 0))(params, weights)

        with lenient():
            ours, _ = wrapped(inner).update(
                each(loss, start()), wrapped(inner).init(start()), start()
            )
            theirs, _ = inner.update(each(lambda x: loss(natural(x)), free), inner.init(free))
        trees_close(optax.apply_updates(start(), ours), natural(optax.apply_updates(free, theirs)))

    @pytest.mark.slow
    def test_a_gradient_read_back_from_the_state_is_in_natural_units(self):
        def fit(optimizer, loss, params):
            @jax.jit
            def step(params, state):
                value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
                extra = {"value": value, "grad": grad, "value_fn": loss}
                updates, state = optimizer.update(grad, state, params, **extra)
                return optax.apply_updates(params, updates), state

            params, state = run(step, params, optimizer.init(params))
            read = optax.value_and_grad_from_state(loss)(params, state=state)[1]
            close(read, jax.grad(loss)(params), 1e-4)
            return params

        def curved(x):
            return jnp.sum((x - jnp.array([5.0, 0.1])) ** 2) + x.prod()

        x = jnp.array([3.0, 2.0])
        with lenient():
            ours = fit(jds.wrap_optimizer(optax.lbfgs(), constraints={"**": positive}), curved, x)
            theirs = fit(optax.lbfgs(), lambda free: curved(jnp.exp(free)), jnp.log(x))
            close(ours, jnp.exp(theirs), 1e-4)
            with self.assertRaises(TypeError):  # optax's own: the two gradients differ in shape
                fit(wrapped(optax.lbfgs()), loss, start())

    def test_train_state(self):
        state = TrainState.create(apply_fn=None, params=start(), tx=wrapped())
        step = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)))
        for _ in range(4):
            state = step(state)
        trees_close(state.params, by_hand(ADAMW))

    def test_nnx_optimizer(self):
        nnx = neighbour("flax.nnx")

        class Model(nnx.Module):
            def __init__(self):
                self.rate, self.rows, self.share = map(nnx.Param, start().values())

            def values(self):
                return {name: getattr(self, name)[...] for name in start()}

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda model: loss(model.values()))(model))

        model = Model()
        with lenient():
            within = {f"{name}.value": constraint for name, constraint in WITHIN.items()}
            tx = jds.wrap_optimizer(ADAMW, list(jds.split(model)[0]), constraints=within)
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
            for _ in range(4):
                step(model, optimizer)
        trees_close(model.values(), by_hand(ADAMW))

    def test_an_nnx_module_cannot_declare_one(self):
        nnx = neighbour("flax.nnx")
        with self.assertRaises((TypeError, RuntimeError)) as caught:  # Python 3.11 wraps ours
            type("Decay", (nnx.Module,), {"tau": jds.field(constraint=positive)})
        self.assertRegex(str(caught.exception.__cause__ or caught.exception), "'tau'.*by path")

    @parameterized.parameters("embed", "head")
    def test_an_nnx_model_with_tied_weights(self, name):
        nnx = neighbour("flax.nnx")

        class Model(nnx.Module):
            def __init__(self, rngs):
                self.embed, self.head = nnx.Embed(5, 2, rngs=rngs), nnx.Embed(5, 2, rngs=rngs)
                self.head.embedding, self.norm = self.embed.embedding, nnx.LayerNorm(2, rngs=rngs)

        def total(model):
            return model.head.embedding[...].sum() + model.norm.scale[...].sum()

        within = {f"{name}.embedding": only(-1), "**.scale": positive}
        optimizer = jds.wrap_optimizer(optax.sgd(1.0), constraints=within)

        @nnx.jit
        def step(model, state):
            updates, state = optimizer.update(jds.grad(total)(model), state, model)
            return jds.apply_updates(model, updates), state

        with lenient():
            model = Model(nnx.Rngs(0))
            expected = model.embed.embedding[...].at[-1].add(-2)
            model, _ = run(step, model, optimizer.init(model), 2)
        close(model.embed.embedding[...], expected)
        close(model.norm.scale[...], np.exp([-1 - 1 / np.e] * 2))

    def test_vmap_over_fits(self):
        def fit(rate):
            params = start() | {"rate": rate}
            return scanned(stepper(wrapped(), loss), params, wrapped().init(params), 4)[0]

        fits = jax.jit(jax.vmap(fit))(jnp.array([[2.0, 0.5], [1.0, -1.0]]))
        trees_close(jax.tree.map(lambda x: x[0], fits), by_hand(ADAMW))
        self.assertTrue(np.isnan(fits["rate"][1, 1]))

    @parameterized.product(kind=["Auto", "Explicit"], name=["positive", "simplex", "rows", "mask"])
    @pytest.mark.every_jax
    @pytest.mark.slow
    def test_a_sharded_array(self, kind, name):
        x = jax.nn.softmax(jnp.arange(24.0).reshape(8, 3) ** 0.5)
        constraint = {
            "positive": positive,
            "simplex": simplex,
            "rows": only(slice(-3, None), positive),
            "mask": only(np.asarray(x) > 0.3),
        }[name]
        optimizer = jds.wrap_optimizer(ADAMW, constraints={"**": constraint})
        step = stepper(optimizer, lambda x: jnp.sum(x**3))
        expected, _ = run(step, x, optimizer.init(x), 2)
        with using(mesh(kind)):
            x = jax.device_put(x, jax.NamedSharding(mesh(kind), jax.sharding.PartitionSpec("d")))
            moved, _ = run(step, x, optimizer.init(x), 2)
        close(moved, expected)
        self.assertTrue(moved.sharding.is_equivalent_to(x.sharding, 2))

    def test_orthogonal_finds_the_top_eigenvectors(self):
        basis = np.linalg.qr(np.random.default_rng(0).normal(size=(30, 30)))[0]
        matrix = jnp.array(basis * np.r_[9, 7, 5, np.linspace(1, 2, 27)] @ basis.T)
        adam = optax.adam(optax.cosine_decay_schedule(0.02, 10_000))
        optimizer, Q = jds.wrap_optimizer(adam, constraints={"**": orthogonal}), jnp.eye(30, 3)
        step = stepper(optimizer, lambda Q: -jnp.diag(Q.T @ matrix @ Q) @ jnp.array([3.0, 2, 1]))
        Q, _ = scanned(step, Q, optimizer.init(Q), 10_000)
        close(Q.T @ Q, np.eye(3), 1e-5)
        close(abs(Q.T @ basis[:, :3]), np.eye(3), 1e-3)

    @parameterized.parameters(("adam", 1500), ("lbfgs", 100))
    @pytest.mark.slow
    @pytest.mark.sweep
    def test_procrustes_problems(self, name, steps):
        inner = optax.lbfgs() if name == "lbfgs" else optax.adam(0.02)
        optimizer = jds.wrap_optimizer(inner, constraints={"**": orthogonal})
        starts, goals = np.linalg.qr(np.random.default_rng(0).normal(size=(2, 200, 5, 5)))[0]
        starts[::2, :, 0] *= -1
        goals[..., 0] *= np.linalg.det(starts @ goals)[:, None]

        def solve(start, goal):
            step = stepper(optimizer, lambda Q: jnp.sum((Q - goal) ** 2))
            return scanned(step, start, optimizer.init(start), steps)[0]

        with lenient():
            errors = abs(jax.jit(jax.vmap(solve))(starts, goals) - goals).max(axis=(1, 2))
        # In float32, L-BFGS ends short of about one goal in 200, and rounding decides which.
        self.assertLessEqual(np.sum(errors > 0.02), 4 if name == "lbfgs" else 0)
        self.assertLess(errors.max(), 0.5)

    @parameterized.parameters([orthogonal], [unit_norm], [simplex])
    @pytest.mark.every_jax
    @pytest.mark.slow
    def test_long_vectors_stay_finite(self, constraint):
        random, size = np.random.default_rng(0), 200_000
        rows = np.linalg.qr(np.c_[np.ones(size), random.normal(size=(size, 2))])[0].T
        x = jnp.array(np.full((3, size), 1 / size) if constraint is simplex else rows)
        optimizer = jds.wrap_optimizer(optax.adam(1e-4), constraints={"**": constraint})
        moved, _ = run(stepper(optimizer, lambda x: jnp.sum(x * rows[::-1])), x, optimizer.init(x))
        self.assertLess(np.sum((moved - x) * rows[::-1]), 0)

    @parameterized.parameters([orthogonal], [unit_norm])
    def test_an_edit_in_bfloat16_stays(self, constraint):
        x = jnp.full((1, 100_000), 100_000**-0.5, "bfloat16")
        optimizer = jds.wrap_optimizer(optax.sgd(1e-9), constraints={"**": constraint})
        step = stepper(optimizer, lambda x: x[0, 0])
        for edited in (-x, x.at[0, 5].multiply(-1)):
            identical(step(edited, optimizer.init(x))[0], edited)

    def test_steps_too_small_for_bfloat16_add_up(self):
        x = jnp.array([0.6, 0.8, 0], "bfloat16")
        optimizer = jds.wrap_optimizer(optax.sgd(2e-4), constraints={"**": unit_norm})
        step = stepper(optimizer, lambda x: x[0] + x[2])
        ends = [scanned(step, y, optimizer.init(y), 2000)[0] for y in (x, jnp.array([0.6, 0.8, 0]))]
        close(ends[0].astype("float32"), ends[1], 0.02)

    def test_a_state_for_other_entries_is_refused(self):
        def on(index):
            return jds.wrap_optimizer(ADAMW, constraints={"w": only(index)})

        params = {"w": jnp.ones(4)}
        _, state = on([0, 1]).update(params, on([0, 1]).init(params), params)
        state = pickle.loads(pickle.dumps(state))
        self.assertEqual(on(slice(2)).update(params, state, params)[1][0].count, 2)
        for index in ([2, 3], [1, 0]):
            with self.assertRaisesRegex(ValueError, "other entries of 'w'.*transfer_state"):
                jax.jit(on(index).update)(params, state, params)
        refitted = jds.transfer_state(on([2, 3]), state, params, params)
        close(refitted[0].mu["w"], [0, 0])
        self.assertEqual(on([2, 3]).update(params, refitted, params)[1][0].count, 2)

    def test_a_run_resumed_from_orbax_goes_on_exactly(self):
        step = stepper(wrapped(), loss)
        halfway = run(step, start(), wrapped().init(start()))
        with orbax() as checkpointer, tempfile.TemporaryDirectory() as folder:
            checkpointer.save(f"{folder}/run", halfway)
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(f"{folder}/run", (start(), wrapped().init(start())))
        identical(run(step, *restored), run(step, *halfway))

    def test_a_sparse_matrix_keeps_its_data_positive(self):
        A, sgd = SparseMatrix.fromdense(DENSE), optax.sgd(1.0)
        optimizer = jds.wrap_optimizer(sgd, constraints={"data": positive})
        moved, _ = run(stepper(optimizer, SparseMatrix.sum), A, optimizer.init(A), 1)
        close(moved.data, A.data * np.exp(-A.data))
        identical(moved.indices, A.indices)

    @parameterized.product(dtype=["float32", "bfloat16"], high=[1, None], pull=[1, -1])
    @pytest.mark.slow
    def test_a_value_driven_against_a_bound_comes_back(self, dtype, high, pull):
        inner = optax.chain(optax.scale_by_sign(), optax.sgd(0.1))
        optimizer = jds.wrap_optimizer(inner, constraints={"**": between(0, high)})
        x = jnp.array(0.5, dtype)
        x, state = scanned(stepper(optimizer, lambda x: pull * x), x, optimizer.init(x), 5000)
        self.assertTrue(0 < x < (high or np.inf) and abs(x - 0.5) > 0.49)
        back = stepper(optimizer, lambda x: jnp.abs(x - 0.5))
        close(float(scanned(back, x, state, 1000)[0]), 0.5, 0.05)

    def test_a_value_that_the_user_replaced_wins_over_the_state(self):
        optimizer = jds.wrap_optimizer(optax.sgd(0.1), constraints={"**": positive})
        step, x = stepper(optimizer, jnp.sum), jnp.array([1.0, 2.0])
        x, state = step(x, optimizer.init(x))
        x = x.at[0].set(5)
        close(step(x, state)[0], x * np.exp(-0.1 * x))
        self.assertTrue(np.isnan(step(-x, state)[0]).all())
        with self.assertRaisesRegex(ValueError, "holds -5"):
            optimizer.update(x, state, -x)

    @pytest.mark.slow
    def test_a_nan_gradient_is_not_hidden(self):
        gradient = jax.tree.map(lambda x: x * jnp.nan, start())
        updates, _ = wrapped().update(gradient, wrapped().init(start()), start())
        self.assertTrue(np.isnan(updates["rate"]).all() and np.isnan(updates["share"]))

    def test_transfer_state_when_a_constrained_buffer_thaws(self):
        old = jds.freeze(start(), "rate", "share")
        old, state = run(stepper(wrapped(), loss), old, wrapped().init(old))
        new = jds.unfreeze(old)
        refitted = jds.transfer_state(wrapped(), state, old, new)
        identical(refitted.inner[0].mu["rows"], state[0].mu["rows"])
        close(refitted.inner[0].mu["rate"], [0, 0])
        new, later = run(stepper(wrapped(), loss), new, refitted, 1)
        self.assertEqual(later.inner[0].count, 5)
        back = jds.transfer_state(wrapped(), later, new, old)
        identical(back[0].mu["rows"], later.inner[0].mu["rows"])

    def test_transfer_state_follows_the_entries_of_a_regrown_matrix(self):
        optimizer = jds.wrap_optimizer(optax.sgd(0.1, 0.9), constraints={"data": positive})
        step = stepper(optimizer, SparseMatrix.sum)
        old = SparseMatrix([1.0, 2.0], [[0, 0], [0, 1]], (2, 2))
        old, state = step(old, optimizer.init(old))
        new = SparseMatrix(jnp.array([old.data[1], 3.0]), [[0, 1], [1, 1]], (2, 2))
        moved, _ = step(new, jds.transfer_state(optimizer, state, old, new))
        close(moved.data, new.data * np.exp(-0.1 * (new.data + np.array([0.9 * 2, 0]))))

    def test_update_needs_the_parameters_and_its_own_state(self):
        with self.assertRaisesRegex(ValueError, "rate.*update needs the parameters"):
            wrapped().update(start(), wrapped().init(start()))
        with self.assertRaisesRegex(ValueError, "made for other constraints.*transfer_state"):
            wrapped().update(start(), ADAMW.init(start()), start())


class SomeEntriesTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_three_new_rows_of_a_table(self):
        size = 50_257
        old = np.random.default_rng(0).standard_normal((size, 768), "float32")
        tokens = np.array([0, 7, size - 3, size - 2, size - 1])
        optimizer = jds.wrap_optimizer(ADAMW, constraints={"**": only(slice(-3, None))})
        step = stepper(optimizer, lambda x: jnp.sum(x[tokens] ** 2), donate_argnums=0)
        table, state = run(step, jnp.array(old), optimizer.init(old))
        rows, _ = run(stepper(ADAMW, lambda x: jnp.sum(x**2)), old[-3:], ADAMW.init(old[-3:]))
        close(table[-3:], rows)
        self.assertEqual(np.asarray(table)[:-3].tobytes(), old[:-3].tobytes())
        self.assertLess(sum(x.nbytes for x in jax.tree.leaves(state)), 100_000)

    @parameterized.parameters("float32", "bfloat16")
    @pytest.mark.every_jax
    def test_a_pruning_mask(self, dtype):
        random = np.random.default_rng(0)
        mask = random.random((20, 30)) < 0.1
        pruned = jnp.array(random.normal(size=mask.shape) * mask, dtype)  # with both zeros
        optimizer = jds.wrap_optimizer(ADAMW, constraints={"**": only(mask)})

        def far(x):
            return jnp.sum((x - 5) ** 2)

        moved, state = run(stepper(optimizer, far), pruned, optimizer.init(pruned))
        kept, its_state = run(stepper(ADAMW, far), pruned[mask], ADAMW.init(pruned[mask]))
        identical(moved[~mask], pruned[~mask])
        trees_close(
            *jax.tree.map(np.float32, ((moved[mask], *state), (kept, *its_state))),
            1e-5 if dtype == "float32" else 0.05,
        )

    @parameterized.parameters(
        [1], [(..., -1)], [(slice(None), [2, 0])], [([0, 1], [2, 0])], [(0, slice(None, None, -2))]
    )
    def test_an_index_is_read_as_numpy_reads_it(self, index):
        x = np.arange(1, 7, dtype="float32").reshape(2, 3)
        free, rest = jds.partition(x, constraints={"**": only(index, positive)})
        close(free, np.log(x[index]))
        x[index] = 1
        close(jds.combine(0 * free, rest), x)
