import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from support import (
    DENSE,
    SPARSE_TYPES,
    Frozen,
    by_name,
    close,
    identical,
    sample,
    sample_loss,
    trees_close,
)

import jax_diffspec as jds
from jax_diffspec import NoTangent

pytestmark = pytest.mark.every_jax

ZERO = np.zeros(2, jax.float0)


def square(x):
    return Frozen(x.w**2, jax.jit(jnp.flip)(x.index), x.c * jds.stop_gradient(x.w)), "text"


class LinearTest(parameterized.TestCase):
    def test_registered_in_and_out(self):
        x = sample(Frozen)
        t = Frozen(jnp.array([1.0, 3.0]), x.index, NoTangent)
        (y, text), (y_dot, nothing) = jds.jvp(square, (x,), (t,), keep_structure=True)
        identical(y, square(x)[0])
        self.assertEqual((text, nothing, y_dot.c), ("text", NoTangent, NoTangent))
        close(y_dot.w, [2, -12])
        identical(y_dot.index, y.index)
        identical(jds.linearize(square, x, keep_structure=True)[1](t), (y_dot, NoTangent))
        (x_bar,) = jds.vjp(square, x, keep_structure=True)[1]((y_dot, None))
        close(x_bar.w, [4, 48])
        self.assertIs(x_bar.index, x.index)

    def test_what_a_fixed_slot_may_hold(self):
        x = sample(Frozen)
        for index, c in [(NoTangent,) * 2, (None,) * 2, (ZERO,) * 2, (np.array([1, 0]), x.c)]:
            t = Frozen(jnp.ones(2), index, c)
            close(jds.jvp(sample_loss, (x,), (t,))[1], 51.0)
            close(jax.jit(lambda x, t: jds.jvp(sample_loss, (x,), (t,))[1])(x, t), 51.0)

    @parameterized.parameters(NoTangent, None, 3, [np.zeros((), jax.float0)])
    def test_what_an_integers_slot_may_hold(self, slot):
        primal, tangent = {"w": 2.0, "n": 3}, {"w": 1.0, "n": slot}
        close(jds.jvp(lambda x: x["w"] * x["n"], (primal,), (tangent,))[1], 3.0)

    @parameterized.named_parameters(by_name(SPARSE_TYPES))
    def test_another_pattern_is_refused(self, cls):
        A, other = cls.fromdense(DENSE), cls.fromdense(DENSE[::-1])
        calls = (
            lambda: jds.jvp(lambda A: A, (A,), (other,)),
            lambda: jds.vjp(lambda A: A, A)[1](other),
            lambda: jds.linearize(lambda A: A, A)[1](other),
        )
        for call in calls:
            with self.assertRaisesRegex(ValueError, "at 'ind.*differs from the structure"):
                call()

    def test_misfits_are_refused_by_path(self):
        x = {"m": sample(Frozen)}
        for tangent, error, pattern in [
            ({"m": Frozen(jnp.ones(3), None, None)}, ValueError, r"'m.w' has shape \(3,\)"),
            ({"m": Frozen(jnp.ones(2, int), None, None)}, TypeError, "'m.w' has dtype int32"),
            ({"m": Frozen(None, None, None)}, TypeError, "'m.w' is None"),
            ({"m": jnp.ones(2)}, TypeError, "'m' is an array, but the primal has a Frozen"),
            ({"k": None}, TypeError, r"\['k'\].*\['m'\]"),
        ]:
            with self.assertRaisesRegex(error, pattern):
                jds.jvp(lambda x: x, (x,), (tangent,))
        with self.assertRaisesRegex(TypeError, "0 tangents for 1 primals"):
            jds.jvp(lambda x: x, (x,), ())

    def test_plain_calls_are_jaxs_own(self):
        x = {"w": 2.0, "n": 3}

        def f(x):
            return x["w"] * x["n"], x["n"]

        ours, theirs = jds.vjp(f, x)[1], jax.vjp(f, x)[1]
        self.assertIs(type(ours), type(theirs))
        cotangent = (1.0, np.zeros((), jax.float0))
        trees_close(ours(cotangent), theirs(cotangent))
        for tangents, error in [
            (({"w": 1.0, "n": 1.0},), TypeError),
            (({"w": jnp.ones(2), "n": cotangent[1]},), ValueError),
            ({"w": 1.0}, TypeError),
        ]:
            with self.assertRaises(error):
                jds.jvp(f, (x,), tangents)

    def test_plain_in_and_registered_out(self):
        def f(x):
            return Frozen(x["w"] * x["n"], x["n"], None)

        x = {"w": 2.0, "n": 3}
        self.assertEqual(jds.vjp(f, x)[1](Frozen(1.0, None, None)), ({"w": 3.0, "n": NoTangent},))
        close(jds.linearize(f, x)[1]({"w": 1.0, "n": NoTangent}).w, 3.0)

    def test_pullback_is_a_pytree(self):
        x = sample(Frozen)
        pullback = jax.jit(lambda x: jds.vjp(sample_loss, x)[1])(x)
        identical(jax.jit(lambda f: f(1.0))(pullback), (jds.grad(sample_loss)(x),))

    def test_aux_and_no_structure_by_default(self):
        x = sample(Frozen)
        _, y_dot, aux = jds.jvp(square, (x,), (x,), has_aux=True)
        self.assertEqual((y_dot.index, aux), (NoTangent, "text"))
        _, pullback, aux = jds.vjp(square, x, has_aux=True)
        self.assertEqual((pullback(y_dot)[0].index, aux), (NoTangent, "text"))
