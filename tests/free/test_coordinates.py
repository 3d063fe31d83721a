"""Constraints on a tree: where they come from, and what `partition`, `ravel` and `explain` give."""

import dataclasses
import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from support import Frozen, Pair, Positive, close, identical, operations, trees_close

import jax_diffspec as jds
from jax_diffspec.constraints import (
    between,
    only,
    ordered,
    orthogonal,
    positive,
    positive_definite,
    simplex,
)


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
        vector, unravel = jds.ravel(tissue(), constraints={})
        close(vector, FREE)
        trees_close(unravel(vector), tissue())
        free, rest = jds.partition([tissue(), Layer(jnp.ones(()))], constraints={})
        close(free[0]["fraction"], FREE[2])
        close(jax.tree.leaves(free[1]), [0.0])
        trees_close(jds.combine(free, rest), [tissue(), Layer(jnp.ones(()))])

    def test_derivatives_are_in_natural_units(self):
        gradient = jds.grad(loss)(tissue())
        close(jds.ravel(gradient, constraints=False)[0], [1, 1.5, 13, 1])
        close(jds.partition(gradient, constraints=False)[0]["fraction"], 13)
        close(jds.split(tissue())[0]["t1"], [2, 3])
        with self.assertRaisesRegex(ValueError, r"fraction' holds 13.*derivative.*unravel"):
            jds.ravel(gradient, constraints={})
        for take in (jds.ravel, jds.partition):
            with self.assertRaisesRegex(ValueError, "'t1' is declared positive.*={}.*=False"):
                take(gradient)
        vector, unravel = jds.ravel(tissue(), constraints={})
        close(jax.grad(lambda v: loss(unravel(v)))(vector), [2, 4.5, 13 * 3 / 16, 1])

    def test_a_later_entry_wins_and_none_lifts(self):
        within = {"**": between(-4, 4), "t1": None, "offset": between(None, 0)}
        close(jds.ravel(tissue(), constraints=within)[0], [2, 3, np.log(4.25 / 3.75), 0])

    def test_a_frozen_or_unchosen_buffer_has_an_idle_constraint(self):
        within, outside = {"offset": positive}, dataclasses.replace(tissue(), fraction=7.0)
        close(jds.ravel(jds.freeze(outside, "offset", "fraction"), constraints=within)[0], FREE[:2])
        close(jds.ravel(outside, wrt="t1", constraints=within)[0], FREE[:2])

    def test_a_wide_pattern_passes_over_what_is_no_number(self):
        tree = {"a": 1.0, "on": True, "name": "x", "box": Frozen(1.0, jnp.arange(2), 3)}
        close(jds.ravel(tree, constraints={"**": positive})[0], [0.0, 0.0])

    def test_a_start_typed_as_an_int(self):
        tree = {"amp": 10, "tau": 1.0}
        with self.assertRaisesRegex(TypeError, "'amp'.*10.0, not 10.*{'amp': None}"):
            jds.ravel(tree, constraints={"**": positive})
        for how in ({"constraints": {"**": positive, "amp": None}}, {"wrt": "tau"}):
            self.assertEqual(jds.ravel(tree, **how)[1].names, ["tau"])
        cls = jds.register(dataclasses.make_dataclass("Decay", [("amp", float), ("n", int)]))
        for call in CALLS:
            with self.assertRaisesRegex(TypeError, "'amp' is annotated float.*Write 10.0"):
                call(cls(10, 3), None)
        self.assertEqual(jds.ravel(cls(10.0, 3))[1].names, ["amp"])

    def test_only_keeps_the_fields_set(self):
        def moved(constraint, value, index):
            fields = [("x", jax.Array, jds.field(constraint=constraint))]
            tree = jds.register(dataclasses.make_dataclass("Box", fields))(value)
            vector, unravel = jds.ravel(tree, constraints={"x": only(index)})
            return unravel(vector - 50).x

        close(moved(positive, jnp.ones(3), slice(2)), [0, 0, 1])
        close(moved(between(np.arange(3), 9), jnp.full(3, 5.0), [2, 1]), [5, 1, 2])
        halves = jnp.full((2, 2), 0.5)
        close(moved(simplex, halves, 1), [[0.5, 0.5], [0, 1]])
        with self.assertRaisesRegex(ValueError, "'x' is declared simplex.*whole vectors"):
            moved(simplex, halves, (slice(None), 0))

    def test_names(self):
        tree = {"amp": jnp.ones(3), "peaks": [None, Pair(1.0, jnp.ones((1, 2)))], "tau": 1.0}
        _, unravel = jds.ravel(tree, constraints={"amp": only(np.array([2, 0]), positive)})
        expected = ["amp[2]", "amp[0]", "peaks.1.a", "peaks.1.b[0, 0]", "peaks.1.b[0, 1]", "tau"]
        self.assertEqual(unravel.names, expected)

    @pytest.mark.slow
    def test_standard_errors_are_those_of_the_dense_delta_method(self):
        tree = {"a": jnp.array([3.0, 4, 5]), "p": jnp.array([0.2, 0.3, 0.5]), "s": jnp.eye(2) + 1}
        within = {"a": only(slice(1, None), positive), "p": simplex, "s": positive_definite}
        vector, unravel = jds.ravel(tree | {"steps": 3, "z": 2.0}, constraints=within)
        root = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")
        errors = unravel.standard_errors(vector, root @ root.T)
        jacobians = jax.jit(jax.jacfwd(lambda v: [unravel(v)[name] for name in "apsz"]))(vector)
        for name, jacobian in zip("apsz", jacobians, strict=True):
            close(errors[name], np.linalg.norm(np.asarray(jacobian) @ root, axis=-1))
        self.assertEqual((errors["a"][0], list(errors)), (0, list("apsz")))
        with self.assertRaisesRegex(ValueError, r"shape \(8,\).*jnp.diag"):
            unravel.standard_errors(vector, np.ones(8))

    def test_the_log_jacobian_covers_tangent_spaces(self):
        tree = {"scale": Positive(jnp.array([2.0, 3.0])), "tissue": tissue()}
        vector, unravel = jds.ravel(tree, constraints={})

        def natural(vector):
            return jnp.hstack(jax.tree.leaves(unravel(vector)))

        expected = np.linalg.slogdet(jax.jacfwd(natural)(vector + 0.5))[1]
        close(unravel.log_jacobian(vector + 0.5), expected)
        free, rest = jds.partition(tree, constraints={})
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

    def test_an_update_that_leaves_a_fields_set(self):
        updates = Tissue(jnp.array([0, -4.0]), 0.0, 0.0)
        with self.assertRaisesRegex(ValueError, r"t1' would leave positive.*-1 at \[1\]"):
            jds.apply_updates(tissue(), updates)
        np.testing.assert_array_equal(jax.jit(jds.apply_updates)(tissue(), updates).t1, [2, np.nan])
        close(jds.apply_updates(tissue(), updates, constraints={"t1": None}).t1, [2, -1])
        apply = functools.partial(jds.apply_updates, constraints={"**": only(0)})
        with self.assertRaisesRegex(ValueError, "would move in entries"):
            apply(jnp.ones(2), jnp.ones(2))
        np.testing.assert_array_equal(jax.jit(apply)(jnp.ones(2), jnp.ones(2)), [2, np.nan])

    @parameterized.parameters(lambda f: f, jax.jit)
    def test_standard_errors_at_extremes(self, compile):
        def errors(x, constraint, covariance):
            vector, unravel = jds.ravel({"x": jnp.array(x)}, constraints={"x": constraint})
            return compile(unravel.standard_errors)(vector, np.array(covariance))["x"]

        np.testing.assert_allclose(errors([1.6e-19], positive, [[1e-4]]), [1.6e-21], 1e-4)
        close(errors([1.0, 2, 3], positive, np.diag([0.01, np.inf, 0.01])), [0.1, np.inf, 0.3])
        knots = errors([[0.0, 1, 2]] * 2, ordered, np.diag([9, 16, np.inf, 9, 16, 0]))
        close(knots, [[3, 5, np.inf], [3, 5, 5]])
        self.assertTrue(np.isnan(errors([1.0], None, [[-1.0]])))

    def test_standard_errors_of_many_entries(self):
        x, size = jnp.linspace(1, 2, 40_000), 40_000  # a dense Jacobian would take 6.4 GB
        vector, unravel = jds.ravel({"x": x}, constraints={"x": positive})
        close(unravel.standard_errors(vector, np.broadcast_to(0.01, (size, size)))["x"], x / 10)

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

    @parameterized.parameters(
        ([0.0, 0.0], between(-1e20, None)),
        ([1.5], between(-1e20, 3e20)),
        ([1e-19], between(-1, None)),
        ([-1e8, 0, 1, 2], ordered),
    )
    @pytest.mark.slow
    def test_a_start_that_the_coordinates_cannot_hold(self, start, constraint):
        for call in CALLS:
            with self.assertRaisesRegex(ValueError, "'x' holds.*lead back to.*wider dtype"):
                call({"x": jnp.array(start)}, {"x": constraint})
        traced = jax.jit(lambda x: jds.ravel(x, constraints={"**": constraint})[0])
        self.assertTrue(np.isnan(traced(jnp.array(start))).all())
