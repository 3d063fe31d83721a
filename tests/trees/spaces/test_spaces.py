import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from support import Frozen, Positive, close, identical, lenient, neighbour

import jax_diffspec as jds
from jax_diffspec import NoTangent


def turn(x, t):
    """Curved on purpose, so that a chart centred in the wrong place gives other numbers."""
    angle = t["angle"] * (2 + x.xy[0])
    c, s = jnp.cos(angle), jnp.sin(angle)
    return type(x)(jnp.array([[c, -s], [s, c]]) @ x.xy, x.count)


def between(x, y):
    cross = x.xy[0] * y.xy[1] - x.xy[1] * y.xy[0]
    return {"angle": jnp.arctan2(cross, x.xy @ y.xy) / (2 + x.xy[0])}


def circle(**options):
    cls = dataclasses.make_dataclass("Circle", ["xy", "count"], frozen=True)
    usual = {"zero": lambda x: {"angle": jnp.zeros(())}, "retract": turn, "local": between}
    return jds.register_tangent_space(cls, **usual | options)


Circle = circle()
SPEED = 2 + np.cos(0.5)


def at(angle, cls=Circle):
    return cls(jnp.stack([jnp.cos(angle), jnp.sin(angle)]), 7)


def height(x):
    return x.xy[1]


class TangentSpaceTest(parameterized.TestCase):
    def test_transforms(self):
        tree = {"x": at(0.5), "n": 2}

        def f(tree):
            return height(tree["x"]) * tree["n"]

        slope = 2 * SPEED * np.cos(0.5)
        for transform in (jds.grad, jds.jacfwd, jds.jacrev):
            g = jax.jit(transform(f))(tree)
            close(g["x"]["angle"], slope)
        close(jds.jvp(f, (tree,), (g,))[1], slope**2)
        close(jds.linearize(f, tree)[1](g), slope**2)
        close(jds.hessian(f)(tree)["x"]["angle"]["x"]["angle"], -2 * SPEED**2 * np.sin(0.5))

    @pytest.mark.slow
    def test_as_an_output(self):
        y, y_dot = jds.jvp(at, (0.5,), (1.0,))
        identical(y, at(0.5))
        close(y_dot["angle"], 1 / SPEED)
        close(jds.vjp(at, 0.5)[1]({"angle": 1.0})[0], 1 / SPEED)
        close(jds.jacrev(lambda x: x)(at(0.5))["angle"]["angle"], 1.0)
        close(jds.hessian(lambda a: at(a**2 / 2))(1.0)["angle"], 1 / SPEED)

    def test_an_outer_derivative_sees_the_chart_move(self):
        for inner in (jds.jacfwd, jds.jacrev):
            slope = jax.grad(lambda a, inner=inner: inner(at)(a)["angle"])
            close(jax.jit(slope)(0.5), np.sin(0.5) / SPEED**2)

    def test_updates_and_solvers(self):
        x, t = at(0.5), {"angle": jnp.float32(0.1)}
        buffers, rebuild = jds.split(x)
        identical((buffers, jds.zero_tangent(x)), ({"angle": jnp.zeros(())},) * 2)
        moved = jds.apply_updates(x, t), jds.tree.map(jnp.add, x, t), rebuild(t)
        for y in (*moved, jds.ravel(x)[1](np.array([0.1]))):
            close(y.xy, at(0.5 + 0.1 * SPEED).xy)
        self.assertEqual([(r.path, r.role) for r in jds.explain(x)][-1], ("angle", "tangent"))

    def test_weight_decay_does_nothing(self):
        x, optimizer = at(0.5), jds.wrap_optimizer(optax.adamw(0.1, weight_decay=10))
        updates, _ = optimizer.update(jds.zero_tangent(x), optimizer.init(x), x)
        identical(jds.apply_updates(x, updates), x)

    def test_left_out_or_constant(self):
        cls = circle(retract=lambda *_: self.fail("moved"))
        tree = {"x": at(0.5, cls), "box": Frozen(1.0, None, at(0.5, cls))}
        g = jds.grad(lambda t: height(t["x"]) * t["box"].w, wrt="box")(tree)
        self.assertEqual((g["x"], g["box"].c.xy), ({"angle": NoTangent}, NoTangent))
        self.assertIs(jds.apply_updates(tree, g)["x"].xy, tree["x"].xy)

    def test_batches(self):
        angles = jnp.array([0.1, 0.5, 2.0])
        g = jax.vmap(jds.grad(height))(batch := jax.vmap(at)(angles))
        close(g["angle"], (2 + np.cos(angles)) * np.cos(angles))
        moved = jax.vmap(jds.apply_updates)(batch, g)
        close(moved.xy, jax.vmap(at)(angles + g["angle"] * (2 + np.cos(angles))).xy)

    @parameterized.parameters("jvp", "vjp")
    @pytest.mark.slow
    def test_custom_rules_work_in_the_tangent_space(self, kind):
        def flip(x):
            return Circle(-x.xy, x.count)

        def ratio(x, t):
            return {"angle": t["angle"] * (2 + x.xy[0]) / (2 - x.xy[0])}

        f = getattr(jds, f"custom_{kind}")(flip)
        if kind == "jvp":
            f.defjvp(lambda p, t: (f(*p), ratio(*p, *t)))
        else:
            f.defvjp(lambda x: (f(x), x), lambda x, t: (ratio(x, t),))
        for transform in (jds.grad, lambda g: jds.jacrev(jds.grad(g))):
            actual, expected = (
                jax.jit(transform(lambda x, g=g: height(g(x))))(at(0.5)) for g in (f, flip)
            )
            close(*jax.tree.leaves((actual, expected)))
        jds.check_grads(jax.jit(f), (at(0.5),), order=1, modes=("rev",))

    def test_missing_local(self):
        with self.assertRaisesRegex(TypeError, "output at 'y' is a Circle.*no local="):
            jds.jacfwd(lambda x: {"y": x})(at(0.5, circle(local=None)))

    @parameterized.parameters(
        ({"retract": lambda x, t: x.xy}, "retract= of Circle at 'x' returned a"),
        ({"retract": lambda x, t: type(x)(x.xy[:1], 7)}, r"shape of 'xy' from \(2,\) to \(1,\)"),
        ({"retract": lambda x, t: type(x)(x.xy, 7.5)}, "dtype of 'count'"),
        ({"zero": lambda x: 0}, "zero= of Circle"),
        ({"zero": lambda x: x}, "zero= of Circle"),
    )
    def test_bad_functions(self, options, pattern):
        tree = {"x": at(0.5, circle(**options))}
        for use in (jds.grad(lambda _: 0.0), lambda t: jds.apply_updates(t, jds.zero_tangent(t))):
            with self.assertRaisesRegex((TypeError, ValueError), pattern):
                use(tree)


