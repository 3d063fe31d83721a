"""`shared`, `derived`, bounds and complex entries, against the model written out by hand."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from absl.testing import parameterized
from support import close, leaves_close

import jax_diffspec as jds
from jax_diffspec.constraints import between, derived, only, positive, shared, simplex

pytestmark = pytest.mark.every_jax

# The first derived buffer reads the second, through a `jit` that is given the whole tree.
WITHIN = {
    "widths.*": shared(positive),
    "area": derived(jax.jit(lambda p: p["end"] * p["widths"][1])),
    "end": derived(lambda p: p["start"] + p["widths"][0] ** 2),
}


def written_out(start, log_width):
    width = jnp.exp(log_width)
    end = start + width**2
    return {"area": end * width, "end": end, "start": start, "widths": [width, width]}


def loss(p):
    return (p["area"] - 3) ** 2 + jnp.sin(p["end"]) + p["start"] ** 2 + p["widths"][1] ** 3


START = written_out(jnp.float32(0.5), jnp.float32(0))


class TiesTest(parameterized.TestCase):
    def test_ravel_partition_and_explain(self):
        given = START | {"area": np.nan, "end": 99.0}
        vector, unravel = jds.ravel(given, constraints=WITHIN)
        free, rest = jds.partition(given, constraints=WITHIN)
        self.assertEqual(unravel.names, ["start", "widths.0"])
        self.assertEqual(
            unravel.tied, {"area": "derived", "end": "derived", "widths.1": "shared with widths.0"}
        )
        leaves_close(unravel(vector + 1), written_out(1.5, 1.0))
        moved = jax.tree.map(lambda x: x + 1, free)
        leaves_close(jax.jit(jds.combine)(moved, rest), written_out(1.5, 1.0))
        table = jds.explain(given, constraints=WITHIN)
        whys = ["derived", "derived", "float or complex", "positive", "shared with widths.0"]
        self.assertEqual(([row.why for row in table], table.trainable_size), (whys, 2))

        root = np.array([[0.1, 0], [0.2, 0.3]])
        slopes = jax.jacfwd(lambda vector: written_out(*vector))(vector)
        expected = [np.linalg.norm(np.asarray(x) @ root) for x in jax.tree.leaves(slopes)]
        leaves_close(list(unravel.standard_errors(vector, root @ root.T).values()), expected)

    @parameterized.parameters(lambda f: f, jax.jit)
    def test_the_steps_are_those_of_the_model_written_out(self, compile):
        inner = optax.adamw(
            0.1, weight_decay=0.5, mask=jds.mask(START, "start", constraints=WITHIN)
        )
        optimizer, plain = (
            jds.wrap_optimizer(inner, constraints=WITHIN),
            optax.adamw(0.1, weight_decay=0.5, mask=(True, False)),
        )
        params, free = START, (jnp.float32(0.5), jnp.float32(0))
        state, its_state, update = (
            optimizer.init(params),
            plain.init(free),
            compile(optimizer.update),
        )
        for _ in range(3):
            updates, state = update(jds.grad(loss)(params), state, params)
            params = optax.apply_updates(params, updates)
            g = jax.grad(lambda free: loss(written_out(*free)))(free)
            updates, its_state = plain.update(g, its_state, free)
            free = optax.apply_updates(free, updates)
        leaves_close(params, written_out(*free), 1e-4)
        self.assertEqual(params["widths"][0], params["widths"][1])

    def test_a_line_search(self):
        optimizer, params = jds.wrap_optimizer(optax.lbfgs(), constraints=WITHIN), START

        @jax.jit
        def step(params, state):
            value, g = jds.value_and_grad(loss)(params)
            updates, state = optimizer.update(g, state, params, value=value, grad=g, value_fn=loss)
            return jds.apply_updates(params, updates), state

        state = optimizer.init(params)
        for _ in range(15):
            params, state = step(params, state)
        best = scipy.optimize.minimize(
            jax.jit(jax.value_and_grad(lambda x: loss(written_out(*x)))), [0.5, 0], jac=True
        )
        leaves_close(params, written_out(*best.x), 2e-3)

    def test_each_pattern_is_a_group_and_a_later_one_wins(self):
        one, tree = shared(), {"a": [1.0, 1.0, 5.0], "b": [2.0, 2.0], "c": jds.freeze([3.0, 4.0])}
        _, unravel = jds.ravel(tree, constraints={"a": one, "b": one, "c": one, "a.2": None})
        moved = pickle.loads(pickle.dumps(unravel))(np.array([7.0, 8, 9]))
        leaves_close(moved, [7, 7, 8, 9, 9, 3, 4])

    @parameterized.parameters(
        ({"w*": shared(), "*": positive},),
        ({"*": positive, "w*": shared()},),
        ({"w*": shared(), "w2": positive},),
    )
    def test_a_tie_and_a_set_both_hold(self, within):
        params, optimizer = (
            {"w1": 1.0, "w2": 1.0},
            jds.wrap_optimizer(optax.sgd(1.0), None, constraints=within),
        )
        updates, _ = optimizer.update({"w1": 1.0, "w2": 3.0}, optimizer.init(params), params)
        leaves_close(jds.apply_updates(params, updates), [np.exp(-4)] * 2)

    def test_a_later_set_leaves_a_derived_buffer_derived(self):
        within = {"d": derived(lambda p: 2 * p["a"]), "*": positive}
        vector, unravel = jds.ravel({"a": 1.0, "d": 1.0}, constraints=within)
        leaves_close(unravel(vector + 1), [np.e, 2 * np.e])

    @parameterized.product(
        apply=[jds.apply_updates, optax.apply_updates], compile=[lambda f: f, jax.jit]
    )
    def test_a_derived_value_may_become_small(self, apply, compile):
        within = {"d": derived(lambda p: jnp.exp(p["a"]))}
        optimizer = jds.wrap_optimizer(optax.sgd(20.0), constraints=within)

        def step(params):
            return apply(
                params, optimizer.update({"a": 1.0, "d": 0.0}, optimizer.init(params), params)[0]
            )

        moved = compile(step)({"a": jnp.zeros(()), "d": jnp.ones(())})
        np.testing.assert_allclose(moved["d"], np.exp(-20), 1e-6)

    def test_a_half_precision_copy_and_a_masked_one(self):
        within = {
            "half": derived(lambda p: p["a"].astype("float16")),
            "masked": derived(lambda p: jnp.where(jnp.array([True, False]), p["a"], -jnp.inf)),
        }
        params = {"a": jnp.ones(()), "half": jnp.ones((), "float16"), "masked": jnp.zeros(2)}
        params = jds.combine(*jds.partition(params, constraints=within))
        optimizer = jds.wrap_optimizer(optax.sgd(1e8), constraints=within)
        gradient = {"a": 0.0, "half": jnp.float32(5e-9), "masked": jnp.zeros(2)}
        updates, _ = optimizer.update(gradient, optimizer.init(params), params)
        leaves_close(jds.apply_updates(params, updates), [0.5, 0.5, np.array([0.5, -np.inf])], 1e-3)

    def test_what_a_formula_cannot_take_in_training(self):
        params = {"d": jnp.ones(2), "t": jnp.ones((3, 2))}
        optimizer = jds.wrap_optimizer(
            optax.sgd(1.0), constraints={"d": derived(lambda p: p["t"][0])}
        )
        gradient = jds.grad(lambda p: p["t"][np.array([1])].sum(), rows="t")(params)
        with self.assertRaisesRegex(ValueError, "'t' takes part in a derived tie.*rows="):
            optimizer.update(gradient, optimizer.init(params), params)
        params["d"] = params["d"] + 0j
        with self.assertRaisesRegex(TypeError, "'d' is derived and complex.*two buffers"):
            optimizer.update(params, optimizer.init(params), params)

    def test_many_derived_buffers_build_the_tree_a_few_times(self):
        trees = []

        def double(number, params):
            trees.append(params)
            return 2 * params["a"][number]

        within = {f"d.{n}": derived(functools.partial(double, n)) for n in range(50)}
        params = {"a": [1.0] * 50, "d": [2.0] * 50}
        optimizer = jds.wrap_optimizer(optax.sgd(1.0), constraints=within)
        updates, _ = optimizer.update(params, optimizer.init(params), params)
        leaves_close(jds.apply_updates(params, updates), [-4] * 50 + [-8] * 50)
        self.assertLessEqual(len(set(map(id, trees))), 4)

    def test_unequal_buffers_under_jit_give_nan(self):
        optimizer = jds.wrap_optimizer(optax.sgd(0.1), constraints={"**": shared()})
        updates, _ = jax.jit(optimizer.update)([1.0, 1.0], optimizer.init([1.0, 1.0]), [1.0, 2.0])
        self.assertTrue(np.isnan(updates).all())

    @parameterized.parameters(
        ({"*": shared()}, "'b' is shared with 'a', but they are float32.2. and float32"),
        ({"**.a": shared()}, "'fixed.a' is shared with 'a', but only one of the two is held"),
        ({"a": derived(lambda p: p["a"] + 1)}, "'a' is derived in a circle: it reads 'a'"),
        ({"a": derived(lambda p: p["b"])}, r"'a' is float32\[\], but derived gives float32\[2\]"),
        ({"fixed.a": derived(lambda p: p["a"])}, "'fixed.a' is held fixed, but is derived.*None"),
        ({"a": shared(), "fixed.a": shared()}, "under 'a' ties nothing.*one pattern.*derived"),
        ({"b": shared()}, "under 'b' ties nothing.*one scalar"),
        ({"b": only(0, shared())}, "'b' has shared or derived.*outermost"),
    )
    def test_refusals(self, within, message):
        tree = {"a": 1.0, "b": jnp.ones(2), "fixed": jds.freeze({"a": 1.0})}
        with self.assertRaisesRegex((TypeError, ValueError), message):
            jds.ravel(tree, constraints=within)


class VectorTest(parameterized.TestCase):
    def test_a_complex_entry_takes_two_places(self):
        tree = {"x": 1.0, "z": jnp.array([2 + 3j, 4 + 5j, 6 + 7j])}
        vector, unravel = jds.ravel(tree, constraints={"z": only(slice(1, None))})
        self.assertEqual((vector.tolist(), vector.dtype), ([1, 4, 5, 6, 7], "float32"))
        self.assertEqual(unravel.names[1:4], ["z[1].real", "z[1].imag", "z[2].real"])
        f = jax.value_and_grad(lambda v: jnp.sum(jnp.abs(unravel(v)["z"][1:] - (1 + 2j)) ** 2))
        best = scipy.optimize.minimize(f, vector, jac=True).x
        close(unravel(best)["z"], [2 + 3j, 1 + 2j, 1 + 2j], 1e-4)
        close(unravel.standard_errors(best, np.diag(np.arange(5.0) ** 2))["z"], [0, 1 + 2j, 3 + 4j])
        with self.assertRaisesRegex(ValueError, "two places for each complex entry"):
            unravel(vector + 0j)

    def test_bounds_for_a_solver_that_takes_them(self):
        tree = {"a": jnp.array([0.7, 1.0]), "p": jnp.array([0.25, 0.75]), "z": 0.0}
        within = {"a": between([0.7, None], 1), "p": simplex, "z": positive}
        vector, unravel = jds.ravel(tree, constraints=within, bounds=True)
        close(vector, [0.7, 1, -np.log(3), 0])
        close(unravel.bounds, [[0.7, -np.inf, -np.inf, 0], [1, 1, np.inf, np.inf]])
        names, values, slopes, idle = unravel.linearize(vector)
        self.assertEqual((names, idle.shape), (["a[0]", "a[1]", "p[0]", "p[1]", "z"], (0, 4)))
        close(values, [0.7, 1, 0.25, 0.75, 0])
        close(slopes, jax.jacfwd(lambda v: jnp.hstack(jax.tree.leaves(unravel(v))))(vector))
