"""`released/write_marks.py` wrote these files with 0.5.0. Never write them again to pass."""

import contextlib
import json
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stored_marks
from absl.testing import parameterized
from opening import needs_the_same_python
from stored_marks import RUNS, WAYS, Above, layout, optimizer, run, start
from stored_ties import readings
from support import ROOT, close, identical, neighbour, orbax, x64

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax

RELEASED = ROOT / "tests" / "released" / "0.5.0"


def values(*paths):
    return [f"{path}.value" for path in paths]


def layer(path):
    return values(f"{path}.b", f"{path}.w")


# For each tree, the buffers that are frozen and those that are free.
CONTAINERS = {
    "list": (["1"], ["0", "2"]),
    "tuple": (["0", "2"], ["1"]),
    "dict": (["a"], ["b"]),
    "long list": (["2", "10"], list("013456789")),
    "nested": (["x.1.0", "x.1.1.y", "z.high.0"], ["x.0", "z.low"]),
    "all frozen": (["0", "1.0", "1.1.y"], []),
    "points": (["1"], ["0"]),
    "own flatten": (["0.1"], ["0.0"]),
    "sliced list": (["0"], ["1"]),
    "sliced tuple": (["0"], ["1"]),
    "joined lists": (["2"], ["0", "1", "3"]),
    "joined tuples": (["0", "2"], ["1", "3"]),
    "extended list": (["0", "2"], ["1", "3"]),
    "joined dicts": (["a"], ["b", "d"]),
    "updated dict": (["a", "e"], ["b", "d"]),
    "whole field of a list": (["0.0", "0.1"], ["1"]),
    "whole field, moved": (["1.0", "1.1"], ["0"]),
    "whole field of a tuple": (["1.0", "1.1"], ["0"]),
    "whole field of a dict": (["s.0", "s.1"], ["d"]),
    "int keys": (["10"], ["1", "2"]),
    "float keys": (["1.5"], ["0.5"]),
    "bytes keys": (["b'a'"], ["b'b'"]),
    "tuple keys": (["('b', 0)"], ["('a', 1)"]),
    "mixed keys": (["b", "0"], ["a"]),
    "defaultdict": (["b"], ["a"]),
}
ZERO, ONE = ["layers.0.weight", "layers.0.bias"], ["layers.1.weight", "layers.1.bias"]
EQUINOX = {
    "linear": (["weight"], ["bias"]),
    "whole mlp": (ZERO + ONE, []),
    "mlp, one layer": (ZERO, ONE),
    "mlp, biases": (["layers.0.bias", "layers.1.bias"], ["layers.0.weight", "layers.1.weight"]),
    "sequential": (["layers.2.weight", "layers.2.bias"], ZERO),
}
NNX = {
    "module": (values("w"), values("b")),
    "stock": (
        values("layers.0.kernel", "layers.1.bias", "layers.1.scale"),
        values("layers.0.bias"),
    ),
    "whole model": (layer("head") + layer("layers.0") + layer("layers.1"), []),
    "list": (layer("layers.0"), layer("head") + layer("layers.1")),
    "dict": (layer("layers.second"), layer("head") + layer("layers.first")),
    "shared": (values("head.w"), values("head.b", "layers.0.b") + layer("layers.1")),
}


def load(name):
    data = (RELEASED / name).read_bytes()
    return json.loads(data) if name.endswith(".json") else pickle.loads(data)


def restore(name, target):
    """Into zeros, so that each number comes from the checkpoint."""
    with orbax() as checkpointer:
        return checkpointer.restore(RELEASED / name, jax.tree.map(jnp.zeros_like, target))


def frozen_and_free(tree):
    free = list(jds.split(tree)[0])
    return [path for path in jds.split(jds.unfreeze(tree))[0] if path not in free], free


def has_layout(tree, expected):
    for (path, numbers), (its_path, its_numbers) in zip(layout(tree), expected, strict=True):
        assert path == its_path
        if isinstance(its_numbers, str):
            assert numbers == its_numbers
        else:
            close(numbers, its_numbers)


def and_from_its_treedef(file, name):
    tree = load(f"{file}.pickle")[name]
    if name in ("mlp", "float field"):  # Equinox cannot use any treedef that was pickled
        return [tree]
    return [tree, load(f"{file}_treedefs.pickle")[name].unflatten(jax.tree.leaves(tree))]


def goes_on(files, name, state):
    params = load(f"{files}_params.pickle")[name]
    assert layout(params) == load(f"{files}_params.json")[name]
    assert layout(state) == load(f"{files}_states.json")[name]
    has_layout(run(name, params, state, 2), load(f"{files}_later.json")[name])


