"""`released/write_ties.py` wrote these files with 0.4.0. Never write them again to pass."""

import contextlib
import functools
import importlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import opening
import pytest
import stored_fits
from absl.testing import parameterized
from opening import frozen_and_free, needs_the_same_python
from stored_ties import (
    CONSTRAINTS,
    FITS,
    OPTIMIZERS,
    TIES,
    WAYS,
    curved_loss,
    frozen_trees,
    layout,
    readings,
    run,
    start,
)
from support import ROOT, close, identical, orbax, trees_close, x64

import jax_diffspec as jds
from jax_diffspec.fit import ConvergenceError

pytestmark = pytest.mark.every_jax

RELEASED = ROOT / "tests" / "released" / "0.4.0"

# For each tree, the buffers that are frozen and those that are free.
BUFFERS = {
    "dict": (["low"], ["high"]),
    "ordered": (["low"], ["high"]),
    "namedtuple": (["low"], ["high"]),
    "struct": (["low"], ["high"]),
    "module": (["low"], ["high"]),
    "slots": (["low"], ["high"]),
    "labelled": (["low"], ["high"]),
    "list": (["0"], ["1"]),
    "tuple": (["0"], ["1"]),
    "dataclass": (["offset"], ["gain"]),
    "from above": (["low.high"], ["low.low", "high"]),
    "bcoo": (["data"], []),
    "matrix": (["data"], []),
    "space": ([""], []),
    "int keys": (["10"], ["1", "2"]),
    "mixed keys": (["b", "0"], ["a"]),
    "nested keys": (["a", "b.1"], ["b.0"]),
    "tuple keys": (["('b', 0)"], ["('a', 1)"]),
    "defaultdict": (["low"], ["high"]),
    "FrozenDict": (["p.high", "p.low"], ["q"]),
    "plain": (["low"], ["high"]),
    "attrs": (["low"], ["high"]),
    "jax dataclass": (["low"], ["high"]),
    "own flatten": (["1"], ["0"]),
    "whole list": (["0", "1.0", "1.1"], []),
    "whole layers": (
        ["layers.0.b", "layers.0.w", "layers.1.low", "layers.1.high.0", "layers.1.high.1"],
        [],
    ),
    "some layers": (
        ["layers.0.b", "layers.0.w", "layers.1.high.1"],
        ["layers.1.low", "layers.1.high.0"],
    ),
    "module of layers": (["low.1", "high.low"], ["low.0", "high.high"]),
    "held": (["bcoo.data", "matrix.data", "space"], ["w"]),
    "listed": (["0.data", "2"], ["1.data", "3"]),
}


load = functools.partial(opening.load, RELEASED.name)


def has_layout(tree, expected):
    for (path, values), (its_path, its_values) in zip(layout(tree), expected, strict=True):
        assert path == its_path
        close(values, its_values)


class FrozenTreesTest(parameterized.TestCase):
    def test_every_stored_tree_is_listed(self):
        self.assertCountEqual(load("frozen.pickle"), BUFFERS)

    @parameterized.parameters(*BUFFERS)
    def test_a_tree_and_its_treedef(self, name):
        trees = [load("frozen.pickle")[name]]
        if "module" not in name:  # Equinox cannot use any treedef that was pickled
            trees.append(load("frozen_treedefs.pickle")[name].unflatten(jax.tree.leaves(trees[0])))
        for tree in trees:
            self.assertEqual(frozen_and_free(tree), BUFFERS[name])
            self.assertEqual(layout(tree), load("frozen.json")[name])

    def test_a_treedef_that_froze_a_subtree_excuses_no_other_tree(self):
        tree, treedef = frozen_trees()["FrozenDict"], load("frozen_treedefs.pickle")["FrozenDict"]
        opened = treedef.unflatten(jax.tree.leaves(tree))
        stored_again = pickle.loads(pickle.dumps(treedef)).unflatten(jax.tree.leaves(tree))
        for same in (opened, stored_again, pickle.loads(pickle.dumps(opened))):
            self.assertEqual(frozen_and_free(same), BUFFERS["FrozenDict"])

        edited = jds.freeze({"p": 1.0, "q": 2.0}, "p")  # It has the marks that the treedef names.
        edited["p"] = (2.0, 3.0)
        with self.assertRaisesRegex(ValueError, "'p' was a frozen buffer, and is now a tuple"):
            jds.split(edited)

    def test_they_match_trees_that_are_frozen_now(self):
        stored = load("frozen.pickle")
        for name, tree in frozen_trees().items():
            with self.subTest(name):
                # A BCOO in a list held its own mark, where the list now holds it.
                identical(jds.freeze(stored[name], []) if name == "listed" else stored[name], tree)


