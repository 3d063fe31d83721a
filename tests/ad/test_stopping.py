import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from support import Frozen, Pair, close, operations

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax


@dataclasses.dataclass
class NoPytree:
    value: float


class StopTest(parameterized.TestCase):
    def test_stop_gradient_takes_any_leaf(self):
        def f(x):
            tree = Frozen(x, x, [x, "text", len, jax.random.key(0), NoPytree(x)])
            stopped = jds.stop_gradient(tree)
            self.assertEqual(stopped.c[1:3], ["text", len])
            return x * (stopped.w + stopped.index + stopped.c[0] + stopped.c[4].value)

        for gradient in (jax.grad(f), jax.jit(jax.grad(f))):
            close(gradient(2.0), 8.0)

    def test_stop_constants_makes_jax_grad_honour_declarations(self):
        def f(tree):
            box, pair = jds.stop_constants(tree)
            return box.w * box.c * pair.a * pair.b

        g = jax.grad(f)((Frozen(2.0, None, 3.0), jds.freeze(Pair(5.0, 7.0), "a")))
        self.assertEqual(jax.tree.leaves(g), [105, 0, 0, 30])


class NondifferentiableTest(parameterized.TestCase):
    def setUp(self):
        self.calls = []

        def on_host(x):
            self.calls.append(1)
            return np.histogram(x, 2, (0, 4))[0].astype(np.float32)

        @jds.nondifferentiable
        def summary(box, *, label):
            counts = jax.pure_callback(on_host, jnp.zeros(2), box.w)
            return label, jax.lax.cond(box.w.sum() > 0, lambda: counts * box.w[0], lambda: -counts)

        self.logged = lambda box: (jnp.sum(box.w**3), summary(box, label="weights"))
        self.summary, self.box = summary, Frozen(jnp.array([1.0, 1.5, 3.0]), None, 1)

    def test_under_every_transform(self):
        def f(box):
            loss, (_, counts) = self.logged(box)
            return loss * counts[0]

        w = np.asarray(self.box.w)
        for wrap in (lambda f: f, jax.jit):
            close(wrap(jds.grad(f))(self.box).w, 6 * w**2)
            close(jds.grad(wrap(f))(self.box).w, 6 * w**2)
            close(wrap(jds.jacfwd(f))(self.box).w, 6 * w**2)
            close(wrap(jds.hessian(f))(self.box).w.w, np.diag(12 * w))

    def test_adds_nothing_to_the_backward_pass(self):
        _, pullback, (label, counts) = jds.vjp(self.logged, self.box, has_aux=True)
        self.assertEqual((label, counts.tolist()), ("weights", [2, 1]))
        for scale in (1.0, 2.0):
            close(pullback(scale)[0].w, 3 * scale * self.box.w**2)
        self.assertLen(self.calls, 1)
        _, quiet = jds.vjp(lambda box: jnp.sum(box.w**3), self.box)
        self.assertEqual(operations(pullback, 1.0), operations(quiet, 1.0))