def rotate(x, t):
    return type(x)(x.matrix @ jax.scipy.linalg.expm(jnp.cross(jnp.eye(3), t[None])))


class BatchTest(parameterized.TestCase):
    def test_every_use_is_that_of_vmap(self):
        cls = circle(batch_shape=lambda x: x.xy.shape[:-1])
        angles = jnp.arange(6.0).reshape(2, 3)
        twice = lambda f: jax.vmap(jax.vmap(f))  # noqa: E731
        batch, plain = (twice(lambda a, c=c: at(a, c))(angles) for c in (cls, Circle))
        g = jax.jit(jds.grad(lambda x: x.xy[..., 1].sum()))(batch)
        close(g["angle"], twice(jds.grad(height))(plain)["angle"])
        close(jds.apply_updates(batch, g).xy, twice(jds.apply_updates)(plain, g).xy)
        close(jds.combine(g, jds.partition(batch)[1]).xy, twice(turn)(plain, g).xy)
        close(jds.jvp(lambda x: x, (batch,), (g,))[1]["angle"], g["angle"])
        close(twice(jds.grad(height))(batch)["angle"], g["angle"])
        close(jds.grad(height)(at(0.5, cls))["angle"], SPEED * np.cos(0.5))

    def test_axes_that_a_buffer_lacks(self):
        cls = circle(batch_shape=lambda x: x.xy.shape[:-1])
        with self.assertRaisesRegex(ValueError, r"'p': batch_shape=.*'count' has shape \(\)"):
            jds.zero_tangent({"p": cls(jnp.ones((3, 2)), 7)})
        with self.assertRaisesRegex(TypeError, "returned 2. Return a tuple"):
            jds.zero_tangent(at(0.5, circle(batch_shape=lambda x: len(x.xy))))

    def test_a_batch_with_one_tangent_is_refused(self):
        jaxlie = neighbour("jaxlie")

        class Pose(jaxlie.SE3): ...

        jax.tree_util.register_dataclass(Pose, ["wxyz_xyz"], [])
        options = {"zero": lambda x: jnp.zeros(6), "retract": lambda x, t: x @ Pose.exp(t)}
        jds.register_tangent_space(Pose, **options)
        batch = Pose(jaxlie.SE3.identity((5,)).wxyz_xyz)
        with lenient():
            with self.assertRaisesRegex(ValueError, "'p' looks like a batch of 5 Pose"):
                jds.zero_tangent({"p": batch})
            close(jds.zero_tangent(Pose(batch.wxyz_xyz[0])), np.zeros(6))
            jds.register_tangent_space(Pose, **options, batch_shape=lambda x: (), replace=True)
            close(jds.zero_tangent(batch), np.zeros(6))

    def test_a_matrix_is_one_element(self):
        cls = dataclasses.make_dataclass("Rotation", ["matrix"])
        jds.register_tangent_space(cls, zero=lambda x: jnp.zeros(3), retract=rotate)
        close(jds.zero_tangent(cls(jnp.eye(3))), np.zeros(3))


