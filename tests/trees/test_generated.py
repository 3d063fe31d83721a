"""Generated trees. Each comes with its own record of which leaves are tangent: the oracle."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import KINDS, Pair, bits, close, trees_close

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

Point = collections.namedtuple("Point", "x y")
quick = settings(
    max_examples=10,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=HealthCheck,
)


class Recipe(NamedTuple):
    buffers: list  # the tangent buffers
    build: Callable[[Any], Any]  # the tree, from an iterator over such buffers
    pick: Callable[[Any], list]  # what a tree of this form holds in their places


def tangent(value):
    return Recipe([value], next, lambda tree: [tree])


def constant(value):
    return Recipe([], lambda _: value, lambda _: [])


def fixed(recipe):
    return constant(recipe.build(iter(recipe.buffers)))


def node(make, get, *children):
    return Recipe(
        [buffer for child in children for buffer in child.buffers],
        lambda buffers: make(*(child.build(buffers) for child in children)),
        lambda tree: [x for c, part in zip(children, get(tree), strict=True) for x in c.pick(part)],
    )


@jds.register
@dataclasses.dataclass(frozen=True)
class Open:
    w: Any
    index: Any = jds.field("structure")
    c: Any = jds.field("constant")


class Marked(eqx.Module):
    w: Any
    index: Any = jds.field("structure")
    c: Any = jds.field("constant")


class Heir(Marked):
    pass


FORMS = [
    (lambda a, b: [a, b], tuple, "0"),
    (lambda a, b: (a, b), tuple, "0"),
    (Point, tuple, "x"),
    (lambda a, b: {"z": a, "a": b}, lambda tree: (tree["z"], tree["a"]), "z"),
]
# Ways to choose all that is under the field `name`.
SELECTORS = [
    lambda name: name,
    lambda name: f"{name}*.**",
    lambda name: ["**", "!*", name],
    lambda name: lambda path, leaf: path.split(".")[0] == name,
]


def container(form, selector, a, b):
    make, get, name = form
    if selector is None or not a.buffers:
        return node(make, get, a, b)
    return node(lambda *two: jds.freeze(make(*two), selector(name)), get, fixed(a), b)


def containers(children, selectors=(None,)):
    return st.builds(
        container, st.sampled_from(FORMS), st.sampled_from(selectors), children, children
    )


def instance(cls, frozen, w, index, c):
    w = node(lambda x: [x], tuple, w)  # a bare integer in a tangent field is refused

    def make(w, index, c):
        return jds.freeze(cls(w, index, c)) if frozen else cls(w, index, c)

    return node(
        make, lambda x: (x.w, x.index, x.c), fixed(w) if frozen else w, fixed(index), fixed(c)
    )


def matrix(data):
    A = SparseMatrix(data, [[0, 1], [1, 0]], (2, 2))
    return node(A.with_data, lambda A: [A.data], tangent(A.data))


numbers = st.integers(-8, 8).map(lambda n: n / 4)
vectors = st.lists(numbers, min_size=2, max_size=2).map(lambda x: np.array(x, np.float32))
floats = st.one_of(numbers, vectors, vectors.map(jnp.asarray)).map(tangent)
others = st.sampled_from(
    [None, 3, True, np.int32(16777217), np.arange(2, dtype=np.uint8), jax.random.key(0)]
).map(constant)
trees = st.recursive(
    floats | others | vectors.map(matrix),
    lambda children: (
        containers(children, [None, *SELECTORS])
        | st.builds(
            instance,
            st.sampled_from([*KINDS, Open, Marked, Heir]),
            st.booleans(),
            children,
            children,
            children,
        )
    ),
    max_leaves=8,
)
mixed = st.builds(lambda *two: node(Pair, lambda p: (p.a, p.b), *two), floats, containers(trees))
plain = containers(st.recursive(floats | others, containers, max_leaves=3))


def function(tree):
    """It reads every float in the tree, whatever its role, and mixes them all."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    x = jnp.concatenate([jnp.zeros(1), *(y.ravel() for y in leaves if y.dtype == jnp.float32)])
    return jnp.sin(jnp.stack([x @ jnp.cos(jnp.arange(x.size) + 0.0), x @ x / 8]))


def scalar(tree):
    return function(tree).sum()


def all_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        close(a, b, 1e-4)


