"""What users store must open in every later release. Never change a literal here to pass."""

import pickle
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from support import DENSE, Frozen, Pair, Plain, Slotted, identical, lenient, sample, sparse_loss

import jax_diffspec as jds
from jax_diffspec import NoTangent
from jax_diffspec.sparse import SparseMatrix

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
        identical(g, jds.tree.map(float, jds.zero_tangent(Frozen(1.0, 7, 2.0))))
        self.assertIs(g.c, NoTangent)

    def test_orbax(self):
        tree = trained()
        with tempfile.TemporaryDirectory() as folder, lenient(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Orbax's own
            import orbax.checkpoint as ocp

            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(f"{folder}/saved", tree)
                checkpointer.wait_until_finished()
                target = jax.tree.map(jnp.zeros_like, tree)
                identical(checkpointer.restore(f"{folder}/saved", target), tree)
                raw = checkpointer.restore(f"{folder}/saved")
        np.testing.assert_array_equal(raw["params"]["A"]["data"], [2, 1, 3])
