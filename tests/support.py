"""Classes of every kind that `register` takes, and helpers that several test files share."""

import contextlib
import dataclasses
import os
import pathlib
import re
import subprocess
import sys
import unittest
import warnings
from typing import Any, NamedTuple

import attrs
import equinox as eqx
import flax.struct
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from jax.experimental import sparse

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

ROOT = pathlib.Path(__file__).resolve().parent.parent
MATRICES = ROOT.parent / "shared" / "matrices"

declare = jds.register(tangent="w", structure="index")


@declare
@dataclasses.dataclass(frozen=True)
class Frozen:
    w: Any
    index: Any
    c: Any


@declare
@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    w: Any
    index: Any
    c: Any


@declare
@attrs.define
class Attrs:
    w: Any
    index: Any
    c: Any


class _Init:
    __slots__ = ()

    def __init__(self, w, index, c):
        self.w, self.index, self.c = w, index, c


@declare
class Plain(_Init):
    pass


@declare
class PlainSlots(_Init):
    __slots__ = ("c", "index", "w")


@declare
class Tuple(NamedTuple):
    w: Any
    index: Any
    c: Any


@declare
@jax.tree_util.register_dataclass
@dataclasses.dataclass
class JaxDataclass:
    w: Any
    index: Any
    c: Any


@declare
@flax.struct.dataclass
class Struct:
    w: Any
    index: Any
    c: Any


@declare
class Module(eqx.Module):
    w: Any
    index: Any
    c: Any


@declare
@jax.tree_util.register_pytree_node_class
class Unnamed(_Init):
    def tree_flatten(self):
        return (self.c, self.w, self.index), None

    @classmethod
    def tree_unflatten(cls, _, children):
        c, w, index = children
        return cls(w, index, c)


OURS = (Frozen, Slotted, Attrs, Plain, PlainSlots)
OWN_FLATTEN = (Tuple, JaxDataclass, Struct, Module, Unnamed)
KINDS = OURS + OWN_FLATTEN


@jds.register(tangent=("a", "b"), static="name")
@dataclasses.dataclass(frozen=True)
class Pair:
    a: Any
    b: Any
    name: Any = "pair"


@jds.register_tangent_space(
    zero=lambda x: jnp.zeros_like(x.value),
    retract=lambda x, t: Positive(x.value * jnp.exp(t)),
    local=lambda x, y: jnp.log(y.value / x.value),
)
@dataclasses.dataclass(frozen=True)
class Positive:
    value: Any


def sample(cls):
    return cls(w=jnp.array([1.0, -2.0]), index=jnp.array([1, 0]), c=jnp.array([3.0, 5.0]))


def sample_loss(x):
    return jnp.sum(x.w[x.index] ** 3 * x.c)


SAMPLE_GRADIENT = [15.0, 36.0]

DENSE = np.array([[2.0, 0, 1], [0, 3, 0]], np.float32)
V = np.array([1.0, 2, 3], np.float32)
SPARSE_TYPES = (SparseMatrix, sparse.BCOO, sparse.BCSR)


def sparse_loss(A, v=V):
    return jnp.sum((A @ jnp.asarray(v)) ** 2)


def by_name(classes):
    return [(cls.__name__, cls) for cls in classes]


def close(actual, expected, tol=1e-5):
    assert np.shape(actual) == np.shape(expected), (np.shape(actual), np.shape(expected))
    np.testing.assert_allclose(actual, expected, rtol=tol, atol=tol, equal_nan=False)


def trees_close(actual, expected, tol=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected), (actual, expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert getattr(a, "dtype", None) == getattr(b, "dtype", None)
        if getattr(a, "dtype", None) != jax.float0:
            close(a, b, tol)


def leaves_close(actual, expected, tol=1e-5):
    """Whatever their containers and dtypes are."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        close(np.asarray(a, complex), np.asarray(b, complex), tol)


def bits(leaf):
    if not hasattr(leaf, "dtype"):
        return leaf
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    return str(leaf.dtype), array.shape, array.tobytes()


def identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert [*map(bits, jax.tree.leaves(actual))] == [*map(bits, jax.tree.leaves(expected))]


def x64():
    return (jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64)(True)


@contextlib.contextmanager
def lenient():
    """For solvers of other libraries, which fail JAX's strict checks on plain arrays too."""
    with jax.check_tracer_leaks(False), jax.numpy_rank_promotion("allow"):
        yield


@contextlib.contextmanager
def orbax():
    with lenient(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Orbax's own
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            yield checkpointer


def neighbour(name):
    """NNX, jaxlie and asdex read JAX's internals, so a new JAX can break their import."""
    return pytest.importorskip(name, exc_type=ImportError)


def around_shard_map():
    """JAX's own `grad` of a `shard_map` fails its leak checker, on plain arrays too."""
    return jax.check_tracer_leaks(False)


def mesh(kind="Auto"):
    kinds = (getattr(jax.sharding.AxisType, kind),)
    return jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"), axis_types=kinds)


def using(mesh):
    return (jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh)(mesh)


def operations(function, *args):
    return [str(eqn.primitive) for eqn in jax.make_jaxpr(function)(*args).eqns]


def poisson(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def matrix_file(name):
    if not MATRICES.is_dir():
        raise unittest.SkipTest("the SuiteSparse matrices are not in ../shared/matrices")
    return MATRICES / f"{name}.mtx"


def real_matrix(name):
    return scipy.sparse.csr_array(scipy.io.mmread(matrix_file(name), spmatrix=False))


NIST = ROOT.parent / "shared" / "nist"
NEGATIVE = jds.constraints.between(None, 0)


def gauss2(x, b1, b2, b3, b4, b5, b6, b7, b8):
    peaks = b3 * jnp.exp(-(((x - b4) / b5) ** 2)) + b6 * jnp.exp(-(((x - b7) / b8) ** 2))
    return b1 * jnp.exp(-b2 * x) + peaks


def kirby2(x, b1, b2, b3, b4, b5):
    return (b1 + b2 * x + b3 * x**2) / (1 + b4 * x + b5 * x**2)


def mgh17(x, b1, b2, b3, b4, b5):
    return b1 + b2 * jnp.exp(-x * b4) + b3 * jnp.exp(-x * b5)


REGRESSIONS = {
    "Misra1a": (
        lambda x, b1, b2: b1 * (1 - jnp.exp(-b2 * x)),
        {"b2": jds.constraints.between(0, 1)},
    ),
    "Gauss2": (
        gauss2,
        {"b4": jds.constraints.between(0, 250), "b7": jds.constraints.between(0, 250)},
    ),
    "Kirby2": (kirby2, {"b2": NEGATIVE, "b4": NEGATIVE}),
    "MGH17": (mgh17, {"b1": None, "b3": NEGATIVE}),
}


def certified(name):
    """The two starts, the values and their deviations; then x and y."""
    if not NIST.is_dir():
        raise unittest.SkipTest("NIST's regressions are not in ../shared/nist")
    text = (NIST / f"{name}.dat").read_text()
    y, x = np.loadtxt(text.splitlines()[60:]).T
    return np.loadtxt(re.findall(r"^ +b\d+ =(.*)", text, re.M)).T, x, y


def python(*args, **settings):
    command = [sys.executable, *map(str, args)]
    # The leak checker only slows a whole program down, and some neighbours fail under it.
    env = os.environ | {"JAX_CHECK_TRACER_LEAKS": "0"} | settings
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)


_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: "backend_compile" in event and _compilations.append(event)
)


def compilations(function, *args):
    """How many programs a call compiles."""
    before = len(_compilations)
    jax.block_until_ready(function(*args))
    return len(_compilations) - before
