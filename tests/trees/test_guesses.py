"""No result depends on a probe, on a limit of a search, or on an earlier call."""

import dataclasses
import logging
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Positive, close, x64

import jax_diffspec as jds
from jax_diffspec.constraints import Constraint, unit_norm

pytestmark = pytest.mark.every_jax


def with_constructor(convert):
    @jds.register(tangent="x")
    @jax.tree_util.register_pytree_node_class
    class Converted:
        def __init__(self, x):
            self.x = x

        def tree_flatten(self):
            return (self.x,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            (x,) = children
            return cls(jax.tree.map(lambda a: convert(a) if isinstance(a, jax.Array) else a, x))

    return Converted


def steep(node):
    return 100 * sum(map(jnp.sum, jax.tree.leaves(node)))


@pytest.mark.parametrize("around", [lambda f: f, jax.jit])
@pytest.mark.parametrize("held", [jnp.ones(2), 1.0, {"inner": jnp.ones(2)}])
def test_an_unflatten_that_changes_only_large_values(held, around):
    node = with_constructor(lambda x: jnp.clip(x, -20, 20))(held)
    with pytest.raises(TypeError, match="unflatten changes the values in 'x'"):
        around(jds.grad(steep))(node)


def test_an_unflatten_that_changes_only_concrete_values():
    def clip_if_large(x):
        return x if isinstance(x, jax.core.Tracer) or x.max() < 20 else jnp.clip(x, -20, 20)

    with pytest.raises(TypeError, match="argument 0 at 'x' was changed by the unflatten"):
        jds.grad(steep)(with_constructor(clip_if_large)(jnp.ones(2)))


@pytest.mark.parametrize("copy", [jnp.array, jnp.atleast_1d, lambda x: x.astype("float32")])
def test_an_unflatten_that_copies(copy):
    close(jds.grad(steep)(with_constructor(copy)(jnp.ones(2))).x, [100, 100])


def test_an_edit_of_what_a_tangent_function_reads():
    settings = types.SimpleNamespace(trains=["a", "b"])
    Model = dataclasses.make_dataclass("Model", ["a", "b"])
    jds.register(Model, tangent=lambda _: settings.trains)
    slope = jds.grad(lambda model: model.a * model.b)
    assert slope(Model(3.0, 2.0)).b == 3
    settings.trains.remove("b")
    assert slope(Model(3.0, 2.0)).b is jds.NoTangent


def test_an_edit_of_the_names_in_a_flattens_static_data():
    class Named:
        def __init__(self, names, values):
            self.names, self.values = names, values

    def flatten(node):
        keys = map(jax.tree_util.DictKey, node.names)
        return list(zip(keys, node.values, strict=True)), node.names

    jax.tree_util.register_pytree_with_keys(Named, flatten, Named)
    node = Named(["a", "b"], [1.0, 2.0])
    assert jds.split(node)[0] == {"a": 1, "b": 2}
    node.names.reverse()
    assert jds.split(node)[0] == {"b": 1, "a": 2}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Indexed:
    x: Any
    index: Any = dataclasses.field(metadata={"static": True})


def test_static_data_that_are_only_equal_to_an_earlier_trees():
    slope = jds.grad(lambda node: node.x.value * jnp.array([1.0, 10.0])[node.index].sum())
    assert [slope(Indexed(Positive(1.0), index)).x for index in (1, True)] == [10, 11]
    free = [jds.partition(Indexed(1.0, index))[0] for index in (1, True)]
    assert [type(node.index) for node in free] == [int, bool]
    assert [list(jds.split({key: 1.0})[0]) for key in (1, True)] == [["1"], ["True"]]


def test_floats_deep_inside_an_object_that_is_no_pytree():
    nested = jnp.ones(2)
    for _ in range(9):
        nested = types.SimpleNamespace(inner=nested)
    with pytest.raises(TypeError, match=r"at 'deep' holds .* not a pytree"):
        jds.grad(lambda tree: tree["x"])({"x": 1.0, "deep": nested})


def test_a_logger_is_a_constant_whatever_the_program_has_logged():
    logger = logging.Logger("fits")
    logger.last_value = jnp.ones(2)
    assert jds.grad(lambda tree: tree["x"])({"x": 1.0, "log": logger})["x"] == 1


class Delays(Constraint):
    """Increasing times, of the order of a nanosecond."""

    def to_free(self, value):
        return jnp.log(jnp.diff(value / 1e-9, prepend=0.0))

    def from_free(self, free):
        return 1e-9 * jnp.cumsum(jnp.exp(free))


def test_standard_errors_under_a_users_constraint_in_small_units():
    vector, unravel = jds.ravel({"t": jnp.array([1e-9, 2e-9, 3e-9])}, constraints={"t": Delays()})
    close(1e9 * unravel.standard_errors(vector, np.eye(3))["t"], np.sqrt([1, 2, 3]))


def test_idle_directions_of_coordinates_with_very_different_lengths():
    with x64():
        _, unravel = jds.ravel(jnp.eye(2), constraints={"**": unit_norm})
        idle = unravel.linearize(np.array([1e-9, 0, 0, 1e-9]) * [1, 1, 1, 1e6]).idle
    close(idle.T @ idle, np.diag([1.0, 0, 0, 1]))
