"""A model and its declarations go through `jax.export`, to a worker, and through a reload."""

import dataclasses
import importlib
import os
import pickle
import sys
from typing import NamedTuple

import cloudpickle
import equinox as eqx
import jax
import jax.export
import jax.numpy as jnp
import joblib
import pytest
import shipped
from support import ROOT, identical, python

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax

TRAINED = [
    "A.data",
    "by number.0",
    "calibrated.weight",
    "calibrated.gain",
    *(f"free.{number}.weight" for number in range(4)),
    "pair.1",
]


def serialized(function, *args):
    return jax.export.export(jax.jit(function))(*args).serialize()


def check_gradient(gradient):
    buffers = jds.split(shipped.model())[0]
    assert list(buffers) == TRAINED
    identical(jds.split(gradient)[0], {path: 2 * value for path, value in buffers.items()})
    assert jax.tree.structure(gradient) == jax.tree.structure(jds.zero_tangent(shipped.model()))


def test_an_exported_gradient_runs_in_a_second_process(tmp_path):
    stored = tmp_path / "function"
    stored.write_bytes(serialized(jds.grad(shipped.loss), shipped.model()))
    code = """
import pathlib, sys, jax.export, shipped, test_shipping
stored = pathlib.Path(sys.argv[1])
try:
    jax.export.deserialize(bytearray(stored.read_bytes()))
except ValueError as error:
    print(error)
model = shipped.model()
gradient = jax.export.deserialize(bytearray(stored.read_bytes())).call(model)
test_shipping.check_gradient(gradient)
"""
    done = python("-c", code, stored, PYTHONPATH=f"{ROOT}{os.pathsep}{ROOT / 'tests'}")
    assert "first load or freeze a tree with these marks" in done.stdout, done.stderr
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("cls", [shipped.Layer, shipped.Module, shipped.Struct])
@pytest.mark.parametrize("mark", [lambda node: node, jds.freeze])
def test_static_data_that_cannot_be_stored_names_its_field(cls, mark):
    node = mark(cls(jnp.ones(1), jnp.ones(1), (1, lambda x: x)))
    with pytest.raises(TypeError, match=r"static field 'options' of .* holds <function"):
        serialized(lambda node: node.weight, node)


def test_rows_are_exported_as_their_two_arrays():
    gradient = jds.grad(lambda table: table[jnp.array([2, 2])].sum(), rows=True)
    with pytest.raises(TypeError, match=r"Pass rows\.indices and rows\.values"):
        serialized(gradient, jnp.ones(3))
    stored = serialized(
        lambda table: (gradient(table).indices, gradient(table).values), jnp.ones(3)
    )
    rows = jds.Rows(*jax.export.deserialize(stored).call(jnp.ones(3)), shape=(3,))
    assert rows.todense().tolist() == [0, 0, 2]


def local_classes():
    """A worker cannot import these, so it gets them by value."""

    @jds.register
    @dataclasses.dataclass(frozen=True)
    class Spring:
        stiffness: float
        mass: float = jds.field("constant")
        name: str = jds.field("static", default="spring")

    @jds.register(constant="gravity")
    class Pendulum(NamedTuple):
        length: float
        gravity: float

    @jds.register_tangent_space(zero=lambda x: 0.0, retract=lambda x, t: Log(x.value * jnp.exp(t)))
    class Log:
        def __init__(self, value):
            self.value = value

    return Spring, Pendulum, Log


def test_a_frozen_model_and_its_gradient_go_to_a_worker_and_back():
    Spring, Pendulum, Log = local_classes()

    def energy(model):
        return sum(leaf**2 for leaf in jax.tree.leaves(model))

    def work(model):
        made_there = jds.split(Spring(1.0, 2.0))[0]
        return list(made_there), jax.jit(jds.grad(energy))(model)

    model = [Spring(1.0, 2.0), jds.freeze(Spring(3.0, 4.0)), Pendulum(5.0, 6.0), Log(2.0)]
    [(paths, gradient)] = joblib.Parallel(n_jobs=2)([joblib.delayed(work)(model)])
    joblib.externals.loky.get_reusable_executor().shutdown()
    assert paths == ["stiffness"]
    assert jds.split(gradient)[0] == {"0.stiffness": 2, "2.length": 10, "3": 8}
    assert type(gradient[1]) is type(model[1])


def test_a_class_that_comes_back_is_not_declared_again():
    Spring, _, _ = local_classes()
    traces = []
    mass = jax.jit(lambda spring: traces.append(spring) or spring.mass)
    mass(Spring(1.0, 2.0))
    mass(pickle.loads(cloudpickle.dumps(Spring(1.0, 2.0))))
    assert len(traces) == 1


@pytest.mark.parametrize(
    "source",
    [
        "class Edited(equinox.Module):\n w: float\n g: float = jds.field({role!r})",
        "@jds.register({role}='g')\n@dataclasses.dataclass\nclass Edited:\n w: float\n g: float",
    ],
    ids=["field", "keyword"],
)
def test_a_reload_that_changes_the_old_class_in_place(source, tmp_path, monkeypatch):
    from IPython.extensions.autoreload import superreload

    def write(role):
        imports = "import dataclasses, equinox, jax, jax_diffspec as jds\n"
        (tmp_path / "edited.py").write_text(imports + source.format(role=role))

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    write("structure")
    module = importlib.import_module("edited")
    old_class = module.Edited
    assert jds.explain(old_class(1.0, 2.0))[1].role == "structure"
    write("constant")
    superreload(module)
    assert jds.explain(old_class(1.0, 2.0))[1].role == "constant"


def test_the_unmarked_layers_of_a_frozen_equinox_model_are_exported_too():
    def total(layers):
        return layers[1](layers[0](jnp.ones(2))).sum()

    layers = jds.freeze([eqx.nn.LayerNorm(2), eqx.nn.RMSNorm(2)], "0")
    restored = jax.export.deserialize(serialized(jds.grad(total), layers))
    identical(restored.call(layers), jax.jit(jds.grad(total))(layers))