class MarkerTest(parameterized.TestCase):
    def declare(self, field, flatten=lambda cls: cls, **options):
        cls = flatten(dataclasses.make_dataclass("Partly", ["value", ("free", tuple, field)]))

        def retract(x, t):
            return cls(x.value.at[np.array(x.free)].add(t), x.free)

        usual = {"zero": lambda x: jnp.zeros(len(x.free)), "batch_shape": lambda x: ()}
        return jds.register_tangent_space(cls, retract=retract, **usual, **options)

    @parameterized.parameters(
        (lambda: jds.field("static"), "marked static.*static='free'"),
        (lambda: dataclasses.field(metadata={"static": True}), "marked static.*static='free'"),
        (lambda: jds.field("constant"), "marked constant.*Remove the marker"),
        (lambda: jds.field("structure"), "marked structure.*Remove the marker"),
    )
    def test_a_marker_that_is_not_read_is_refused(self, field, pattern):
        with self.assertRaisesRegex(TypeError, f"'free' of Partly is {pattern}"):
            self.declare(field())

    def test_an_own_flatten_that_ignores_the_marker(self):
        def flatten_all(cls):
            jax.tree_util.register_pytree_node(
                cls, lambda x: ((x.value, x.free), None), lambda _, children: cls(*children)
            )
            return cls

        with self.assertRaisesRegex(TypeError, "'free' of Partly.*aux data"):
            self.declare(jds.field("static"), flatten_all)

    @parameterized.parameters({"static": "free"}, {"flatten": jax.tree_util.register_dataclass})
    def test_the_cures(self, **options):
        point = self.declare(jds.field("static"), **options)(jnp.arange(3.0), (1, 2))
        close(jax.jit(jds.grad(lambda x: x.value @ x.value))(point), [2, 4])


class MemoryTest(parameterized.TestCase):
    def test_lbfgs_converges_on_a_curved_space(self):
        def loss(x):
            return jnp.sum(jnp.logspace(0, 3, 20) * (jnp.log(x.value) - 1) ** 2)

        optimizer, x = jds.wrap_optimizer(optax.lbfgs()), Positive(jnp.ones(20))

        def step(carry, _):
            x, state = carry
            value, g = jds.value_and_grad(loss)(x)
            updates, state = optimizer.update(g, state, x, value=value, grad=g, value_fn=loss)
            return (jds.apply_updates(x, updates), state), value

        with lenient():
            self.assertLess(jax.lax.scan(step, (x, optimizer.init(x)), length=200)[1][-1], 1e-6)

    def test_a_users_own_state_follows_and_a_flattened_one_is_refused(self):
        x = Positive(jnp.ones(2))
        last = optax.GradientTransformation(jnp.zeros_like, lambda g, _, params: (g, params))
        optimizer = jds.wrap_optimizer(last)
        close(optimizer.update(jnp.ones(2), optimizer.init(x), x)[1], [-1, -1])
        optimizer, x = jds.wrap_optimizer(optax.flatten(optax.contrib.cocob())), [x, x]
        with self.assertRaisesRegex(TypeError, "'0' has a tangent space.*partition"):
            optimizer.update(jds.zero_tangent(x), optimizer.init(x), x)
