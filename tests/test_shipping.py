"""A model and its declarations go through `jax.export`, to a worker, and through a reload."""

import dataclasses
import functools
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
import optax
import pytest
import shipped
from support import ROOT, close, identical, python

import jax_diffspec as jds
from jax_diffspec.constraints import only, positive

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


@pytest.mark.slow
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


def look_up(table):
    return jnp.sum(table[jnp.array([2, 0, 2])] ** 2)


def add_a_gradient(rows, table):
    return rows + jds.grad(look_up, rows=True)(table)


def check_rows(stored):
    table = jnp.arange(4.0)
    rows = jax.export.deserialize(stored).call(jds.Rows([3], jnp.ones(1), (4,)), table)
    identical(rows.todense(), jax.grad(look_up)(table).at[3].add(1))
    with pytest.raises(TypeError, match=r"does not accept dtypes .*key<"):
        jax.tree.map(lambda leaf: 2 * leaf, rows)


def exported_rows():
    return serialized(add_a_gradient, jds.Rows([1], jnp.zeros(1), (4,)), jnp.ones(4))


def test_the_seal_leaves_no_class_of_ours_in_a_pickle_of_keys():
    keys, _ = jax.tree.leaves(jds.Rows([1], jnp.zeros(1), (4,)))
    assert b"jax_diffspec" not in pickle.dumps(keys)


@functools.cache
def allow_the_states_of_optax():
    """The export of an unwrapped optimizer needs this too."""
    for cls in (optax.TraceState, optax.EmptyState):
        jax.export.register_namedtuple_serialization(cls, serialized_name=cls.__name__)


SGD = optax.sgd(0.1, momentum=0.9)
POSITIVE = jds.wrap_optimizer(SGD, constraints={"w": only(slice(2), positive)})
MASKED = jds.wrap_optimizer(SGD, constraints={"w": only(slice(2))})
NAMED = jds.wrap_optimizer(optax.named_chain(("sgd", SGD)), constraints={"w": only(slice(2))})
BARE = jds.wrap_optimizer(optax.trace(0.9), constraints={"w": only(slice(2))})
OPTIMIZERS = [POSITIVE, MASKED, NAMED, BARE]


def first_runs():
    allow_the_states_of_optax()
    params = {"w": jnp.ones(3)}
    return [(params, optimizer.init(params)) for optimizer in OPTIMIZERS]


def one_step_each(runs):
    stepped = []
    for optimizer, (params, state) in zip(OPTIMIZERS, runs, strict=True):
        updates, state = optimizer.update({"w": jnp.ones(3)}, state, params)
        stepped.append((jds.apply_updates(params, updates), state))
    return stepped


def check_states(stored):
    runs = first_runs()
    step = jax.export.deserialize(stored).call
    stepped = step(step(runs))
    assert jax.tree.structure(stepped) == jax.tree.structure(runs)
    first = jnp.exp(-0.1)  # The gradient for a logarithm is scaled by the value.
    ends = [first * jnp.exp(-0.1 * (0.9 + first)), 0.71, 0.71, 3.9]
    for (params, _), end in zip(stepped, ends, strict=True):
        close(params["w"], [end, end, 1])

    params, state = stepped[1]
    dense = jds.wrap_optimizer(SGD)
    with pytest.raises(ValueError, match=r"which entries only chose.*made_by="):
        jds.transfer_state(dense, state, params, params)
    state = jds.transfer_state(dense, state, params, params, made_by=MASKED)
    close(state[0].trace["w"], [1.9, 1.9, 0])


@pytest.mark.slow
def test_rows_and_states_with_constraints_are_exported_to_a_second_process(tmp_path):
    files = tmp_path / "rows", tmp_path / "states"
    files[0].write_bytes(exported_rows())
    files[1].write_bytes(serialized(one_step_each, first_runs()))
    code = """
import pathlib, sys, jax.export, test_shipping
rows, states = (bytearray(pathlib.Path(name).read_bytes()) for name in sys.argv[1:])
test_shipping.allow_the_states_of_optax()
try:
    jax.export.deserialize(states)
except ValueError as error:
    print(error)
test_shipping.check_rows(rows)
test_shipping.check_states(states)
"""
    done = python("-c", code, *files, PYTHONPATH=f"{ROOT}{os.pathsep}{ROOT / 'tests'}")
    assert "first call optimizer.init" in done.stdout, done.stderr
    assert done.returncode == 0, done.stderr


def test_an_exported_function_refuses_a_state_for_other_entries():
    params, state = first_runs()[1]
    function = jax.export.deserialize(serialized(lambda state: state, state))
    identical(function.call(state), state)
    other = jds.wrap_optimizer(SGD, constraints={"w": only(slice(1, 3))})
    with pytest.raises(ValueError, match="same pytree structure"):
        function.call(other.init(params))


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


@pytest.mark.slow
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
