import collections
import dataclasses
import functools
import inspect
import types
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import PartitionSpec as P
from support import (
    DENSE,
    SAMPLE_GRADIENT,
    SPARSE_TYPES,
    Frozen,
    Pair,
    V,
    by_name,
    close,
    identical,
    mesh,
    operations,
    sample,
    sample_loss,
    sparse_loss,
    trees_close,
    x64,
)

import jax_diffspec as jds
from jax_diffspec import NoTangent
from jax_diffspec.sparse import SparseMatrix

pytestmark = pytest.mark.every_jax

JACOBIANS = ("jacfwd", "jacrev", "jacobian")
HESSIAN = [[2, 6, 0], [6, 18, 0], [0, 0, 8]]
MASK = DENSE != 0


class SparseTest(parameterized.TestCase):
    @parameterized.named_parameters(by_name(SPARSE_TYPES))
    @pytest.mark.slow
    def test_gradient(self, cls):
        A = cls.fromdense(DENSE)
        kept = jds.grad(sparse_loss, keep_structure=True)
        for gradient in (kept, jax.jit(kept)):
            close(gradient(A).data, [10, 30, 24])
            identical(gradient(A).indices, A.indices)
        each = jax.vmap(kept, (None, 0))(A, jnp.stack([V, 2 * V]))
        close(each.data, [[10, 30, 24], [40, 120, 96]])
        close(each.todense()[1], [[40, 0, 120], [0, 96, 0]])

    @parameterized.named_parameters(by_name(SPARSE_TYPES))
    def test_hessian(self, cls):
        A = cls.fromdense(DENSE)
        nested = jds.jacfwd(jds.grad(sparse_loss)), jds.jacrev(jds.jacfwd(sparse_loss))
        for hessian in (jds.hessian(sparse_loss), jax.jit(jds.hessian(sparse_loss)), *nested):
            close(hessian(A).data.data, HESSIAN)

    def test_hessian_as_a_dense_array(self):
        H = jds.hessian(sparse_loss, keep_structure=True)(SparseMatrix.fromdense(DENSE))
        close(
            H.todense(), np.asarray(jax.hessian(sparse_loss)(DENSE)) * np.multiply.outer(MASK, MASK)
        )

    @parameterized.product(cls=SPARSE_TYPES, name=JACOBIANS[:2])
    def test_jacobian_of_a_dict(self, cls, name):
        def f(A):
            return {"y": A @ jnp.asarray(V), "loss": sparse_loss(A), "steps": 3}

        J = getattr(jds, name)(f, keep_structure=True)(cls.fromdense(DENSE))
        close(J["y"].todense(), np.asarray(jax.jacfwd(lambda D: D @ V)(DENSE)) * MASK)
        close(J["loss"].data, [10, 30, 24])
        self.assertIs(J["steps"], NoTangent)

    @parameterized.product(cls=SPARSE_TYPES, name=JACOBIANS[:2])
    def test_jacobian_of_a_sparse_output(self, cls, name):
        A = cls.fromdense(DENSE)

        def f(t):
            return jds.tree.map(lambda data: data * t[0] + t[3] ** 2, A)

        t = jnp.arange(4.0)
        J = getattr(jds, name)(f, keep_structure=True)(t)
        close(J.todense(), jax.jacfwd(lambda t: (DENSE * t[0] + t[3] ** 2) * (1.0 * MASK))(t))

    def test_jacobian_from_sparse_to_sparse(self):
        A = SparseMatrix.fromdense(DENSE)
        for name in JACOBIANS:
            J = getattr(jds, name)(lambda A: A.with_data(A.data**2))(A)
            close(J.data.data, np.diag(2 * A.data))
            self.assertEqual((J.indices, J.data.indices), (NoTangent, NoTangent))

    def test_no_entries(self):
        A = SparseMatrix.fromdense(np.zeros((2, 3), np.float32))
        self.assertEqual(jds.grad(sparse_loss)(A).data.shape, (0,))
        self.assertEqual(jds.hessian(sparse_loss)(A).data.data.shape, (0, 0))

    def test_a_derivative_is_an_argument_and_an_output(self):
        A = SparseMatrix.fromdense(DENSE)
        g = jds.grad(sparse_loss)(A)
        product = np.array(HESSIAN) @ np.asarray(g.data)
        close(jds.jvp(jds.grad(sparse_loss), (A,), (g,))[1].data, product)
        close(jds.grad(lambda A: jds.tree.norm(jds.grad(sparse_loss)(A)) ** 2)(A).data, 2 * product)
        close(jds.grad(lambda g: g.data.sum())(g).data, [1, 1, 1])


