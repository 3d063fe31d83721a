import functools

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.custom_derivatives import SymbolicZero
from jax.experimental import sparse
from support import (
    DENSE,
    SPARSE_TYPES,
    Frozen,
    Pair,
    V,
    by_name,
    close,
    identical,
    operations,
    sample,
)

import jax_diffspec as jds
from jax_diffspec import NoTangent
from jax_diffspec.sparse import SparseMatrix


def scaled(power, box, scale=2.0, label="label"):
    return Frozen(scale * box.w**power, box.index, box.c), label


def with_jvp():
    """Its rule is ten times the truth, which shows that the rule is what runs."""
    f = jds.custom_jvp(scaled, nondiff_argnums=(0,))

    @f.defjvp
    def _(power, primals, tangents):
        (box, scale, _), (box_dot, scale_dot, label_dot) = primals, tangents
        assert box_dot.c is label_dot is NoTangent
        w_dot = scale * power * box.w ** (power - 1) * box_dot.w + scale_dot * box.w**power
        return f(power, *primals), (Frozen(10 * w_dot, box_dot.index, None), None)

    return f


def with_vjp(**options):
    f = jds.custom_vjp(scaled, nondiff_argnames=("power",))

    def backward(power, saved, cotangent):
        (box, scale, label), bar = saved, cotangent[0]
        assert isinstance(label, str) and bar.c is NoTangent
        w_bar = 10 * bar.w * scale * power * box.w ** (power - 1)
        return Frozen(w_bar, bar.index, NoTangent), 10 * jnp.sum(bar.w * box.w**power), None

    f.defvjp(lambda power, *args: (f(power, *args), args), backward, **options)
    return f


def with_backward(backward):
    f = jds.custom_vjp(lambda A: jnp.sum(A.data))
    f.defvjp(lambda A: (f(A), A), lambda A, _: (backward(A),))
    return f