def holds_the_numbers(files, name, buffer):
    """The release trained this buffer by default, so its state has moments for it."""
    expected = load(f"{files}_states.json")[name]
    assert sum(buffer in path and np.any(numbers) for path, numbers in expected) == 2
    for state in and_from_its_treedef(f"{files}_states", name):
        assert layout(state) == expected
    assert layout(load(f"{files}_params.pickle")[name]) == load(f"{files}_params.json")[name]
    with orbax() as checkpointer:
        restored = checkpointer.restore(RELEASED / f"{files}_orbax")[name]
    # With no target Orbax gives dicts, whose leaves come in another order.
    found = [numbers for _, numbers in layout(restored)]
    assert sorted(map(str, found)) == sorted(str(numbers) for _, numbers in expected)


def goes_on_with_its_buffer_or_without(files, name, buffer, wrt):
    """`wrt=` trains it as before. After `transfer_state`, only that buffer stands still."""
    params = load(f"{files}_params.pickle")[name]
    state = load(f"{files}_states.pickle")[name]

    def step(params, state, wrt=None):
        gradient = jds.grad(stored_marks.curved_loss, wrt=wrt)(params)
        updates, state = jds.wrap_optimizer(optax.adam(0.05), wrt).update(gradient, state, params)
        return jds.apply_updates(params, updates), state

    later, later_state = step(*step(params, state, wrt), wrt)
    has_layout((later, later_state), load(f"{files}_later.json")[name])

    held = jds.freeze(params, buffer) if name == "float field" else params
    refitted = jds.transfer_state(optimizer(name), state, params, held)
    without, _ = step(*step(held, refitted))
    for before, moved, now in zip(*map(layout, (params, later, without)), strict=True):
        np.testing.assert_allclose(now[1], (before if buffer in now[0] else moved)[1], rtol=1e-6)


class ContainersTest(parameterized.TestCase):
    @parameterized.parameters(*CONTAINERS)
    def test_a_tree_and_its_treedef(self, name):
        for tree in and_from_its_treedef("containers", name):
            self.assertEqual(frozen_and_free(tree), CONTAINERS[name])
            self.assertEqual(layout(tree), load("containers.json")[name])

    def test_they_match_trees_that_are_frozen_now(self):
        stored = load("containers.pickle")
        self.assertCountEqual(stored, [*CONTAINERS, "copied keys"])
        for name, tree in stored_marks.containers().items():
            with self.subTest(name):
                if name.startswith("whole field"):  # Its node can hold marks of its own by now.
                    self.assertEqual(frozen_and_free(stored[name]), frozen_and_free(tree))
                    identical(jds.unfreeze(stored[name]), jds.unfreeze(tree))
                else:
                    identical(stored[name], tree)

    def test_an_edit_keeps_the_stored_marks(self):
        stored = load("containers.pickle")
        joined = stored["list"][1:] + stored["whole field of a list"]
        self.assertEqual(frozen_and_free(joined), (["0", "2.0", "2.1"], ["1", "3"]))
        self.assertEqual(frozen_and_free({3: 1.0} | stored["int keys"]), (["10"], ["1", "2", "3"]))

    def test_a_dict_that_was_built_anew_still_knows_its_frozen_keys(self):
        for tree in and_from_its_treedef("containers", "copied keys"):
            with self.assertRaisesRegex(ValueError, "'a' was frozen"):
                jds.split(tree)
            self.assertEqual(frozen_and_free(jds.freeze(tree, [])), (["a"], ["b", "d"]))
            self.assertEqual(layout(tree), load("containers.json")["copied keys"])


class EquinoxTest(parameterized.TestCase):
    def test_models(self):
        stored, now = load("models.pickle"), stored_marks.equinox_models()
        self.assertCountEqual(stored, EQUINOX)
        for name, model in stored.items():
            with self.subTest(name):
                self.assertEqual(frozen_and_free(model), EQUINOX[name])
                self.assertEqual(layout(model), load("models.json")[name])
                identical(model, now[name])

    def test_models_through_orbax(self):
        arrays, others = eqx.partition(stored_marks.equinox_models(), eqx.is_array)
        for name, model in eqx.combine(restore("models_orbax", arrays), others).items():
            self.assertEqual(frozen_and_free(model), EQUINOX[name])
            self.assertEqual(layout(model), load("models.json")[name])

    def test_a_state_with_moments_for_a_python_float(self):
        holds_the_numbers("defaults", "float field", "eps")
        goes_on_with_its_buffer_or_without("defaults", "float field", "eps", True)


class TrainingTest(parameterized.TestCase):
    @parameterized.parameters(*RUNS)
    def test_a_run_goes_on_as_it_did_in_that_release(self, name):
        for state in and_from_its_treedef("runs_states", name):
            goes_on("runs", name, state)

    def test_runs_go_on_from_orbax(self):
        target = {name: eqx.filter_eval_shape(optimizer(name).init, start(name)) for name in RUNS}
        for name, state in restore("runs_orbax", target).items():
            with self.subTest(name):
                goes_on("runs", name, state)


