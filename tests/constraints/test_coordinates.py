"""Constraints on a tree: where they come from, and what `partition`, `ravel` and `explain` give."""

import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from support import Pair, Positive, close, identical, operations, trees_close

import jax_diffspec as jds
from jax_diffspec.constraints import between, only, orthogonal, positive, positive_definite, simplex

pytestmark = pytest.mark.every_jax


@jds.register
@dataclasses.dataclass(frozen=True)
class Tissue:
    t1: jax.Array = jds.field(constraint=positive)
    fraction: jax.Array = jds.field(constraint=between(0, 1))
    offset: jax.Array = 0.0


@jds.register
class Layer(eqx.Module):
    scale: jax.Array = jds.field(constraint=positive)


def tissue():
    return Tissue(jnp.array([2.0, 3.0]), jnp.array(0.25), jnp.array(-1.0))


def loss(x):
    return jnp.sum(x.t1**2) * x.fraction + x.offset


FREE = np.array([np.log(2), np.log(3), np.log(1 / 3), -1])


class CoordinatesTest(parameterized.TestCase):
    def test_fields_give_their_constraints(self):
        vector, unravel = jds.ravel(tissue())
        close(vector, FREE)
        trees_close(unravel(vector), tissue())
        free, rest = jds.partition([tissue(), Layer(jnp.ones(()))])
        close(free[0]["fraction"], FREE[2])
        close(jax.tree.leaves(free[1]), [0.0])
        trees_close(jds.combine(free, rest), [tissue(), Layer(jnp.ones(()))])

    def test_derivatives_are_in_natural_units(self):
        gradient = jds.grad(loss)(tissue())
        close(jds.ravel(gradient, constraints=False)[0], [1, 1.5, 13, 1])
        close(jds.partition(gradient, constraints=False)[0]["fraction"], 13)
        close(jds.split(tissue())[0]["t1"], [2, 3])
        with self.assertRaisesRegex(ValueError, r"fraction' holds 13.*derivative.*unravel"):
            jds.ravel(gradient)
        vector, unravel = jds.ravel(tissue())
        close(jax.grad(lambda v: loss(unravel(v)))(vector), [2, 4.5, 13 * 3 / 16, 1])

    def test_a_later_entry_wins_and_none_lifts(self):
        within = {"**": between(-4, 4), "t1": None, "offset": between(None, 0)}
        close(jds.ravel(tissue(), constraints=within)[0], [2, 3, np.log(4.25 / 3.75), 0])

    def test_a_frozen_or_unchosen_buffer_has_an_idle_constraint(self):
        within, outside = {"offset": positive}, dataclasses.replace(tissue(), fraction=7.0)
        close(jds.ravel(jds.freeze(outside, "offset", "fraction"), constraints=within)[0], FREE[:2])
        close(jds.ravel(outside, wrt="t1", constraints=within)[0], FREE[:2])

    def test_a_wide_pattern_passes_over_what_does_not_move(self):
        vector, _ = jds.ravel({"a": 1.0, "steps": 3, "name": "x"}, constraints={"**": positive})
        close(vector, [0.0])

    def test_names(self):
        tree = {"amp": jnp.ones(3), "peaks": [None, Pair(1.0, jnp.ones((1, 2)))], "tau": 1.0}
        _, unravel = jds.ravel(tree, constraints={"amp": only(np.array([2, 0]), positive)})
        expected = ["amp[2]", "amp[0]", "peaks.1.a", "peaks.1.b[0, 0]", "peaks.1.b[0, 1]", "tau"]
        self.assertEqual(unravel.names, expected)

    def test_standard_errors_are_those_of_the_dense_delta_method(self):
        tree = {"a": jnp.array([3.0, 4, 5]), "p": jnp.array([0.2, 0.3, 0.5]), "s": jnp.eye(2) + 1}
        within = {"a": only(slice(1, None), positive), "p": simplex, "s": positive_definite}
        vector, unravel = jds.ravel(tree | {"steps": 3, "z": 2.0}, constraints=within)
        root = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")
        errors = unravel.standard_errors(vector, root @ root.T)
        for name in "apsz":
            jacobian = jax.jacfwd(lambda v, name=name: unravel(v)[name])(vector)
            close(errors[name], np.linalg.norm(np.asarray(jacobian) @ root, axis=-1))
        self.assertEqual((errors["a"][0], errors["steps"]), (0, jds.NoTangent))
        with self.assertRaisesRegex(ValueError, r"shape \(8,\).*jnp.diag"):
            unravel.standard_errors(vector, np.ones(8))

    def test_the_log_jacobian_covers_tangent_spaces(self):
        tree = {"scale": Positive(jnp.array([2.0, 3.0])), "tissue": tissue()}
        vector, unravel = jds.ravel(tree)

        def natural(vector):
            return jnp.hstack(jax.tree.leaves(unravel(vector)))

        expected = np.linalg.slogdet(jax.jacfwd(natural)(vector + 0.5))[1]
        close(unravel.log_jacobian(vector + 0.5), expected)
        free, rest = jds.partition(tree)
        close(jax.jit(jds.log_jacobian)(jax.tree.map(lambda x: x + 0.5, free), rest), expected)
        self.assertEqual(jds.log_jacobian(*jds.partition({"w": 1.0})), 0)

    def test_a_new_rest_causes_no_retrace_unless_its_constraints_differ(self):
        traces = []
        combine = jax.jit(lambda free, rest: traces.append(1) or jds.combine(free, rest))
        for high, count in [(2, 1), (2, 1), (3, 2)]:
            within = {"**": only(np.array([True, False]), between(0, np.array([high])))}
            free, rest = jds.partition(jnp.array([1.0, count + high]), constraints=within)
            close(combine(0 * free, rest), [high / 2, count + high])
            self.assertLen(traces, count)

    def test_the_halves_can_be_pickled(self):
        within = {"t1": only(0, positive)}
        halves = (
            jds.partition(tissue(), constraints=within),
            jds.ravel(tissue(), constraints=within),
        )
        (free, rest), (vector, unravel) = pickle.loads(pickle.dumps(halves))
        trees_close(jds.combine(free, rest), tissue())
        trees_close(unravel(vector), tissue())

    def test_explain(self):
        tree = {"p": jnp.ones(4) / 4, "table": jnp.ones((100, 8)), "tissue": tissue()}
        table = jds.explain(tree, constraints={"p": simplex, "table": only(slice(-3, None))})
        expected = ["simplex: 3 free", "only([-3:]): 24 free", "positive", "between(0, 1)"]
        self.assertEqual([row.why for row in table[:4]], expected)
        self.assertEqual((table.trainable_size, table.fixed_size), (31, 776))

    def test_apply_updates_adds_and_warns_if_a_field_leaves(self):
        updates = Tissue(jnp.array([0, -4.0]), 0.0, 0.0)
        with self.assertWarnsRegex(jds.DiffspecWarning, r"t1' has left positive.*-1 at \[1\]") as w:
            moved = jds.apply_updates(tissue(), updates)
        self.assertEqual(w.filename, __file__)
        close(moved.t1, [2, -1])
        x = jnp.ones(2)
        self.assertEqual(operations(jds.apply_updates, Layer(x), Layer(x)), ["add"])

    def test_with_no_constraint_the_step_is_that_of_optax(self):
        params, adam = {"w": jnp.ones(2)}, optax.adam(0.1)
        wrapped = jds.wrap_optimizer(adam, constraints={"w": None})
        identical(wrapped.init(params), adam.init(params))
        args = params, adam.init(params), params
        self.assertEqual(operations(wrapped.update, *args), operations(adam.update, *args))


