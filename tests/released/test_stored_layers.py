"""`released/write_ties.py` wrote these NNX models with 0.4.0. Never write them again to pass."""

import functools
import importlib
import json
import pathlib
import re
import shutil
import tempfile

import jax
import opening
import pytest
from absl.testing import parameterized
from opening import frozen_and_free
from stored_ties import layout
from stored_trees import OPTIMIZER
from support import ROOT, identical, neighbour, orbax, trees_close

import jax_diffspec as jds

RELEASED = opening.FOLDER / "0.4.0"
load = functools.partial(opening.load, RELEASED.name)

pytestmark = pytest.mark.every_jax

if not hasattr(neighbour("flax.nnx"), "List"):
    pytest.skip("nnx.List came with Flax 0.12", allow_module_level=True)

layers = importlib.import_module("stored_layers")

HEAD = ["head.b.value", "head.w.value"]
ZERO = ["layers.0.b.value", "layers.0.w.value"]
ONE = ["layers.1.b.value", "layers.1.w.value"]
FIRST = ["layers.first.b.value", "layers.first.w.value"]
SECOND = ["layers.second.b.value", "layers.second.w.value"]

# For each model, the buffers that are frozen and those that are free.
BUFFERS = {
    "module": (["w.value"], ["b.value"]),
    "linear": (["kernel.value"], ["bias.value"]),
    "variable": (["value"], []),
    "list, whole model": (HEAD + ZERO + ONE, []),
    "list, all layers": (ZERO + ONE, HEAD),
    "list, one layer": (ZERO, HEAD + ONE),
    "list, one buffer": (["layers.1.w.value"], [*HEAD, *ZERO, "layers.1.b.value"]),
    "long list": (["2.value", "10.value"], [f"{n}.value" for n in (0, 1, 3, 4, 5, 6, 7, 8, 9)]),
    "sequential, whole model": (ZERO + ONE, []),
    "sequential, one layer": (ONE, ZERO),
    "dict, whole model": (HEAD + FIRST + SECOND, []),
    "dict, one layer": (SECOND, HEAD + FIRST),
    "shared, frozen": (["head.w.value"], ["head.b.value", "layers.0.b.value", *ONE]),
    "shared, free": (["head.b.value"], ["head.w.value", "layers.0.b.value", *ONE]),
}


class FrozenModelsTest(parameterized.TestCase):
    def test_every_stored_model_is_listed(self):
        self.assertCountEqual(load("nnx/frozen.pickle"), BUFFERS)

    @parameterized.parameters(*BUFFERS)
    def test_a_model_and_its_treedef(self, name):
        models = [load("nnx/frozen.pickle")[name]]
        if "shared" not in name:  # a treedef does not know that two nodes are one
            treedef = load("nnx/frozen_treedefs.pickle")[name]
            models.append(treedef.unflatten(jax.tree.leaves(models[0])))
        for model in models:
            self.assertEqual(frozen_and_free(model), BUFFERS[name])
            self.assertEqual(layout(model), load("nnx/frozen.json")[name])

    @parameterized.parameters("shared, frozen", "shared, free")
    def test_a_shared_variable_is_still_one(self, name):
        model = load("nnx/frozen.pickle")[name]
        self.assertIs(model.head.w, model.layers[0].w)

    def test_they_match_models_that_are_frozen_now(self):
        stored = load("nnx/frozen.pickle")
        for name, model in layers.frozen_models().items():
            with self.subTest(name):
                identical(stored[name], model)


class TrainingTest(parameterized.TestCase):
    @parameterized.parameters("plain", "frozen")
    def test_a_run_goes_on_as_it_did_in_that_release(self, name):
        model, state = load("nnx/runs.pickle")[name]
        self.assertEqual(layout(state), load("nnx/states.json")[name])
        trees_close(layers.run(model, state, 2)[0], load("nnx/later.pickle")[name])

    def test_a_state_has_the_key_paths_of_the_orbax_checkpoint(self):
        states = {name: OPTIMIZER.init(model) for name, model in layers.trained_models().items()}
        paths = [path for path, _ in jax.tree.leaves_with_path(states)]
        self.assertCountEqual(
            [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths],
            [path.parent.name for path in (RELEASED / "nnx" / "orbax").glob("*/.zarray")],
        )

    @pytest.mark.slow
    def test_the_orbax_checkpoint_restores_by_the_recipe_in_the_changelog(self):
        recipe = re.search(
            r"^def mend_checkpoint.*?^```", (ROOT / "CHANGELOG.md").read_text(), re.M | re.S
        )
        namespace = {"json": json}
        exec(recipe[0].removesuffix("```"), namespace)
        folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory())) / "state"
        shutil.copytree(RELEASED / "nnx" / "orbax", folder)
        namespace["mend_checkpoint"](folder)
        with orbax() as checkpointer:
            restored = checkpointer.restore(folder)
        for name, (model, expected) in load("nnx/runs.pickle").items():
            state = jds.transfer_state(OPTIMIZER, restored[name], model, model)
            trees_close(jax.tree.leaves(state), jax.tree.leaves(expected))
