"""A pickle names only modules that will not move, whatever release wrote the object before."""

import inspect
import io
import pickle
import typing

import cloudpickle
import jax
import jax.numpy as jnp
import optax
import pytest
from support import ROOT

import jax_diffspec as jds
from jax_diffspec import constraints as c
from jax_diffspec import fit, sparse
from jax_diffspec.fit import least_squares

FIXED = {
    "jax_diffspec",
    *(f"jax_diffspec.{x}" for x in ("constraints", "tree", "sparse", "fit", "_pickled", "_stored")),
}
RELEASED = ROOT / "tests" / "released"
PUBLIC = {
    f"{module.__name__}.{name}": thing
    for module in (jds, jds.tree, c, sparse, fit)
    for name in module.__all__
    if inspect.isclass(thing := getattr(module, name)) or inspect.isfunction(thing)
}


def modules_named(data):
    found = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            return super().find_class(module, name)

    Watcher(io.BytesIO(data)).load()
    return {module for module in found if module.startswith("jax_diffspec")}


@pytest.mark.parametrize(
    "path", [*RELEASED.glob("0.[345].0/*.pickle")], ids=lambda x: f"{x.parent.name}/{x.stem}"
)
def test_what_a_release_stored_is_stored_again(path):
    assert modules_named(pickle.dumps(pickle.loads(path.read_bytes()))) <= FIXED


def test_what_is_new():
    params = {"a": 1.0, "d": 2.0, "f": jnp.ones(2) / 2, "g": jnp.arange(2.0)}
    within = {"a": c.positive, "d": c.derived(lambda p: 2 * p["a"]), "**.g": c.only(0)}
    optimizer = jds.wrap_optimizer(optax.adam(0.1), constraints=within)
    step = optimizer.update(params, optimizer.init(params), params)
    sets = {"**.f": c.simplex, "**.g": c.ordered}
    things = [
        step,
        optimizer,
        jds.mask(params),
        jds.ravel(params, constraints=sets, bounds="all"),
        dict(jds.freeze({(1, 2): 1.0})),
        least_squares(lambda p: p - jnp.arange(3.0), 0.0, allow_float32=True),
    ]
    modules = modules_named(cloudpickle.dumps(things))
    modules |= modules_named(pickle.dumps(jax.tree.structure(step)))
    assert "jax_diffspec._pickled" in modules and modules <= FIXED


@pytest.mark.every_jax
@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_shows_its_source_and_its_types_and_is_pickled_as_it_is_imported(name):
    thing = PUBLIC[name]
    module, source = name.rpartition(".")[0], inspect.getsource(thing)
    assert f"{'class' if inspect.isclass(thing) else 'def'} {thing.__name__}" in source
    assert typing.get_type_hints(thing).keys() >= inspect.get_annotations(thing).keys()
    assert thing.__module__ == module
    for protocol in (2, pickle.HIGHEST_PROTOCOL):
        for data in (pickle.dumps(thing, protocol), cloudpickle.dumps(thing, protocol)):
            assert modules_named(data) == {module}
            assert pickle.loads(data) is thing


def test_a_layout_with_an_empty_place_for_marks_opens_as_todays():
    stored = b"cjax_diffspec._pickled\nLayout\n((Vdata\nVindices\nt(Vshape\nt(ttR."
    _, (layout, _) = jax.tree.structure(sparse.eye(2)).node_data()
    assert pickle.loads(stored) == layout == (("data", "indices"), ("shape",))