class TrainingTest(parameterized.TestCase):
    def test_rows_and_its_treedef(self):
        stored, treedef = load("rows.pickle")
        for rows in (stored, treedef.unflatten(jax.tree.leaves(stored))):
            self.assertEqual(rows.indices.tolist(), [0, 2, 3])
            close(rows.todense(), [[0, 2], [0, 0], [16, 20]])

    @parameterized.parameters(*OPTIMIZERS)
    def test_a_run_goes_on_as_it_did_in_that_release(self, name):
        params, state = load("runs.pickle")[name]
        self.assertEqual(layout(state), load("states.json")[name])
        trees_close(run(name, params, state, 2)[0], load("later.pickle")[name])

    def test_orbax_gives_the_states_that_were_pickled(self):
        target = {name: optimizer.init(start()) for name, optimizer in OPTIMIZERS.items()}
        with orbax() as checkpointer:
            restored = checkpointer.restore(RELEASED / "orbax", target)
        identical(restored, {name: state for name, (_, state) in load("runs.pickle").items()})

    @needs_the_same_python
    def test_a_cloudpickled_optimizer(self):
        params, state = load("runs.pickle")["all"]
        gradient = jax.jit(jds.grad(curved_loss))(params)
        both = load("optimizer.cloudpickle"), OPTIMIZERS["all"]
        trees_close(*(jax.jit(x.update)(gradient, state, params) for x in both))


class TakenApartTest(parameterized.TestCase):
    @parameterized.parameters("natural", "narrowed", "tied")
    def test_rest_and_its_treedef(self, name):
        free, stored = load("halves.pickle")[name]
        rebuilt = load("rest_treedefs.pickle")[name].unflatten(jax.tree.leaves(stored))
        for rest in (stored, rebuilt):
            trees_close(jds.combine(free, rest), start())
            moved = jds.combine(jax.tree.map(lambda x: x + 0.125, free), rest)
            has_layout(moved, load("vectors.json")[name]["moved"])

    @parameterized.parameters(*WAYS)
    def test_unravel(self, name):
        (vector, unravel), expected = load("vectors.pickle")[name], load("vectors.json")[name]
        trees_close(unravel(vector), start())
        has_layout(unravel(vector + 0.125), expected["moved"])
        self.assertEqual(unravel.names, expected["names"])
        close(unravel.bounds, expected["bounds"])

    def test_split(self):
        buffers, rebuild = load("split.pickle")
        identical(rebuild(buffers), start())
        close(rebuild(buffers | {"widths.1": 4.0})["widths"], [1.5, 4])


class ObjectsTest(parameterized.TestCase):
    def test_public_names(self):
        for (module, name), thing in load("public.pickle").items():
            self.assertEqual(thing, getattr(importlib.import_module(module), name))

    def test_an_explanation(self):
        self.assertEqual(load("explanation.pickle"), jds.explain(start(), constraints=TIES))

    @pytest.mark.slow
    def test_constraints_of_each_kind(self):
        params = stored_fits.start() | start() | {"bounds": jnp.ones(2), "equal": [2.0, 2.0]}
        vector, unravel = jds.ravel(params, constraints=load("constraints.pickle"))
        expected, its_unravel = jds.ravel(params, constraints=CONSTRAINTS)
        close(vector, expected)
        trees_close(unravel(vector + 0.125), its_unravel(expected + 0.125))


class FitsTest(parameterized.TestCase):
    @parameterized.product(
        [{"name": name, "precision": "float64"} for name in FITS]
        + [{"name": "at a bound", "precision": "float32"}],
        when=["fresh", "read"],
    )
    def test_a_fit_reads_as_it_did_in_that_release(self, name, precision, when):
        self.enterContext(x64() if precision == "float64" else contextlib.nullcontext())
        fit = load(f"{when}_{precision}.pickle")[name]
        expected = load(f"fits_{precision}.json")[name]
        self.assertEqual(fit.names, expected["names"])
        self.assertEqual(fit.params["amp"].dtype, precision)
        tolerance = 1e-9 if precision == "float64" else 1e-4
        jax.tree.map(
            lambda x, y: np.testing.assert_allclose(x, y, rtol=tolerance),
            readings(fit),
            expected["readings"],
        )
        # The table may gain rows and notes, but it keeps these names and numbers.
        printed = [line.split()[:3] for line in str(fit).splitlines()]
        for line in expected["printed"].splitlines()[2:]:
            self.assertIn(line.split()[:3], printed)

    def test_a_convergence_error(self):
        error, message, params = load("failure.pickle")
        self.assertIsInstance(error, ConvergenceError)
        self.assertEqual(str(error), message)
        self.assertEqual(layout(error.params), params)
        self.assertEqual(frozen_and_free(error.params), (["taus.1"], ["amp", "offset", "taus.0"]))
