"""What users store must open in every later release. Never change a literal here to pass."""

import dataclasses
import functools
import pickle
import tempfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stored_model
from absl.testing import parameterized
from jax.experimental.sparse import BCOO
from opening import needs_the_same_python
from support import (
    DENSE,
    ROOT,
    Frozen,
    Pair,
    Plain,
    Slotted,
    identical,
    neighbour,
    orbax,
    sample,
    sparse_loss,
    trees_close,
)

import jax_diffspec as jds
import jax_diffspec.sparse
from jax_diffspec import NoTangent
from jax_diffspec.sparse import SparseMatrix

pytestmark = pytest.mark.every_jax

# Pair(frozen in "a"), and a gradient of Frozen, as version 0.1.0 wrote them.
STORED = (
    b"(cjax_diffspec.marks\nmark\np0\n(ccopy_reg\n__newobj__\np1\n(csupport\nPair"
    b"\np2\ntp3\nRp4\n(dp5\nVa\np6\nF1.0\nsVb\np7\nF2.0\nsVname\np8\nVpair\np9\nsb(g6\ntp1"
    b"0\n(ttp11\nRp12\ng0\n(g1\n(csupport\nFrozen\np13\ntp14\nRp15\n(dp16\nVw\np17\nF0."
    b"0\nsVindex\np18\nI7\nsVc\np19\ncjax_diffspec.no_tangent\nNoTangentType\np20\n"
    b"(tRp21\nsb(t(g18\ntp22\ntp23\nRp24\ntp25\n."
)


def trained():
    params = {"A": SparseMatrix.fromdense(DENSE), "box": jds.freeze(sample(Slotted))}
    optimizer = jds.wrap_optimizer(optax.adam(0.1))
    g = jds.grad(lambda p: sparse_loss(p["A"]))(params)
    return {"params": params, "state": optimizer.update(g, optimizer.init(params), params)[1]}


def paths(tree):
    pairs = jax.tree_util.tree_leaves_with_path(tree)
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in pairs]


class StorageTest(parameterized.TestCase):
    def test_key_paths_and_leaf_order(self):
        self.assertEqual(paths(sample(Plain)), ["c", "index", "w"])
        self.assertEqual(
            paths(trained()),
            [
                *("params.A.data", "params.A.indices"),
                *("params.box.w", "params.box.index", "params.box.c"),
                *("state.0.count", "state.0.mu.A.data", "state.0.nu.A.data"),
            ],
        )

    def test_pickle(self):
        identical(pickle.loads(pickle.dumps(tree := trained())), tree)

    def test_a_pickle_of_the_first_release(self):
        pair, g = pickle.loads(STORED)
        identical(pair, jds.freeze(Pair(1.0, 2.0), "a"))
        identical(
            g, jds.tree.map(float, jds.zero_tangent(Frozen(1.0, 7, 2.0), keep_structure=True))
        )
        self.assertIs(g.c, NoTangent)

    def test_orbax(self):
        tree = trained()
        with tempfile.TemporaryDirectory() as folder, orbax() as checkpointer:
            checkpointer.save(f"{folder}/saved", tree)
            checkpointer.wait_until_finished()
            target = jax.tree.map(jnp.zeros_like, tree)
            identical(checkpointer.restore(f"{folder}/saved", target), tree)
            raw = checkpointer.restore(f"{folder}/saved")
        np.testing.assert_array_equal(raw["params"]["A"]["data"], [2, 1, 3])


RELEASED = ROOT / "tests" / "released" / "0.1.0"


def load(name):
    return pickle.loads((RELEASED / name).read_bytes())


def after(steps):
    params = stored_model.start()
    state = stored_model.OPTIMIZER.init(params)
    for _ in range(steps):
        params, state = stored_model.step(params, state)
    return params, state


class ReleasedFilesTest(parameterized.TestCase):
    """`released/write.py` wrote these after one step of training."""

    def test_training_goes_on_from_pickles(self):
        params, state = stored_model.step(load("params.pickle"), load("state.pickle"))
        trees_close((params, state), after(2))
        self.assertEqual((params["head"].offset.tolist(), params["band"].low), ([3, 4], 1))

    def test_training_goes_on_from_orbax(self):
        target = dict(zip(("params", "state"), after(0), strict=True))
        with orbax() as checkpointer:
            saved = checkpointer.restore(RELEASED / "orbax", target)
        trees_close(stored_model.step(saved["params"], saved["state"]), after(2))

    def test_state_for_what_is_no_longer_a_parameter(self):
        neighbour("flax.nnx")
        optimizer, start, saved = stored_model.OPTIMIZER, stored_model.layers(), {}
        params, expected = stored_model.layers_step(start, optimizer.init(start))
        flat = load("layers_state.pickle")
        self.assertContainsSubset(["0/mu/dropout/p", "0/mu/norm/mean/value"], flat)
        for path, leaf in flat.items():  # nested dicts, as Orbax gives with no target
            *steps, last = path.split("/")
            functools.reduce(lambda node, step: node.setdefault(step, {}), steps, saved)[last] = (
                leaf
            )
        trees_close(jds.transfer_state(optimizer, saved, params, params), expected)

        target = optax.adamw(0.1, weight_decay=0.5).init(
            eqx.filter(params, lambda x: jnp.result_type(x) == "f4")
        )
        whole = jax.tree.unflatten(jax.tree.structure(target), flat.values())  # as a pickle gives
        trees_close(jds.transfer_state(optimizer, whole, params, params), expected)

    def test_a_gradient_and_treedefs(self):
        params, stored = after(1)[0], load("gradient.pickle")
        gradient = jds.grad(stored_model.loss, keep_structure=True)(params)
        trees_close(stored, gradient)
        for treedef, tree in zip(load("treedefs.pickle"), (params, gradient), strict=True):
            identical(treedef.unflatten(jax.tree.leaves(tree)), tree)

    def test_public_names_and_objects(self):
        for name, thing in load("public.pickle").items():
            homes = (m for m in (jds, jds.tree, jax_diffspec.sparse) if name in m.__all__)
            self.assertIs(thing, getattr(next(homes), name))
        explanation, bcoo, matrix, rule = load("objects.pickle")
        self.assertEqual(explanation, jds.explain(stored_model.start()))
        self.assertEqual((bcoo, matrix), (jds.spec_of(BCOO), jds.spec_of(SparseMatrix)))
        self.assertEqual(rule(2.0), 4.0)

    @needs_the_same_python
    def test_a_cloudpickled_class(self):
        local = load("class.cloudpickle")
        jds.register(type(local), tangent=("a", "b"))  # JAX's registry is not in a pickle
        g = jds.grad(lambda x: x.a * x.b)(dataclasses.replace(local, b=5.0))
        self.assertEqual((g.a, g.b), (NoTangent, 2.0))
