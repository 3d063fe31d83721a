import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
import scipy.optimize
from absl.testing import parameterized
from support import (
    DENSE,
    KINDS,
    SAMPLE_GRADIENT,
    SPARSE_TYPES,
    Frozen,
    Pair,
    by_name,
    close,
    identical,
    lenient,
    sample,
    sample_loss,
    sparse_loss,
    x64,
)

import jax_diffspec as jds
from jax_diffspec import NoTangent
from jax_diffspec.sparse import SparseMatrix

pytestmark = pytest.mark.every_jax

PROBES = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)


def misfit(A):
    return A @ PROBES - DENSE @ PROBES


class ApplyUpdatesTest(parameterized.TestCase):
    @parameterized.named_parameters(by_name(KINDS))
    def test_reads_only_tangent_buffers(self, cls):
        x = sample(cls)
        moved = jds.apply_updates(x, cls(w=jnp.ones(2), index=jnp.full(7, 0.5), c="junk"))
        close(moved.w, [2, -1])
        self.assertIs(moved.index, x.index)
        self.assertIs(moved.c, x.c)

    def test_keeps_dtypes_and_skips_no_tangent(self):
        x = Pair(jnp.ones(2, jnp.bfloat16), np.ones(2))
        with jax.numpy_dtype_promotion("strict"):
            moved = jds.apply_updates(x, Pair(jnp.ones(2), NoTangent))
        identical(moved.a, jnp.full(2, 2, jnp.bfloat16))
        self.assertIs(moved.b, x.b)

    def test_misfits_are_refused_by_path(self):
        params = {"p": Pair(jnp.ones(2), None)}
        for update, pattern in [
            (Pair(jnp.ones(()), None), r"'p.a' has shape \(\).*\(2,\)"),
            (Pair(jnp.ones((3, 2)), None), r"'p.a' has shape \(3, 2\)"),
            (Pair([1.0, 1.0], None), "'p.a' is a list"),
            (Pair(SparseMatrix.fromdense(DENSE), None), "'p.a' is a SparseMatrix"),
            (Pair(jnp.ones(2), 1.0), "'p.b' is 1.0"),
            (Pair(jnp.ones(2), None, "other"), "'p' is a Pair of .* with .*other"),
            (1.0, "'p' is 1.0, but the primal has a Pair"),
        ]:
            with self.assertRaisesRegex(ValueError, pattern):
                jds.apply_updates(params, {"p": update})
        with self.assertRaisesRegex(TypeError, "'p.a' is complex"):
            jds.apply_updates(params, {"p": Pair(jnp.ones(2, complex), None)})

    @parameterized.named_parameters(by_name(SPARSE_TYPES))
    def test_a_matrix_of_another_shape_is_refused(self, cls):
        with self.assertRaisesRegex(ValueError, r"\(3, 2\).*\(2, 3\)"):
            jds.apply_updates(cls.fromdense(DENSE), cls.fromdense(DENSE.T))


class TreeTest(parameterized.TestCase):
    def test_map(self):
        x = sample(Frozen)
        moved = jds.tree.map(jnp.subtract, x, jds.grad(sample_loss)(x))
        close(moved.w, x.w - np.array(SAMPLE_GRADIENT))
        identical((moved.index, moved.c), (x.index, x.c))
        self.assertEqual(jds.tree.map(max, Pair(1.0, 1.0), Pair(2.0, NoTangent)), Pair(2.0, 1.0))

    @parameterized.named_parameters(by_name(SPARSE_TYPES))
    def test_norm_ignores_indices(self, cls):
        close(
            jds.tree.norm(jds.grad(sparse_loss)(cls.fromdense(DENSE))),
            np.hypot(10, np.hypot(30, 24)),
        )

    def test_complex(self):
        a, b = np.array([1 + 2j, 3 - 1j, 2]), np.array([2 - 1j, 1j, -4])
        left, right = (Pair(z[:2], {"real": z[2].real, "count": 7}) for z in (a, b))
        close(jds.tree.vdot(left, right), np.vdot(a, b))
        close(jds.tree.norm(left), np.linalg.norm(a))
        self.assertEqual(jds.tree.norm(left).dtype, jnp.float32)

    def test_half_precision_and_empty_trees(self):
        close(jds.tree.norm(jnp.full(10_000, 300, jnp.float16)), 30_000.0)
        self.assertEqual(jds.tree.norm({"n": 3}), 0)

    def test_zero_tangent_can_be_donated(self):
        params = sample(Frozen)
        add = jax.jit(lambda total, g: jds.tree.map(jnp.add, total, g), donate_argnums=0)
        close(add(jds.zero_tangent(params), params).w, params.w)
        self.assertFalse(params.index.is_deleted())

    def test_zero_tangent_is_a_scan_carry(self):
        params = {"m": sample(Frozen), "n": 3}
        gradient = jds.grad(lambda p: sample_loss(p["m"]))

        def add(total, _):
            return jds.tree.map(jnp.add, total, gradient(params)), None

        total, _ = jax.lax.scan(add, jds.zero_tangent(params), length=3)
        identical(total, jds.tree.map(lambda g: 3 * g, gradient(params)))


class SolverTest(parameterized.TestCase):
    def test_split_and_rebuild(self):
        params = {"layers": [sample(Frozen)], "a.b": 1.0, "a": {"b": 2.0}, "n": 3}
        buffers, rebuild = jds.split(params)
        self.assertEqual(list(buffers), ["a.b", "a.b#2", "layers.0.w"])
        rebuilt = rebuild(jax.tree.map(jnp.negative, buffers))
        self.assertEqual((rebuilt["a.b"], rebuilt["a"]["b"], rebuilt["n"]), (-1, -2, 3))
        with self.assertRaisesRegex(ValueError, "lacks the path 'a.b'"):
            rebuild({})
        with self.assertRaisesRegex(ValueError, r"'a.b' has shape \(2,\)"):
            rebuild(buffers | {"a.b": jnp.ones(2)})

    def test_ravel_keeps_dtypes(self):
        params = Pair([jnp.ones((1, 2), jnp.bfloat16), jnp.array(2j)], jnp.arange(2.0))
        vector, rebuild = jds.ravel(params)
        close(vector, [1, 1, 0, 2, 0, 1])
        identical(rebuild(vector), params)
        with self.assertRaisesRegex(ValueError, r"real numbers of shape \(6,\)"):
            rebuild(np.ones(5))

    def test_scipy_minimize(self):
        with x64():
            vector, rebuild = jds.ravel(SparseMatrix.fromdense(1.0 * (DENSE != 0)))

            def objective(vector):
                value, g = jds.value_and_grad(lambda A: jnp.sum(misfit(A) ** 2))(rebuild(vector))
                return value, jds.ravel(g)[0]

            result = scipy.optimize.minimize(objective, vector, jac=True, method="L-BFGS-B")
            close(rebuild(result.x).todense(), DENSE, 1e-4)

    def test_optimistix(self):
        buffers, rebuild = jds.split(SparseMatrix.fromdense(1.0 * (DENSE != 0)))
        solver = optimistix.LevenbergMarquardt(rtol=1e-5, atol=1e-5)
        with lenient():
            solution = optimistix.least_squares(lambda b, _: misfit(rebuild(b)), solver, buffers)
        close(rebuild(solution.value).todense(), DENSE, 1e-4)