@pytest.mark.nnx
class NNXTest(parameterized.TestCase):
    def setUp(self):
        self.nnx = neighbour("flax.nnx")
        if not hasattr(self.nnx, "List"):
            self.skipTest("nnx.List came with Flax 0.12")

    @parameterized.parameters(*NNX)
    def test_a_model_and_its_treedef(self, name):
        models = and_from_its_treedef("nnx/models", name)
        if name == "shared":  # a treedef does not know that two nodes are one
            del models[1]
            self.assertIs(models[0].head.w, models[0].layers[0].w)
        for model in models:
            self.assertEqual(frozen_and_free(model), NNX[name])
            self.assertEqual(layout(model), load("nnx/models.json")[name])

    def test_they_match_models_that_are_frozen_now(self):
        stored = load("nnx/models.pickle")
        self.assertCountEqual(stored, NNX)
        for name, model in stored_marks.nnx_models().items():
            with self.subTest(name):
                identical(stored[name], model)

    def test_models_through_orbax(self):
        now = stored_marks.nnx_models()
        states = {name: self.nnx.state(now[name]) for name in ("stock", "list")}
        restored = restore("nnx/models_orbax", {"module": now["module"], **states})
        for name in states:
            restored[name] = self.nnx.merge(self.nnx.graphdef(now[name]), restored[name])
        for name, model in restored.items():
            self.assertEqual(frozen_and_free(model), NNX[name])
            self.assertEqual(layout(model), load("nnx/models.json")[name])

    def test_a_run_goes_on_as_it_did_in_that_release(self):
        restored = restore("nnx/runs_orbax", {"nnx": optimizer("nnx").init(start("nnx"))})
        for state in (*and_from_its_treedef("nnx/runs_states", "nnx"), restored["nnx"]):
            goes_on("nnx/runs", "nnx", state)

    @parameterized.parameters("pickle", "treedef", "orbax")
    def test_an_nnx_optimizer_goes_on(self, source):
        model = load("nnx/optimizer.pickle")["model"]
        its_optimizer = stored_marks.nnx_optimizer(start("nnx"))
        if source == "orbax":
            state = restore("nnx/optimizer_orbax", self.nnx.state(its_optimizer))
        else:
            state = and_from_its_treedef("nnx/optimizer", "state")[source == "treedef"]
        self.assertEqual(layout(state), load("nnx/optimizer.json")["state"])
        self.nnx.update(its_optimizer, state)
        stored_marks.run_in_place(model, its_optimizer, 2)
        has_layout(model, load("nnx/optimizer_later.json")["model"])
        has_layout(self.nnx.state(its_optimizer), load("nnx/optimizer_later.json")["state"])

    def test_a_state_with_moments_for_a_plain_variable(self):
        holds_the_numbers("nnx/defaults", "plain variable", "table")
        goes_on_with_its_buffer_or_without(
            "nnx/defaults", "plain variable", "table", self.nnx.Variable
        )


class TakenApartTest(parameterized.TestCase):
    @parameterized.parameters(name for name in WAYS if name != "bounds")
    def test_rest_and_its_treedef(self, name):
        free, stored = load("halves.pickle")[name]
        rebuilt = load("rest_treedefs.pickle")[name].unflatten(jax.tree.leaves(stored))
        for rest in (stored, rebuilt):
            moved = jds.combine(jax.tree.map(lambda x: x + 0.125, free), rest)
            has_layout(moved, load("vectors.json")[name]["moved"])
            self.assertEqual(frozen_and_free(moved), frozen_and_free(start(WAYS[name][0])))

    @parameterized.parameters(*WAYS)
    def test_unravel(self, name):
        (vector, unravel), expected = load("vectors.pickle")[name], load("vectors.json")[name]
        self.assertEqual(vector.tolist(), expected["vector"])
        self.assertEqual(unravel.names, expected["names"])
        close(unravel.bounds, expected["bounds"])
        has_layout(unravel(vector + 0.125), expected["moved"])


class ObjectsTest(parameterized.TestCase):
    def test_a_constraint_of_the_users(self):
        stored = load("constraint.pickle")
        self.assertEqual(stored, Above(1.0))
        self.assertNotEqual(stored, Above(2.0))
        vector, unravel = jds.ravel({"level": 3.0}, constraints={"level": stored})
        close(vector, [np.log(2)])
        close(unravel(2 * vector)["level"], 5)

    @parameterized.parameters(("custom_jvp", 10, 20), ("custom_vjp", 30, 40))
    @needs_the_same_python
    def test_a_cloudpickled_function_keeps_its_rule(self, name, a, b):
        function, params = load("rules.cloudpickle")[name], {"a": jnp.array(2.0), "b": 3.0}
        self.assertEqual(jds.value_and_grad(function)(params), (6, {"a": a, "b": b}))
        self.assertEqual(jds.grad(function)(jds.freeze(params, "a")), {"a": jds.NoTangent, "b": b})

    @parameterized.product(
        [{"name": name, "precision": "float64"} for name in ("tied", "frozen")]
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
