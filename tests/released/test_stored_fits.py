"""`released/write_fits.py` wrote these files with 0.3.0. Never write them again to pass."""

import dataclasses
import functools
import importlib
import operator

import jax
import jax.numpy as jnp
import numpy as np
import opening
import pytest
import stored_model
from absl.testing import parameterized
from jax.experimental.sparse import BCOO
from opening import needs_the_same_python
from stored_fits import OPTIMIZERS, WITHIN, loss, run, start, taken_apart
from stored_trees import DENSE, OPTIMIZER, frozen_trees, step
from support import ROOT, close, identical, lenient, orbax, trees_close

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

RELEASED = ROOT / "tests" / "released" / "0.3.0"


load = functools.partial(opening.load, RELEASED.name)


def numbers(tree):
    return np.hstack([np.ravel(x) for x in jax.tree.leaves(tree) if not isinstance(x, str)])


@pytest.mark.every_jax
class TreesTest(parameterized.TestCase):
    def test_frozen_trees_and_treedefs(self):
        stored, treedefs = load("frozen.pickle"), load("frozen_treedefs.pickle")
        for name, tree in frozen_trees().items():
            with self.subTest(name):
                identical(stored[name], tree)
                if name != "module":  # Equinox cannot use any treedef that was pickled
                    identical(treedefs[name].unflatten(jax.tree.leaves(tree)), tree)

    def test_training_goes_on(self):
        params = frozen_trees()
        params, state = step(params, OPTIMIZER.init(params))
        trees_close(step(params, load("state.pickle")), step(params, state))

    def test_a_gradient(self):
        stored, treedef, leaves = load("gradient.pickle")
        expected = jds.grad(stored_model.loss, keep_structure=True)(stored_model.start())
        trees_close(stored, expected)
        trees_close(treedef.unflatten(leaves), expected)

    def test_a_gradient_from_orbax(self):
        with orbax() as checkpointer:
            stored = checkpointer.restore(RELEASED / "orbax")["gradient"]

        def look_up(path, _):
            steps = (jax.tree_util.keystr([key], simple=True) for key in path)
            return functools.reduce(operator.getitem, steps, stored)

        params = stored_model.start()
        gradient = jax.tree.map_with_path(look_up, jds.zero_tangent(params))
        trees_close(gradient, jds.grad(stored_model.loss)(params))

    def test_public_names_and_objects(self):
        for (module, name), thing in load("public.pickle").items():
            self.assertEqual(thing, getattr(importlib.import_module(module), name))
        explanation, bcoo, plan, *rules = load("objects.pickle")
        self.assertEqual(explanation, jds.explain(start(), constraints=WITHIN))
        self.assertEqual(bcoo, jds.spec_of(BCOO))
        self.assertEqual([rule(2.0) for rule in rules], [4, 4])
        A = SparseMatrix.fromdense(jnp.array(DENSE))
        close(plan(A.T, A).todense(), np.array(DENSE).T @ np.array(DENSE))

    @needs_the_same_python
    def test_a_cloudpickled_class(self):
        plain, frozen = load("class.cloudpickle")
        jds.register(type(plain))  # JAX's registry is not in a pickle
        trees = dataclasses.replace(plain, b=7.0), dataclasses.replace(frozen, b=7.0)
        self.assertEqual([jds.ravel(x)[0].tolist() for x in trees], [[2, 7], [7]])


@pytest.mark.slow
class ConstrainedTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(lenient())

    @parameterized.parameters(*OPTIMIZERS)
    def test_a_run_goes_on_as_it_did_in_that_release(self, name):
        target = {x: (start(), optimizer.init(start())) for x, optimizer in OPTIMIZERS.items()}
        with orbax() as checkpointer:
            target = checkpointer.restore(RELEASED / "orbax") | {"runs": target}
            restored = checkpointer.restore(RELEASED / "orbax", target)["runs"]
        for runs in (load("runs.pickle"), restored):
            later = run(name, *runs[name], 2)[0], load("later.pickle")[name]
            trees_close(*(params | {"turn": None} for params in later), 1e-4)

    @parameterized.parameters("adam", "schedule_free")
    def test_a_square_orthogonal_matrix_resumes_in_its_new_coordinates(self, name):
        optimizer, (params, state) = OPTIMIZERS[name], load("runs.pickle")[name]
        state = jax.jit(functools.partial(jds.transfer_state, optimizer))(state, params, params)
        updates, _ = jax.jit(optimizer.update)(jds.zero_tangent(params), state, params)
        close(updates["turn"], np.zeros((3, 3)))

    @needs_the_same_python
    def test_a_cloudpickled_optimizer(self):
        params, gradient = start(), jds.grad(loss)(start())
        both = load("optimizer.cloudpickle"), OPTIMIZERS["adam"]
        trees_close(*(jax.jit(x.update)(gradient, x.init(params), params) for x in both))


@pytest.mark.every_jax
class TakenApartTest(parameterized.TestCase):
    @parameterized.parameters(*taken_apart())
    def test_rest_and_unravel(self, name):
        tree = taken_apart()[name][0]
        (free, rest), (vector, unravel) = load("halves.pickle")[name], load("vectors.pickle")[name]
        rebuilt = load("rest_treedefs.pickle")[name].unflatten(jax.tree.leaves(rest))
        for result in (jds.combine(free, rest), jds.combine(free, rebuilt), unravel(vector)):
            self.assertEqual(jax.tree.structure(result), jax.tree.structure(tree))
            close(numbers(result), numbers(tree))

    def test_rest_from_orbax(self):
        free, rest = jds.partition(start(), constraints=WITHIN)
        with orbax() as checkpointer:
            target = checkpointer.restore(RELEASED / "orbax") | {"rest": rest}
            saved = checkpointer.restore(RELEASED / "orbax", target)
        trees_close(jds.combine(free, saved["rest"]), start())

    def test_split(self):
        buffers, rebuild = load("split.pickle")
        identical(rebuild(buffers), stored_model.start())