class ArgumentsTest(parameterized.TestCase):
    @parameterized.product(
        name=("grad", "value_and_grad", "hessian", *JACOBIANS),
        argnums=(0, -1, (0,), (1, 0), (0, 2, -1), [1, 3]),
    )
    @pytest.mark.slow
    def test_argnums_and_keywords(self, name, argnums):
        def bare(a, b, empty, c, *, power):
            return jnp.sum(a**power * b * jnp.sin(c)) + len(empty)

        def wrapped(a, b, empty, c, *, power):
            return bare(a.w, b.w, empty, c.w, power=power)

        arrays = [jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0]), {}, jnp.array([5.0, 6.0])]
        boxed = [x if isinstance(x, dict) else Frozen(x, None, 1) for x in arrays]
        actual = getattr(jds, name)(wrapped, argnums)(*boxed, power=3)
        expected = getattr(jax, name)(bare, argnums)(*arrays, power=3)

        def unbox(tree):
            def is_box(x):
                return isinstance(x, Frozen)

            return jax.tree.map(lambda x: unbox(x.w) if is_box(x) else x, tree, is_leaf=is_box)

        trees_close(unbox(actual), expected)

    def test_a_repeated_argnum_is_refused(self):
        with self.assertRaisesRegex(TypeError, "with a repeat"):
            jds.grad(sample_loss, (0, -1))(sample(Frozen))

    @parameterized.parameters("grad", "jacfwd", "jacrev")
    def test_holomorphic(self, name):
        g = getattr(jds, name)(lambda p: p.a**2, holomorphic=True)(Pair(1 + 2j, None))
        close(g.a, 2 + 4j)

    def test_each_buffer_keeps_its_dtype(self):
        with x64():
            dtypes = (jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64)
            x = Pair([jnp.full(2, 3, dtype) for dtype in dtypes], 3.0)
            g = jds.grad(lambda x: sum(jnp.sum(abs(a) ** 2).astype(float) for a in [*x.a, x.b]))(x)
            identical(g.a, [2 * a for a in x.a])
            close(g.b, 6.0)

    def test_constants_arrive_as_the_same_objects(self):
        x = {"model": Frozen(jnp.ones(2), np.array([1, 0]), np.array(3)), "f": jnp.sin, "s": "on"}

        def f(y):
            self.assertIs(y["model"].c, x["model"].c)
            self.assertIs(y["model"].index, x["model"].index)
            return y["f"](y["model"].w).sum() * jnp.ones(y["model"].c).sum()

        for name in ("grad", *JACOBIANS):
            g = getattr(jds, name)(f)(x)
            close(g["model"].w, np.full(2, 3 * np.cos(1)))
            self.assertEqual([g["f"], g["s"]], [NoTangent] * 2)

    def test_other_arguments_are_never_flattened(self):
        cls = type("Touchy", (), {})
        jax.tree_util.register_pytree_node(cls, lambda _: self.fail("flattened"), lambda *_: None)
        for x in (sample(Frozen), 1.0):
            g = jds.grad(lambda x, a, b: jnp.sum(getattr(x, "w", x)))(x, cls(), b=cls())
            self.assertEqual(jax.tree.leaves(g)[0].min(), 1.0)

    @parameterized.parameters("grad", "hessian", *JACOBIANS)
    def test_aux_may_hold_anything(self, name):
        token = object()

        def f(x):
            return sample_loss(x), ("text", token, x, types.SimpleNamespace(twice=2 * x.w))

        x = sample(Frozen)
        _, aux = getattr(jds, name)(f, has_aux=True)(x)
        self.assertEqual(aux[:2], ("text", token))
        identical((aux[2], aux[3].twice), (x, 2 * x.w))

    def test_a_tracer_in_aux_is_found_at_any_depth(self):
        def nested(value):
            for _ in range(40):
                value = types.SimpleNamespace(inner=[value])
            return value

        loop = types.SimpleNamespace()
        loop.itself = loop
        _, (aux, same) = jds.grad(lambda x: (x, (nested(2 * x), loop)), has_aux=True)(1.0)
        self.assertIs(same, loop)
        self.assertEqual(aux, nested(2.0))
        with self.assertRaisesRegex(TypeError, "a deque holds traced values"):
            jds.grad(lambda x: (x, collections.deque([x])), has_aux=True)(1.0)

    @parameterized.parameters("grad", "hessian", *JACOBIANS)
    def test_nothing_left_to_differentiate(self, name):
        g = getattr(jds, name)(sample_loss)(jds.freeze(sample(Frozen)))
        self.assertIs(g.w, NoTangent)

    def test_a_constructor_that_checks_and_transforms(self):
        @dataclasses.dataclass
        class Positive:
            w: jax.Array
            n: int

            def __post_init__(self):
                if self.w.shape != (2,):
                    raise ValueError("wrong shape")
                self.w, self.n = 2 * jnp.abs(self.w), jnp.asarray(self.n)

        x = jds.register(Positive, tangent="w")(jnp.array([1.0, -2.0]), 1)

        def f(x):
            return -jnp.sum(x.w**2)

        for name in ("grad", *JACOBIANS):
            close(getattr(jds, name)(f)(x).w, [-4, -8])
        close(jds.hessian(f)(x).w.w, -2 * np.eye(2))
        close(jds.jacrev(lambda x: -x.w)(x).w, -np.eye(2))
        (g,) = jds.vjp(f, x)[1](1.0)
        close(jds.jvp(f, (x,), (g,))[1], 80.0)
        close(jds.linearize(f, x)[1](g), 80.0)