class GeneratedTest(parameterized.TestCase):
    @quick
    @given(mixed)
    def test_each_transform_equals_jax_on_the_bare_buffers(self, recipe):
        def ours(tree):
            g, pick = jds.value_and_grad(scalar)(tree)[1], recipe.pick
            y, pullback = jds.vjp(function, tree)
            hessian = [block for row in pick(jds.hessian(scalar)(tree)) for block in pick(row)]
            jacobians = pick(jds.jacfwd(function)(tree)) + pick(jds.jacrev(function)(tree))
            pushed = jds.jvp(function, (tree,), (g,))[1], jds.linearize(function, tree)[1](g)
            adjoint = y @ pushed[0], jds.tree.vdot(pullback(y)[0], g)
            return [*pick(g), *pick(pullback(y)[0]), *jacobians, *hessian, *pushed], adjoint

        def bare(buffers):
            def f(buffers):
                return function(recipe.build(iter(buffers)))

            g, (y, pullback) = jax.grad(lambda b: f(b).sum())(buffers), jax.vjp(f, buffers)
            hessian = jax.tree.leaves(jax.hessian(lambda b: f(b).sum())(buffers))
            pushed = jax.jvp(f, (buffers,), (g,))[1]
            return [*g, *pullback(y)[0], *jax.jacfwd(f)(buffers) * 2, *hessian, pushed, pushed]

        results, adjoint = jax.jit(ours)(recipe.build(iter(recipe.buffers)))
        all_close(results, jax.jit(bare)(recipe.buffers))
        close(*adjoint, 1e-4)

    @settings(quick, max_examples=300)
    @given(mixed)
    def test_the_tangent_buffers_are_the_recipes(self, recipe):
        marked = [jnp.full(np.shape(x), n + 10.0) for n, x in enumerate(recipe.buffers)]
        tree = recipe.build(iter(marked))
        expected = [float(x) for buffer in marked for x in buffer.ravel()]
        self.assertCountEqual(jds.ravel(tree)[0].tolist(), expected)
        self.assertEmpty(jds.split(jds.freeze(tree))[0])
        refrozen = jds.unfreeze(jds.freeze(jds.unfreeze(tree, True), "**"), *jds.split(tree)[0])
        self.assertCountEqual(jds.ravel(refrozen)[0].tolist(), expected)

    @quick
    @given(mixed)
    def test_jit_changes_nothing(self, recipe):
        tree, gradient = recipe.build(iter(recipe.buffers)), jds.grad(jax.jit(scalar))
        eager, jitted = gradient(tree), jax.jit(gradient)(tree)
        self.assertEqual(jax.tree.structure(eager), jax.tree.structure(jitted))
        all_close(recipe.pick(eager), recipe.pick(jitted))

    @quick
    @given(mixed)
    def test_updates_leave_other_buffers_bit_identical(self, recipe):
        optimizer = jds.wrap_optimizer(optax.adamw(0.1, weight_decay=1.0))

        @jax.jit
        def step(tree):
            updates, _ = optimizer.update(jds.grad(scalar)(tree), optimizer.init(tree), tree)
            return jds.apply_updates(tree, updates), jax.tree.map(lambda p, u: p + u, tree, updates)

        for moved in step(recipe.build(iter(recipe.buffers))):
            expected = jax.jit(lambda tree: tree)(recipe.build(iter(recipe.pick(moved))))
            self.assertEqual(*([*map(bits, jax.tree.leaves(t))] for t in (moved, expected)))

    @quick
    @given(plain)
    def test_plain_trees_give_jaxs_results_and_errors(self, recipe):
        tree = recipe.build(iter(recipe.buffers))
        f = jax.jit(function)
        for call in [
            lambda lib: lib.grad(jax.jit(scalar), allow_int=True)(tree),
            lambda lib: lib.vjp(f, tree)[1](jnp.ones(2)),
            lambda lib: lib.vjp(f, tree)[1](jnp.ones(3)),
            lambda lib: lib.grad(f, allow_int=True)(tree),
            lambda lib: lib.jvp(f, (tree,), ([tree],)),
        ]:
            try:
                expected = call(jax)
            except (TypeError, ValueError) as error:
                self.assertRaises(type(error), call, jds)
            else:
                trees_close(call(jds), expected)
