"""An optimizer's state from an earlier release goes on through `transfer_state`."""

import functools

import jax
import jax.numpy as jnp
import pytest
import stored_fits
import stored_marks
import stored_ties
from absl.testing import parameterized
from opening import FOLDER, load
from stored_trees import OPTIMIZER, held_by_others, step
from support import identical, neighbour, orbax, trees_close

import jax_diffspec as jds


@pytest.mark.every_jax
class EarlierReleasesTest(parameterized.TestCase):
    @parameterized.parameters("sets", "only", "ties")
    @pytest.mark.slow
    def test_a_state_meets_a_new_one_and_gets_its_record_from_a_step(self, name):
        optimizer = stored_marks.optimizer(name)
        params, state = (load("0.5.0", f"runs_{x}.pickle")[name] for x in ("params", "states"))
        chosen = jax.lax.cond(True, lambda: state, lambda: optimizer.init(params))
        identical(jax.tree.leaves(chosen), jax.tree.leaves(state))

        transfer = functools.partial(jds.transfer_state, optimizer)
        with self.assertRaisesRegex(ValueError, "in which set it was kept.*made_by="):
            transfer(state, params, params)
        identical(transfer(state, params, params, made_by=optimizer), state)

        def advance(state, _):
            return optimizer.update(jds.zero_tangent(params), state, params)[1], None

        later, _ = jax.lax.scan(advance, state, length=2)
        identical(transfer(later, params, params), later)

    def test_one_that_recorded_no_ties_meets_a_new_one(self):
        for name, (params, state) in load("0.4.0", "runs.pickle").items():
            fresh = stored_ties.OPTIMIZERS[name].init(params)
            self.assertEqual(jax.tree.structure(state), jax.tree.structure(fresh))

    @pytest.mark.slow
    def test_made_by_keeps_all_but_outdated_coordinates(self):
        optimizer = stored_fits.OPTIMIZERS["adam"]
        params, state = load("0.3.0", "runs.pickle")["adam"]
        transfer = jax.jit(functools.partial(jds.transfer_state, optimizer, made_by=optimizer))
        moments = transfer(state, params, params).inner[0].mu
        identical(moments, state.inner[0].mu | {"turn": jnp.zeros((3, 3))})

    @pytest.mark.nnx
    def test_state_that_was_stored_with_moments_for_a_bare_array(self):
        neighbour("flax.nnx")
        model, nested = stored_fits.nnx_model(), {}
        for path, leaf in load("0.3.0", "nnx_state.pickle").items():
            *steps, last = path.split("/")
            functools.reduce(lambda node, x: node.setdefault(x, {}), steps, nested)[last] = leaf
        self.assertIn("positions", nested["0"]["mu"])
        expected = step(model, OPTIMIZER.init(model))[1]
        trees_close(jds.transfer_state(OPTIMIZER, nested, model, model), expected)


class HeldByOthersTest(parameterized.TestCase):
    def test_stored_state_with_entries_for_what_another_library_holds(self):
        neighbour("flax.nnx")
        held = held_by_others()
        params, expected = step(held, OPTIMIZER.init(held))
        with orbax() as checkpointer:
            saved = checkpointer.restore(FOLDER / "0.2.0" / "orbax")["held_state"]
        trees_close(jds.transfer_state(OPTIMIZER, saved, params, params), expected)

        params = held | {"metric": None}
        params, expected = step(params, OPTIMIZER.init(params))
        pickled = load("0.2.0", "held_state.pickle")
        self.assertGreater(len(jax.tree.leaves(pickled)), len(jax.tree.leaves(expected)))
        with self.assertRaisesRegex(ValueError, "transfer_state"):
            step(params, pickled)
        trees_close(jds.transfer_state(OPTIMIZER, pickled, params, params), expected)