class DropInTest(parameterized.TestCase):
    @parameterized.parameters("grad", "value_and_grad", "hessian", *JACOBIANS)
    def test_signature_is_jaxs(self, name):
        def positional(function):
            parameters = inspect.signature(function).parameters.values()
            return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

        self.assertEqual(positional(getattr(jds, name)), positional(getattr(jax, name)))

    def test_integers(self):
        x = {"w": 2.0, "n": 3}

        def f(x):
            return x["w"] * x["n"]

        self.assertIs(jds.grad(f)(x)["n"], NoTangent)
        trees_close(jds.grad(f, allow_int=True)(x), jax.grad(f, allow_int=True)(x))
        trees_close(jds.jacfwd(lambda w: (w, 1))(1.0), jax.jacfwd(lambda w: (w, 1))(1.0))

    @parameterized.product(
        name=("grad", "jacfwd", "jacrev", "hessian"),
        case=(
            (jnp.sin, {}, (3,)),
            (jnp.sin, {"argnums": 1}, (1.0,)),
            (jnp.sin, {"argnums": -2}, (1.0,)),
            (jnp.sin, {"argnums": 0.5}, (1.0,)),
            (jnp.sin, {"has_aux": True}, (1.0,)),
            (jnp.sin, {"holomorphic": True}, (1.0,)),
            (jnp.sin, {"no_such_option": True}, (1.0,)),
            (str, {}, (1.0,)),
            (None, {}, (1.0,)),
        ),
    )
    def test_error_types(self, name, case):
        f, options, args = case
        with self.assertRaises(Exception) as raised:
            getattr(jax, name)(f, **options)(*args)
        with self.assertRaises(type(raised.exception)):
            getattr(jds, name)(f, **options)(*args)

    @unittest.skipUnless("with_logs" in inspect.signature(jax.grad).parameters, "older JAX")
    def test_a_newer_option(self):
        g, logs = jds.grad(sample_loss, with_logs=True)(sample(Frozen))
        close(g.w, SAMPLE_GRADIENT)
        self.assertEqual(logs, jax.grad(jnp.sin, with_logs=True)(1.0)[1])


class ArgnumsTest(parameterized.TestCase):
    def test_any_collection_that_jax_takes(self):
        for argnums in ({0, 1}, {1: None}.keys(), range(2)):
            actual, expected = (m.grad(lambda x, y: x * y, argnums)(2.0, 3.0) for m in (jds, jax))
            self.assertEqual(actual, expected)


class CompositionTest(parameterized.TestCase):
    def test_free_under_jit(self):
        def by_hand(A):
            return jax.grad(lambda data: sparse_loss(A.with_data(data)))(A.data)

        A = SparseMatrix.fromdense(DENSE)
        ours = jax.make_jaxpr(lambda A: jds.grad(sparse_loss)(A).data)(A)
        self.assertEqual(str(ours), str(jax.make_jaxpr(by_hand)(A)))

    @parameterized.parameters("grad", "value_and_grad", "hessian", *JACOBIANS)
    def test_every_transform_is_free(self, name):
        x = sample(Frozen)
        ours = getattr(jds, name)(sample_loss)

        def by_hand(x):
            return getattr(jax, name)(lambda w: sample_loss(Frozen(w, x.index, x.c)))(x.w)

        self.assertEqual(operations(ours, x), operations(by_hand, x))

    @pytest.mark.slow
    def test_with_jax_transforms_in_either_order(self):
        def scanned(f):
            return lambda x: jax.lax.scan(lambda _, __: (None, f(x)), None, length=1)[1]

        def mapped(f):
            return lambda x: jax.vmap(lambda _: f(x))(jnp.zeros(1))

        def first(wrap):
            return lambda f: lambda x: jax.tree.map(lambda y: y[0], wrap(f)(x))

        sharded = functools.partial(jax.shard_map, mesh=mesh(), in_specs=P(), out_specs=P())
        x = sample(Frozen)
        for wrap in (jax.jit, jax.checkpoint, first(scanned), first(mapped), sharded):
            close(jds.grad(wrap(sample_loss))(x).w, SAMPLE_GRADIENT)
            g = wrap(jds.grad(sample_loss))(x)
            close(g.w, SAMPLE_GRADIENT)
            self.assertIs(g.index, NoTangent)