class RulesTest(parameterized.TestCase):
    @parameterized.parameters(with_jvp, with_vjp, functools.partial(with_vjp, optimize_remat=True))
    @pytest.mark.slow
    def test_under_jax_transforms(self, make):
        f, box = make(), sample(Frozen)

        def loss(box, scale):
            out, label = f(3, box, label="text", scale=scale)
            self.assertEqual(label, "text")
            return jnp.sum(out.w[out.index])

        def scanned(box, scale):
            return jax.lax.scan(lambda c, _: (c + loss(box, scale), None), 0.0, length=1)[0]

        def mapped(box, scale):
            return jax.vmap(loss)(*jax.tree.map(lambda x: jnp.stack([x]), (box, scale)))[0]

        identical(f(1, box), scaled(1, box))

        def plain_grad(g, argnums):
            return jax.grad(lambda *args: g(*jds.stop_constants(args)), argnums, allow_int=True)

        for g in (loss, jax.jit(loss), jax.checkpoint(loss), scanned, mapped):
            for gradient in (
                jds.grad(g, (0, 1)),
                jax.jit(jds.grad(g, (0, 1))),
                plain_grad(g, (0, 1)),
            ):
                box_bar, scale_bar = gradient(box, 2.0)
                close(box_bar.w, [60, 240])
                close(scale_bar, -70.0)

    @parameterized.parameters(with_jvp, with_vjp)
    def test_frozen_fields_and_traced_nondiff_arguments(self, make):
        f = make()

        def loss(box, scale, power):
            return f(power, box, scale)[0].w.sum()

        box_bar, scale_bar = jax.jit(jds.grad(loss, (0, 1)))(jds.freeze(sample(Frozen)), 2.0, 2.0)
        self.assertIs(box_bar.w, NoTangent)
        close(scale_bar, 50.0)

    @parameterized.named_parameters(by_name(SPARSE_TYPES))
    @pytest.mark.slow
    def test_a_sparse_tangent_is_a_matrix(self, cls):
        matvec = jds.custom_jvp(lambda A, x: A @ x)
        matvec.defjvp(lambda p, t: (matvec(*p), t[0] @ p[1] + p[0] @ t[1]))

        def loss(A):
            return jnp.sum(matvec(A, jnp.asarray(V)) ** 2)

        A = cls.fromdense(DENSE)
        close(jds.grad(jax.jit(loss))(A).data, [10, 30, 24])
        close(jds.hessian(loss)(A).data.data, [[2, 6, 0], [6, 18, 0], [0, 0, 8]])

    def test_defjvps(self):
        f = jds.custom_jvp(lambda p, x, y: Pair(p.a * x * y, p.b))
        f.defjvps(lambda t, out, p, x, y: t, lambda t, out, p, x, y: Pair(7 * t, 0 * t), None)
        g = jds.grad(lambda *args: f(*args).a, (0, 1, 2))(Pair(2.0, 3.0), 4.0, 5.0)
        self.assertEqual(g, (Pair(1.0, 0.0), 7.0, 0.0))

    def test_symbolic_zeros(self):
        f, g = jds.custom_jvp(lambda p: p.a * p.b), jds.custom_vjp(lambda p: p.w * p.c)

        def rule(primals, tangents):
            self.assertIsInstance(tangents[0].b, SymbolicZero)
            return f(*primals), tangents[0].a * primals[0].b

        def forward(p):
            self.assertEqual((p.w.perturbed, p.c.perturbed), (True, False))
            return p.w.value * p.c.value, p.c.value

        f.defjvp(rule, symbolic_zeros=True)
        g.defvjp(forward, lambda c, bar: (Frozen(c * bar, None, None),), symbolic_zeros=True)
        close(jax.grad(lambda a: f(Pair(a, 3.0)) + g(Frozen(a, None, 4.0)))(2.0), 7.0)

    @parameterized.parameters("jvp", "vjp")
    def test_second_order_through_host_callbacks(self, kind):
        def opaque(function):
            def call(p):
                return jax.pure_callback(lambda x: function(np.asarray(x)), jnp.float32(0), p.a)

            return getattr(jds, f"custom_{kind}")(call)

        sin, cos = opaque(np.sin), opaque(np.cos)
        for f, slope in [(sin, cos), (cos, lambda p: -sin(p))]:
            if kind == "jvp":
                f.defjvp(lambda p, t, f=f, slope=slope: (f(*p), slope(*p) * t[0].a))
            else:
                f.defvjp(
                    lambda p, f=f, slope=slope: (f(p), slope(p)), lambda s, g: (Pair(s * g, None),)
                )
        second = jds.grad(lambda p: jds.grad(lambda p: sin(p) ** 2)(p).a)
        for run in (second, jax.jit(second)):
            close(run(Pair(jnp.float32(0.7), None)).a, 0.33993)

    def test_mistakes_in_rules(self):
        box = sample(Frozen)
        for backward, error, pattern in [
            (lambda *_: box, TypeError, "tuple of 1 cotangents"),
            (lambda *_: (box.w,), TypeError, "argument 0 of <lambda> is an array.*Frozen"),
            (lambda *_: (Frozen(1.0, None, None),), ValueError, r"'w' has shape \(\)"),
        ]:
            f = jds.custom_vjp(lambda box: box.w.sum())
            f.defvjp(lambda box: (box.w.sum(), None), backward)
            with self.assertRaisesRegex(error, pattern):
                jds.grad(f)(box)
        f = jds.custom_jvp(lambda x, *, k=1: x)
        with self.assertRaisesRegex(AttributeError, "defjvp"):
            f(1.0)
        f.defjvp(lambda p, t: ([p[0]], [t[0]]))
        with self.assertRaisesRegex(TypeError, "keyword-only argument 'k'"):
            f(1.0, k=2)
        with self.assertRaisesRegex(TypeError, "Make the rule call"), jax.check_tracer_leaks(False):
            jax.grad(jax.jit(f))(1.0)