BAD = [
    (
        jnp.array([1.0, 0.0]),
        positive,
        r"holds 0 at \[1\], which is outside positive or on its edge",
    ),
    (jnp.array([1.0, np.nan]), positive, "holds nan"),
    (jnp.array([1.0, 1.0]), only(1, between(0, 1)), r"holds 1, which is outside between\(0, 1\)"),
    (jnp.array([[2.0, 1], [0, 2]]), positive_definite, "outside positive_definite"),
    (jnp.ones(2), between(2, 0), "low bound is not below"),
    (jnp.ones(2), between([0, 2], 2), "low bound is not below"),
    (jnp.ones(2), between(np.zeros(3), 2), r"shape \(3,\), which does not broadcast to \(2,\)"),
    (jnp.ones(2), between(np.zeros((2, 1)), 2), "does not broadcast"),
    (jnp.ones(2), only(2), r"index does not fit shape \(2,\)"),
    (jnp.ones(2), only(np.ones(3, bool)), "index does not fit"),
    (jnp.ones(2), only(np.ones(2)), "index does not fit"),
    (jnp.ones(2), only([1, -1]), r"gives the entry \[1\] twice"),
    (jnp.ones(2), only(slice(5, None)), "chooses nothing"),
    (jnp.ones(()), simplex, "is for vectors"),
    (jnp.ones(2), orthogonal, "is for matrices"),
    (jnp.ones((2, 3)), positive_definite, "is for square matrices"),
    (jnp.ones(2, int), positive, "Only real floats move"),
    (jnp.ones(2, complex), positive, "is complex"),
    (Positive(jnp.ones(2)), positive, "has a tangent space"),
    (jnp.ones(2), (0, 1), "which is none"),
    (jnp.ones(2), only(0, only(0)), "one only inside another"),
]
CALLS = [
    lambda tree, within: jds.ravel(tree, constraints=within),
    lambda tree, within: jds.partition(tree, constraints=within),
    lambda tree, within: jds.wrap_optimizer(optax.sgd(1), constraints=within).init(tree),
]


class BadInputTest(parameterized.TestCase):
    @parameterized.named_parameters((str(n), *case) for n, case in enumerate(BAD))
    def test_the_error_has_the_path_and_the_cause(self, value, constraint, cause):
        for call in CALLS:
            with self.assertRaisesRegex((ValueError, TypeError), rf"'model\.x.*{cause}"):
                call({"model": {"x": value}, "y": 1.0}, {"model.x": constraint})

    def test_a_pattern_that_matches_nothing(self):
        for call in CALLS:
            with self.assertRaisesRegex(ValueError, "'t2'.* matches nothing"):
                call(tissue(), {"t2": positive})
            with self.assertRaisesRegex(TypeError, "Give a dict from path patterns"):
                call(tissue(), positive)

    def test_a_traced_index(self):
        with self.assertRaisesRegex(ValueError, "index is traced"):
            jax.jit(lambda i: jds.ravel(jnp.ones(2), constraints={"**": only(i)})[0])(0)

    def test_a_mask_of_entries_points_to_only(self):
        params, mask = {"w": jnp.ones(2)}, {"w": np.array([True, False])}
        with self.assertRaisesRegex((ValueError, TypeError), r"constraints\.only"):
            jds.freeze(params, mask)
        with self.assertRaisesRegex((ValueError, TypeError), r"constraints\.only"):
            jds.grad(lambda p: p["w"].sum(), wrt=mask)(params)

    def test_bounds_too_wide_to_hold_the_start(self):
        with self.assertWarnsRegex(jds.DiffspecWarning, "lead back to.*Give None"):
            jds.ravel(1.5, constraints={"**": between(-1e20, 1e20)})
