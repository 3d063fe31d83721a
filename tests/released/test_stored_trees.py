"""`released/write_trees.py` wrote these files with 0.2.0. Never write them again to pass."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import opening
import pytest
import stored_model
from absl.testing import parameterized
from opening import needs_the_same_python
from stored_trees import DENSE, OPTIMIZER, frozen_trees, partitioned, step
from support import ROOT, close, identical, orbax, python, trees_close

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

pytestmark = pytest.mark.every_jax

RELEASED = ROOT / "tests" / "released" / "0.2.0"


load = functools.partial(opening.load, RELEASED.name)


class FrozenTreesTest(parameterized.TestCase):
    def test_trees_and_treedefs(self):
        stored, treedefs = load("frozen.pickle"), load("frozen_treedefs.pickle")
        for name, tree in frozen_trees().items():
            with self.subTest(name):
                identical(stored[name], tree)
                if name != "module":  # Equinox cannot use any treedef that was pickled
                    identical(treedefs[name].unflatten(jax.tree.leaves(tree)), tree)
        self.assertEqual(load("explanation.pickle"), jds.explain(stored))

    def test_training_goes_on(self):
        params = frozen_trees()
        params, state = step(params, OPTIMIZER.init(params))
        trees_close(step(params, load("state.pickle")), step(params, state))

    def test_public_names(self):
        for name, thing in load("public.pickle").items():
            self.assertIs(thing, getattr(jds, name))


class HalvesTest(parameterized.TestCase):
    @parameterized.parameters("plain", "frozen", "bcoo", "space", "state")
    def test_free_and_rest(self, name):
        (tree, _), (free, rest) = partitioned()[name], load("halves.pickle")[name]
        rebuilt = load("rest_treedefs.pickle")[name].unflatten(jax.tree.leaves(rest))
        for one in (rest, rebuilt, pickle.loads(pickle.dumps(rest))):
            identical(jds.combine(free, one), tree)

    def test_a_pickle_is_the_first_to_import_the_package(self):
        path = RELEASED / "rest_treedefs.pickle"
        script = f"import pickle; print(len(pickle.load(open({str(path)!r}, 'rb'))))"
        result = python("-c", script, PYTHONPATH=str(opening.FOLDER))
        self.assertEqual(result.stdout, "5\n", result.stderr)

    def test_rest_passes_through_jit(self):
        free, rest = load("halves.pickle")["space"]
        moved = jax.jit(jds.combine)(jax.tree.map(lambda x: x + 1, free), rest)
        close(moved[0].value, np.e * np.array([5, 6]))
        close(moved[1].value, [1, 2])

    def test_rest_from_orbax(self):
        tree, wrt = partitioned()["plain"]
        free, rest = jds.partition(tree, wrt=wrt)
        with orbax() as checkpointer:
            target = checkpointer.restore(RELEASED / "orbax") | {"rest": rest}
            saved = checkpointer.restore(RELEASED / "orbax", target)
        identical(jds.combine(free, saved["rest"]), tree)

    @needs_the_same_python
    def test_cloudpickled_functions(self):
        halves, (buffers, rebuild), (vector, unravel), optimizer = load("closures.cloudpickle")
        params = stored_model.start()
        for tree in (jds.combine(*halves), rebuild(buffers), unravel(vector)):
            identical(tree, params)
        close(unravel(2 * vector)["A"].data, [4, 2, 6])
        gradient = jds.grad(stored_model.loss)(params)
        ours, theirs = (x.update(gradient, x.init(params), params) for x in (OPTIMIZER, optimizer))
        trees_close(theirs, ours)

    def test_a_product_plan(self):
        A = SparseMatrix.fromdense(jnp.array(DENSE))
        close(load("plan.pickle")(A.T, A).todense(), np.array(DENSE).T @ np.array(DENSE))