class PatternTest(parameterized.TestCase):
    def gradients(self, f):
        return jds.grad(f), jax.jit(jds.grad(f)), jds.grad(jax.jit(f))

    def assert_refused(self, f, x, pattern):
        eager, *traced = self.gradients(f)
        with self.assertRaisesRegex(ValueError, pattern):
            eager(x)
        for gradient in traced:
            self.assertTrue(np.isnan(jds.ravel(gradient(x))[0]).all())

    @parameterized.parameters(SparseMatrix, sparse.BCOO)
    def test_entries_in_another_order(self, cls):
        f = with_backward(lambda A: jax.tree.map(lambda x: x[::-1], A))
        for gradient in self.gradients(f):
            close(gradient(cls.fromdense(DENSE, nse=5)).data, [2, 1, 3, 0, 0])

    @parameterized.parameters(*SPARSE_TYPES, sparse.COO, sparse.CSR)
    @pytest.mark.slow
    def test_another_pattern(self, cls):
        for other in ([[0, 7, 8], [0, 9, 0]], [[0, 7, 8], [6, 9, 5]]):
            cotangent = cls.fromdense(jnp.array(other, jnp.float32))
            for gradient in self.gradients(with_backward(lambda _, c=cotangent: c)):
                close(gradient(cls.fromdense(jnp.asarray(DENSE))).data, [0, 8, 9])

    @pytest.mark.slow
    def test_batches_and_duplicates(self):
        batch = SparseMatrix.fromdense(np.stack([DENSE, DENSE[::-1]]))
        f = with_backward(lambda A: A + A)
        close(jds.grad(f)(batch).data, 2 * batch.data)
        close(jax.jit(jax.vmap(jds.grad(f)))(batch).data, 2 * batch.data)
        self.assert_refused(f, batch + batch, "both repeat a coordinate")

    @parameterized.parameters(sparse.BCOO, sparse.BCSR, sparse.COO, sparse.CSR, sparse.CSC)
    @pytest.mark.slow
    def test_negative_and_narrow_indices(self, cls):
        def stored(minor, dtype, size):
            major, minor = jnp.array([0, 1], dtype), jnp.array(minor, dtype)
            pointers = jnp.minimum(jnp.arange(size + 1), 2).astype(dtype)
            indices = {sparse.BCOO: [jnp.stack([major, minor], 1)], sparse.COO: [major, minor]}
            return cls((jnp.ones(2), *indices.get(cls, [minor, pointers])), shape=(size, size))

        for minor, dtype, size in [([0, -1], "i4", 3), ([255, 9], "u1", 256), ([-2, 5], "i1", 9)]:
            full = jnp.arange(1.0, size * size + 1).reshape(size, size)
            f = with_backward(lambda _, full=full: cls.fromdense(full))
            table = full.T if cls is sparse.CSC else full
            close(jds.grad(f)(stored(minor, dtype, size)).data, table[[0, 1], minor])

    def test_a_rule_that_needs_a_check_can_be_exported(self):
        f = with_backward(lambda A: jax.tree.map(lambda x: x[::-1], A))
        A = SparseMatrix.fromdense(DENSE)

        def gradient(data, indices):
            return jds.grad(f)(SparseMatrix(data, indices, A.shape)).data

        exported = jax.export.export(jax.jit(gradient))(A.data, A.indices)
        close(exported.call(A.data, A.indices), A.data)

    def test_a_class_with_no_coordinates_is_checked(self):
        def with_index(change):
            f = jds.custom_vjp(lambda x: x.w.sum())
            f.defvjp(lambda x: (f(x), x), lambda x, _: (Frozen(x.c, change(x.index), None),))
            return f

        for gradient in self.gradients(with_index(lambda index: index + 0)):
            close(gradient(sample(Frozen)).w, [3, 5])
        self.assert_refused(with_index(jnp.flip), sample(Frozen), "'index' differs from the struc")

    def test_a_forward_rule_on_another_pattern_is_refused(self):
        f = jds.custom_jvp(lambda A: A)
        f.defjvp(lambda p, t: (p[0], jax.tree.map(lambda x: x[::-1], t[0])))
        A = SparseMatrix.fromdense(DENSE)
        self.assert_refused(lambda A: f(A).data[0], A, "differs from the structure")

    @parameterized.named_parameters(by_name(SPARSE_TYPES))
    def test_the_primals_own_indices_cost_nothing(self, cls):
        bare = jax.custom_vjp(lambda data: jnp.sum(data))
        bare.defvjp(lambda data: (bare(data), data), lambda data, _: (jnp.cos(data),))
        f, A = with_backward(lambda A: jds.tree.map(jnp.cos, A)), cls.fromdense(DENSE)
        self.assertEqual(operations(jds.grad(f), A), operations(jax.grad(bare), A.data))
        self.assertNotIn("cond", str(jax.make_jaxpr(jds.grad(jax.jit(f)))(A)))


@pytest.mark.every_jax
def test_a_nondiff_argument_that_is_computed_from_a_parameter():
    f = jds.custom_jvp(lambda scale, x: scale * jnp.sin(x), nondiff_argnums=(0,))
    f.defjvp(lambda scale, p, t: (f(scale, *p), scale * jnp.cos(p[0]) * t[0]))
    close(jax.grad(lambda x: f(abs(x), x))(0.3), 0.3 * np.cos(0.3))


@pytest.mark.every_jax
def test_a_residual_that_is_an_argument_is_not_stored_again():
    def stored_by_a_scan(library):
        f = library.custom_vjp(lambda weights, x: weights @ x)
        f.defvjp(lambda *args: (f(*args), args), lambda r, g: (jnp.outer(g, r[1]), g @ r[0]))

        def network(layers):
            return jax.lax.scan(lambda x, weights: (f(weights, x), None), jnp.ones(3), layers)[0]

        traced = jax.make_jaxpr(lambda layers: jax.vjp(network, layers))(jnp.ones((5, 3, 3)))
        return [
            v.aval.shape for eqn in traced.eqns if eqn.primitive.name == "scan" for v in eqn.outvars
        ]

    assert stored_by_a_scan(jds) == stored_by_a_scan(jax)
