"""`transfer_state` reads what has changed from the state's record, and follows each entry."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stored_marks
from absl.testing import parameterized
from support import Frozen, close, identical, neighbour, trees_close

import jax_diffspec as jds
from jax_diffspec.constraints import Constraint, between, only, positive, shared, simplex
from jax_diffspec.sparse import SparseMatrix

W = jnp.arange(1.0, 13).reshape(4, 3)
MASK = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0], [0, 1, 1]], bool)
INDICES = [(), 1, slice(1, None), np.array([3, 0, 1]), MASK, (slice(None), slice(None, None, -1))]


def within(constraints):
    """Its state holds the last gradient, in free coordinates."""
    return jds.wrap_optimizer(optax.trace(0.0), constraints=constraints)


def stepped(optimizer, params):
    return optimizer.update(params, optimizer.init(params), params)[1]


def without_classes(state):
    """Nested dicts, as a checkpoint that is restored with no target."""
    nested = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        *steps, last = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        functools.reduce(lambda node, step: node.setdefault(step, {}), steps, nested)[last] = leaf
    return nested


class Mapped(Constraint):
    def __init__(self, forward, back):
        self.forward, self.back = forward, back

    def to_free(self, value):
        return self.back(value)

    def from_free(self, free):
        return self.forward(free)


class EntriesTest(parameterized.TestCase):
    @parameterized.parameters(*range(len(INDICES)))
    @pytest.mark.slow
    def test_each_entry_that_goes_on_training_keeps_its_state(self, number):
        old, params = INDICES[number], {"w": W}
        state = stepped(within({"w": only(old)}), params)
        expected = np.zeros(W.shape)
        expected[old] = W[old]
        for new in INDICES:
            transfer = jax.jit(functools.partial(jds.transfer_state, within({"w": only(new)})))
            close(transfer(state, params, params).trace["w"], expected[new])

    @pytest.mark.slow
    def test_stored_coordinates_follow_under_bounds_for_each_entry(self):
        params, high = {"w": W}, np.arange(20.0, 32).reshape(W.shape)
        state = stepped(within({"w": between(0, high)}), params)
        pruned = within({"w": only(MASK, between(0, high[MASK]))})
        moved = jax.jit(functools.partial(jds.transfer_state, pruned))(state, params, params)
        identical(jax.tree.leaves(moved), [leaf[MASK] for leaf in jax.tree.leaves(state)])

        other = within({"w": only(MASK, between(0, high[MASK][::-1]))})
        trees_close(jds.transfer_state(other, state, params, params), other.init(params))

    @pytest.mark.slow
    def test_a_vector_keeps_its_coordinates_together(self):
        params = {"w": W / W.sum(axis=1, keepdims=True)}
        state = stepped(within({"w": only(slice(2, None), simplex)}), params)
        wider = within({"w": only(np.array([3, 1, 2]), simplex)})
        moved = jds.transfer_state(wider, state, params, params)
        for leaf, old, fresh in zip(
            *map(jax.tree.leaves, (moved, state, wider.init(params))), strict=True
        ):
            identical(leaf, jnp.stack([old[1], fresh[1], old[0]]))

        turned = within({"w": only((slice(2, None), slice(None, None, -1)), simplex)})
        identical(jds.transfer_state(turned, state, params, params), turned.init(params))

    def test_only_and_a_pattern_change_together(self):
        old = SparseMatrix([1.0, 2, 3], [[0, 0], [0, 1], [1, 1]], (2, 2))
        new = SparseMatrix([3.0, 1, 9, 2], [[1, 1], [0, 0], [1, 0], [0, 1]], (2, 2))
        state = stepped(within({"data": only(slice(1, None))}), old)
        moved = jds.transfer_state(within({"data": only([3, 1, 2, 0])}), state, old, new)
        close(moved.trace["data"], [2, 0, 0, 3])

    def test_what_cannot_follow_is_refused_and_can_start_afresh(self):
        factored, own = optax.adafactor(0.1, min_dim_size_to_factor=2), Mapped(jnp.exp, jnp.log)
        for inner, constraint, new, pattern in [
            (factored, None, W, "'0.v_row.w'.*no number for each entry"),
            (optax.adam(0.1), None, jnp.ones((5, 3)), r"has shape \(5, 3\), and had \(4, 3\)"),
            (optax.adam(0.1), own, W, "Let its contains give one bool for each entry"),
        ]:
            before, now = (
                jds.wrap_optimizer(inner, constraints={"w": only(slice(x, None), constraint)})
                for x in (2, 1)
            )
            old, new = {"w": W, "b": 1.0}, {"w": new, "b": 1.0}
            transfer = functools.partial(jds.transfer_state, now, before.init(old), made_by=before)
            with self.assertRaisesRegex(ValueError, f"{pattern}.*freeze that buffer in old"):
                transfer(old, new)
            trees_close(transfer(jds.freeze(old, "w"), new), now.init(new))

    def test_traced_structures_that_differ_give_nan(self):
        old, new = (Frozen(jnp.array([1.0, 2]), jnp.array(x), 0) for x in ([0, 1], [1, 0]))
        transfer = jax.jit(functools.partial(jds.transfer_state, within(None)))
        state = stepped(within(None), old)
        self.assertTrue(np.isnan(transfer(state, old, new).trace["w"]).all())
        identical(transfer(state, old, old), state)


class RecordTest(parameterized.TestCase):
    def test_names_that_end_alike_are_no_tie(self):
        params = {"width0": 1.0, "width1": 1.0, "bandwidth0": 2.0, "bandwidth1": 3.0}
        optimizer = within({"width*": shared()})
        state = stepped(optimizer, params)
        identical(jds.transfer_state(optimizer, state, params, params), state)

    def test_an_edit_is_no_new_set(self):
        optimizer, edited = within({"a": positive}), {"a": jnp.array(5.0), "b": 1.0}
        state = stepped(optimizer, {"a": jnp.array(2.0), "b": 1.0})
        moved = jds.transfer_state(optimizer, state, edited, jds.freeze(edited, "b"))
        close(moved.inner.trace["a"], 4)

    def test_a_new_set_is_seen_where_both_give_the_same_value(self):
        params, bounded = {"a": jnp.array(1.0)}, within({"a": between(0, 2)})
        state = within({"a": positive}).init(params)
        state = state._replace(inner=optax.TraceState({"a": jnp.array(7.0)}))
        close(jds.transfer_state(bounded, state, params, params).inner.trace["a"], 0)

    @pytest.mark.slow
    def test_a_set_of_the_users_or_of_numpyro_is_recorded(self):
        theirs = neighbour("numpyro.distributions").constraints
        params = {"w": W}
        for make in (stored_marks.Above, theirs.greater_than):
            state = pickle.loads(pickle.dumps(stepped(within({"w": make(0.5)}), params)))
            identical(jds.transfer_state(within({"w": make(0.5)}), state, params, params), state)
            moved = jds.transfer_state(within({"w": make(0.0)}), state, params, params)
            self.assertFalse(moved.inner.trace["w"].any())

    def test_a_set_that_holds_a_function_needs_made_by(self):
        params = {"w": W}
        optimizer = within({"w": Mapped(lambda x: jnp.exp(x), lambda x: jnp.log(x))})
        state = pickle.loads(pickle.dumps(stepped(optimizer, params)))
        with self.assertRaisesRegex(ValueError, "in which set it was kept.*made_by="):
            jds.transfer_state(optimizer, state, params, params)
        identical(jds.transfer_state(optimizer, state, params, params, made_by=optimizer), state)

    @parameterized.parameters(
        ({"a": only([0])}, {"a": only([1])}),
        ({"a": only([0])}, None),
        ({"a": only([1, 0])}, {"a": only([1, 0])}),
        ({"a": positive}, {"a": positive}),
        ({"a": positive}, {"a": between(0, 9)}),
        ({"*": shared()}, {"*": shared()}),
        ({"*": shared()}, None),
    )
    def test_a_checkpoint_with_no_record_needs_made_by(self, before, now):
        params = {"a": jnp.array([1.0, 2]), "b": jnp.array([1.0, 2])}
        state, transfer = (
            stepped(within(before), params),
            functools.partial(jds.transfer_state, within(now)),
        )
        with self.assertRaisesRegex(ValueError, "made_by="):
            transfer(without_classes(state), params, params)
        restored = transfer(without_classes(state), params, params, made_by=within(before))
        identical(restored, transfer(state, params, params))

    @parameterized.parameters([None], [{"a": only([1])}], [{"a": positive}], [{"*": shared()}])
    def test_a_checkpoint_of_an_unconstrained_optimizer_needs_none(self, now):
        params = {"a": jnp.array([1.0, 2]), "b": jnp.array([1.0, 2])}
        state, transfer = (
            stepped(within(None), params),
            functools.partial(jds.transfer_state, within(now)),
        )
        identical(transfer(without_classes(state), params, params), transfer(state, params, params))

    def test_a_made_by_that_the_record_contradicts_is_refused(self):
        params, other = {"w": W}, within({"w": only(1)})
        state = stepped(within({"w": only(0)}), params)
        with self.assertRaisesRegex(ValueError, "records another constraint on 'w' than made_by"):
            jds.transfer_state(other, state, params, params, made_by=other)

    def test_the_record_holds_the_mask_once_and_no_leaf_for_it(self):
        mask = np.zeros((1000, 1000), bool)
        mask[::100, ::100] = True
        state = within({"w": only(mask)}).init({"w": jnp.ones(mask.shape)})
        self.assertEqual([leaf.size for leaf in jax.tree.leaves(state)], [100])
        self.assertLess(len(pickle.dumps(state)), mask.nbytes + 10_000)
