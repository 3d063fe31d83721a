import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from jax.experimental.sparse import BCOO
from support import Frozen, close, identical, lenient, trees_close

import jax_diffspec as jds
from jax_diffspec.constraints import between, positive, shared
from jax_diffspec.sparse import SparseMatrix

OPTIMIZERS = {
    "adam": lambda: optax.adam(0.1),
    "adafactor": lambda: optax.adafactor(0.1, min_dim_size_to_factor=2),
    "multi_steps": lambda: optax.MultiSteps(optax.adam(0.1), 2),
    "sm3": lambda: optax.sm3(0.1),
    "schedule_free": optax.contrib.schedule_free_adamw,
}
OLD, NEW = [[0, 0], [0, 1], [1, 1], [2, 2]], [[1, 1], [1, 0], [0, 0], [2, 2], [2, 2]]


def trained(optimizer, params):
    """The state after three steps, in which each number had its own value as its gradient."""
    state = optimizer.init(params)
    with lenient():
        update = jax.jit(optimizer.update)
        for _ in range(3):
            state = update(params, state, params)[1]
    return state


def by_path(state):
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}


class TransferTest(parameterized.TestCase):
    @parameterized.parameters(*OPTIMIZERS)
    def test_unfreezing(self, name):
        optimizer = jds.wrap_optimizer(OPTIMIZERS[name]())
        params = {
            "kept": jnp.arange(6.0).reshape(2, 3),
            "new": jnp.ones((2, 2)),
            "gone": jnp.ones(2),
        }
        old, new = jds.freeze(params, "new"), jds.freeze(params, "gone")
        state, fresh = trained(optimizer, old), optimizer.init(new)
        moved = jax.jit(lambda *args: jds.transfer_state(optimizer, *args))(state, old, new)
        self.assertEqual(jax.tree.structure(moved), jax.tree.structure(fresh))
        for path, leaf in by_path(moved).items():
            close(leaf, by_path(fresh if "new" in path else state)[path])

    @parameterized.product(name=list(OPTIMIZERS), cls=(SparseMatrix, BCOO))
    @pytest.mark.slow
    def test_regrowth(self, name, cls):
        def make(data, indices):
            A = SparseMatrix(data, indices, (2, 2))
            return {"A": A if cls is SparseMatrix else A.to_bcoo(), "b": jnp.ones(4)}

        optimizer = jds.wrap_optimizer(OPTIMIZERS[name]())
        old, new = make([1.0, 2, 3, 4], OLD), make([3.0, 7, 1, 8, 9], NEW)
        state, fresh = by_path(held := trained(optimizer, old)), by_path(optimizer.init(new))
        moved = jax.jit(lambda *args: jds.transfer_state(optimizer, *args))(held, old, new)
        for path, leaf in by_path(moved).items():
            expected = state[path]
            if np.shape(leaf) == (5,):
                expected = fresh[path].at[np.array([0, 2])].set(state[path][np.array([2, 0])])
            close(leaf, expected)

    def test_a_wider_wrt_and_duplicates_that_stay(self):
        params = {"A": SparseMatrix([1.0, 2.0], [[0, 0], [0, 0]], (1, 1)), "b": 3.0}
        narrow, wide = (jds.wrap_optimizer(optax.trace(0.0), wrt) for wrt in ("A", None))
        moved = jax.jit(lambda *x: jds.transfer_state(wide, *x))(
            trained(narrow, params), params, params
        )
        trees_close(moved.trace, {"A": {"data": params["A"].data}, "b": jnp.zeros(())})

    def test_a_batch(self):
        old = SparseMatrix([[1.0, 2], [3, 4]], [[[0, 0], [0, 1]]] * 2, (2, 2))
        new = SparseMatrix([[2.0, 1], [3, 0]], [[[0, 1], [0, 0]], [[0, 0], [1, 1]]], (2, 2))
        optimizer = jds.wrap_optimizer(optax.trace(0.0))
        state = trained(optimizer, old)
        identical(
            jds.transfer_state(optimizer, state, old, new),
            optax.TraceState({"data": jnp.float32([[2, 1], [3, 0]])}),
        )

    @parameterized.product(
        change=[(None, positive), (positive, None), (positive, between(10, 30))],
        ahead=[False, True],
    )
    def test_positions_restart_where_the_coordinates_change(self, change, ahead):
        inner = optax.contrib.schedule_free_adamw(1e-3)
        inner = optax.lookahead(inner, 2, 0.5) if ahead else inner
        old, new = (jds.wrap_optimizer(inner, constraints={"tau": x}) for x in change)
        params = {"tau": jnp.array(19.0), "w": jnp.ones(2)}
        gradient, params = params, optax.LookaheadParams.init_synced(params) if ahead else params
        updates, state = jax.jit(old.update)(gradient, old.init(params), params)
        params = optax.apply_updates(params, updates)
        transfer = functools.partial(jds.transfer_state, new)
        for refitted in (x(state, params, params) for x in (transfer, jax.jit(transfer))):
            z = [optax.tree.get(x, "z") for x in (refitted, new.init(params), state)]
            close([z[0]["tau"], z[0]["w"][0]], [z[1]["tau"], z[2]["w"][0]])
        trees_close(jds.transfer_state(old, state, params, params), state)

    def test_lbfgs_forgets_its_history_only_if_the_coordinates_change(self):
        optimizer, params = jds.wrap_optimizer(optax.scale_by_lbfgs()), {"a": 1.0, "b": 2.0}
        frozen = jds.freeze(params, "b")
        for old, new in [(frozen, params), (params, frozen)]:
            state = trained(optimizer, old)
            identical(jds.transfer_state(optimizer, state, old, new), optimizer.init(new))
            identical(jds.transfer_state(optimizer, state, old, old), state)

    def test_hyperparameters_are_the_new_optimizers(self):
        old, new = (jds.wrap_optimizer(optax.inject_hyperparams(optax.adam)(x)) for x in (0.1, 0.5))
        params = {"w": jnp.ones(1)}
        state = jds.transfer_state(new, trained(old, params), params, params, made_by=old)
        self.assertEqual((state.hyperparams["learning_rate"], state.count), (0.5, 3))

    def test_positions_hidden_in_a_vector_are_refused(self):
        inner, params = optax.flatten(optax.contrib.schedule_free_sgd()), {"w": jnp.ones(2)}
        bounded = jds.wrap_optimizer(inner, constraints={"w": positive})
        with self.assertRaisesRegex(ValueError, "to 'w': flatten is not known"):
            jds.transfer_state(bounded, jds.wrap_optimizer(inner).init(params), params, params)

    def test_refusals(self):
        A, B = (SparseMatrix([1.0, 2], x, (2, 2)) for x in (OLD[:2], NEW[:2]))
        batches = [jax.tree.map(lambda x: jnp.stack([x] * 3), x) for x in (A, B)]
        boxes = [Frozen(jnp.ones(2), jnp.array(x), 0) for x in ([0, 1], [1, 0])]
        for inner, old, new, pattern in [
            (
                optax.flatten(optax.adam(0.1)),
                {"A": A},
                {"A": B},
                "to 'A.data': flatten is not known",
            ),
            (OPTIMIZERS["adafactor"](), *batches, "'0.v_row.data'.*no number for each entry"),
            (optax.adam(0.1), *boxes, "Frozen is registered with no coordinates="),
            (
                optax.adam(0.1),
                {"w": jnp.ones(2)},
                {"w": jnp.ones(3)},
                "'0.mu.w'.*freeze that buffer",
            ),
        ]:
            optimizer = jds.wrap_optimizer(inner)
            with self.assertRaisesRegex(ValueError, pattern):
                jds.transfer_state(optimizer, optimizer.init(old), old, new)
        with self.assertRaisesRegex(TypeError, "result of jax_diffspec.wrap_optimizer"):
            jds.transfer_state(optax.adam(0.1), (), A, B)

    def test_a_tie_that_comes_or_goes_restarts_its_first_buffer(self):
        params = {"other": 1.0, "w1": 2.0, "w2": 2.0}
        tied, free = (
            jds.wrap_optimizer(optax.trace(0.5), constraints=x) for x in ({"w*": shared()}, None)
        )
        for old, new in [(tied, free), (free, tied)]:
            moments = jds.transfer_state(new, trained(old, params), params, params).trace
            self.assertEqual((moments["other"], moments["w1"]), (1.75, 0))
        self.assertEqual(
            jds.transfer_state(tied, trained(tied, params), params, params).trace["w1"], 7
        )

    def test_a_buffer_that_has_moved_is_refused(self):
        optimizer, old = jds.wrap_optimizer(optax.trace(0.5)), [jnp.ones(2), jnp.zeros(2)]
        with self.assertRaisesRegex(ValueError, "'0' has moved to '1'.*optimizer.init"):
            jds.transfer_state(optimizer, optimizer.init(old), old, [jnp.ones(2), *old])
        with self.assertRaisesRegex(ValueError, "'1' has moved to '2'"):
            jds.transfer_state(optimizer, optimizer.init(old), old, [old[0], jnp.ones(2), old[1]])
