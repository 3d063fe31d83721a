"""A derivative that would be lost in a constant or frozen field is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from support import Frozen, Pair, close

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax

INDEX = np.array([0])


def with_jvp(fun):
    f = jds.custom_jvp(fun)
    f.defjvp(lambda primals, tangents: (f(*primals), slope(fun, primals, tangents)))
    return f


def slope(fun, primals, tangents):
    unmarked = [jds.unfreeze(x) if isinstance(x, Pair) else x for x in primals]
    return jds.jvp(lambda *args: quiet(fun(*args)), unmarked, list(tangents))[1]


def quiet(out):
    return jds.stop_constants(out) if isinstance(out, Frozen) else out


def with_vjp(fun):
    def backward(args, cotangent):
        return jds.vjp(lambda *args: quiet(fun(*args)), *args)[1](cotangent)

    f = jds.custom_vjp(fun)
    f.defvjp(lambda *args: (f(*args), args), backward)
    return f


def scanned(f):
    return lambda x: jax.lax.scan(lambda _, x: (None, f(x)), None, x[None])[1][0]


def in_a_loop(f):
    return lambda x, c: jax.lax.fori_loop(0, 1, lambda _, x: f(x, c), x)


WAYS = {
    "eager": jax.grad,
    "jit_outside": lambda f: jax.jit(jax.grad(f)),
    "jit_inside": lambda f: jax.grad(jax.jit(f)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(scanned(f)),
    "vmap": lambda f: lambda x: jax.vmap(jax.grad(f))(x[None])[0],
}
THREE = jnp.float32(3)


def product(box):
    return box.w * box.c


def refused(pattern):
    return pytest.raises(ValueError, match=pattern)


class RuleTest(parameterized.TestCase):
    @parameterized.product(rule=[with_jvp, with_vjp], way=list(WAYS))
    @pytest.mark.slow
    def test_a_live_constant_is_refused_and_nothing_else(self, rule, way):
        f, same, gradient = rule(product), rule(lambda box: box), WAYS[way]
        with refused("argument 0 of product at 'c' carries a derivative"):
            gradient(lambda x: f(Frozen(2.0, INDEX, x)))(THREE)
        close(gradient(lambda x: f(Frozen(x, INDEX, jnp.sin(0.0) + 2)))(THREE), 2)
        close(gradient(lambda x: f(jds.stop_constants(Frozen(x, INDEX, x))))(THREE), 3)
        close(gradient(lambda x: f(same(Frozen(x, INDEX, 2.0))))(THREE), 2)
        unread = rule(lambda box: box.w**2)
        close(gradient(lambda x: unread(Frozen(x, INDEX, x)))(THREE), 6)

    @parameterized.product(rule=[with_jvp, with_vjp], way=["eager", "jit_outside", "jit_inside"])
    def test_frozen_fields(self, rule, way):
        f, same = rule(lambda pair: pair.a * pair.b), rule(lambda pair: pair)
        with refused(r"at 'b' carries a derivative.*\(frozen\)"):
            WAYS[way](lambda x: f(jds.freeze(Pair(2.0, x), "b")))(THREE)
        close(WAYS[way](lambda x: f(same(jds.freeze(Pair(x, 2.0), "b"))))(THREE), 2)

    @parameterized.product(rule=[with_jvp, with_vjp], way=["eager", "jit_inside"])
    def test_a_constant_in_the_output(self, rule, way):
        live, dead = rule(lambda x: Frozen(x, INDEX, 2 * x)), rule(lambda x: Frozen(x, INDEX, 2.0))
        with refused("the output of <lambda> at 'c' carries a derivative"):
            WAYS[way](lambda x: product(live(x)))(THREE)
        close(WAYS[way](lambda x: product(dead(x)))(THREE), 2)

    def test_an_outer_derivative(self):
        f = with_jvp(product)
        with refused("at 'c' carries"):
            jax.grad(lambda c: jax.grad(lambda w: f(Frozen(w, INDEX, c)))(1.0))(2.0)

    @parameterized.product(rule=[with_jvp, with_vjp], around=[jax.jit, jax.checkpoint, in_a_loop])
    def test_an_outer_derivative_of_a_traced_value_and_gradient(self, rule, around):
        f = rule(product)
        made = rule(lambda w, c: Frozen(w, INDEX, 2 * c))

        def outer_slope(function):
            return jax.grad(lambda c: jax.value_and_grad(around(function))(THREE, c)[0])(THREE)

        with refused("argument 0 of product at 'c' carries"):
            outer_slope(lambda w, c: f(Frozen(w, INDEX, c)))
        with refused("the output of <lambda> at 'c' carries"):
            outer_slope(lambda w, c: product(made(w, c)))

    @parameterized.parameters(*WAYS)
    def test_a_function_that_stops_all_its_derivatives(self, way):
        f = jds.custom_jvp(lambda box: jax.lax.stop_gradient(box.w * box.c))
        f.defjvp(lambda p, t: (f(*p), t[0].w * p[0].c))
        with refused("at 'c' carries"):
            WAYS[way](lambda x: f(Frozen(2.0, INDEX, x)))(THREE)

    @parameterized.product(rule=["jvp", "vjp"], way=["eager", "jit_inside"])
    def test_a_function_that_stops_a_frozen_field_itself(self, rule, way):
        f = getattr(jds, f"custom_{rule}")(lambda pair: pair.a * jds.stop_constants(pair).b)
        if rule == "jvp":
            f.defjvp(lambda p, t: (f(*p), t[0].a * p[0].b + p[0].a * t[0].b))
        else:
            f.defvjp(lambda pair: (f(pair), pair), lambda pair, g: (Pair(g * pair.b, g * pair.a),))
        close(WAYS[way](lambda x: f(jds.freeze(Pair(x, 2 * x), "b")))(THREE), 6)

    @parameterized.parameters(lambda f: f, jax.jit)
    def test_a_constant_that_only_the_rule_reads_keeps_an_outer_derivative(self, around):
        scaled = jds.custom_jvp(lambda box: box.w)
        scaled.defjvp(lambda p, t: (scaled(*p), p[0].c ** 2 * t[0].w))
        slope = jax.grad(around(lambda w, c: scaled(Frozen(w, INDEX, c))))
        close(jax.grad(slope, 1)(1.0, THREE), 6)

    def test_a_function_that_cannot_be_traced(self):
        f = jds.custom_vjp(lambda box: np.float32(box.w) * np.float32(box.c))
        f.defvjp(lambda box: (f(box), box), lambda box, g: (Frozen(g * box.c, None, None),))
        with refused("at 'c' carries"):
            jax.grad(lambda x: f(Frozen(x, INDEX, x)))(3.0)

    def test_the_check_leaves_no_operation(self):
        ours = with_jvp(product)
        plain = jax.custom_jvp(lambda w, c: w * c)
        plain.defjvp(lambda p, t: (plain(*p), t[0] * p[1]))

        def lowered(f):
            return jax.jit(jax.grad(f)).lower(THREE, THREE).as_text().count("stablehlo.")

        self.assertEqual(lowered(lambda w, c: ours(Frozen(w, INDEX, c))), lowered(plain))


class OutputTest(parameterized.TestCase):
    @parameterized.parameters(
        lambda f, x: jds.jvp(f, (x,), (x,)),
        jds.vjp,
        jds.linearize,
        lambda f, x: jds.jacfwd(f)(x),
        lambda f, x: jds.jacrev(f)(x),
        lambda f, x: jds.hessian(f)(x),
    )
    def test_a_live_constant_in_the_output(self, transform):
        def run(x, make):
            transform(make, x)

        for wrap in (lambda f: f, lambda f: jax.jit(f, static_argnums=1)):
            with refused("the output at 'c' carries a derivative"):
                wrap(run)(THREE, lambda x: Frozen(x, INDEX, 2 * x))
            with refused(r"the output at 'b' carries a derivative.*\(frozen\)"):
                wrap(run)(THREE, lambda x: jds.freeze(Pair(x, 2 * x), "b"))
            wrap(run)(THREE, lambda x: Frozen(x, INDEX, jnp.cos(1.0)))
            wrap(run)(THREE, lambda x: jds.stop_constants(Frozen(x, INDEX, x)))

    def test_an_outer_derivative_is_kept(self):
        def outer(c):
            return jds.jvp(lambda w: Frozen(w, INDEX, 2 * c), (1.0,), (1.0,))[0].c

        close(jax.grad(outer)(3.0), 2)


@pytest.mark.parametrize(
    "body",
    [
        lambda box: box.w + jax.lax.stop_gradient(jnp.sqrt(box.w * box.c)),
        lambda box: jnp.where(box.w * box.c > 1, box.w, 2 * box.w),
    ],
    ids=["stopped", "compared"],
)
def test_a_solver_that_hides_only_some_of_its_derivatives(body):
    solver = jds.custom_jvp(body)
    solver.defjvp(lambda primals, tangents: (solver(*primals), tangents[0].w))
    with pytest.raises(ValueError, match="stop_constants"):
        jds.grad(lambda x: solver(Frozen(x, 0, x)))(0.4)
    close(jds.grad(lambda x: solver(jds.stop_constants(Frozen(x, 0, x))))(0.4), 1)
