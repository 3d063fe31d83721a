import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from support import DENSE, Frozen, Pair, sample, sample_loss, sparse_loss, x64

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix


def product(error=1.0, second_order=True):
    """`sin(a) * b`, with a backward rule that is off by a factor in `b`."""
    f = jds.custom_vjp(lambda p: jnp.sin(p.a) * p.b)

    def backward(p, g):
        p = p if second_order else jds.stop_gradient(p)
        return (Pair(g * jnp.cos(p.a) * p.b, error * g * jnp.sin(p.a)),)

    f.defvjp(lambda p: (f(p), p), backward)
    return jax.jit(lambda tree: f(tree["pair"]))


def point():
    return ({"pair": Pair(jnp.array([0.7, 2.0]), jnp.array([3.0, -1.0])), "n": 2},)


class CheckGradsTest(parameterized.TestCase):
    @parameterized.parameters(
        (sample_loss, sample(Frozen)),
        (sparse_loss, SparseMatrix.fromdense(DENSE)),
        (lambda z: Pair(jnp.abs(z) ** 2, z.conj() * z**2), np.array([1 + 2j], np.complex64)),
        (jnp.log, 1e-3),
        (jnp.sin, 1000.0),
        (lambda x: jnp.tanh(1e6 * x), 1e-6),
        (lambda x: jnp.sin(x) ** 2 + jnp.cos(x) ** 2 - 1, 0.3),
    )
    @pytest.mark.slow
    def test_right_derivatives_pass_and_wrong_ones_fail(self, f, x):
        jds.check_grads(jax.jit(f), (x,), order=2)
        wrong = jds.custom_jvp(lambda x: f(x))

        @wrong.defjvp
        def _(primals, tangents):
            y, y_dot = jds.jvp(f, primals, tangents)
            drift = jds.ravel(tangents)[0].sum().real
            return y, jds.tree.map(lambda t: 1.1 * t + 0.1 * drift, y_dot)

        for mode in ("fwd", "rev"):
            with self.assertRaisesRegex(AssertionError, f"mode {mode}"):
                jds.check_grads(jax.jit(wrong), (x,), order=1, modes=(mode,))

    def test_names_the_buffer(self):
        jds.check_grads(product(), point(), order=2, modes=("rev",))
        with self.assertRaisesRegex(AssertionError, "with respect to argument 0 at 'pair.b'"):
            jds.check_grads(product(1.02), point(), order=1, modes=("rev",))

    def test_double_precision_is_stricter(self):
        with x64(), self.assertRaisesRegex(AssertionError, "'pair.b'"):
            jds.check_grads(product(1.0001), point(), order=1, modes=("rev",))

    def test_finds_a_wrong_second_derivative(self):
        jds.check_grads(product(second_order=False), point(), order=1, modes=("rev",))
        with self.assertRaisesRegex(AssertionError, "order 2, mode rev of rev"):
            jds.check_grads(product(second_order=False), point(), order=2, modes=("rev",))

    def test_never_passes_for_want_of_anything_to_check(self):
        for args, options in [((3,), {}), ((1.0,), {"modes": ("reverse",)})]:
            with self.assertRaises(ValueError):
                jds.check_grads(jnp.sin, args, 1, **options)
        with self.assertRaisesRegex(AssertionError, "nan"):
            jds.check_grads(jnp.log, (-1.0,), 1)
