"""A float of a point that the point's tangent space does not move, such as an arm's length."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax


@dataclasses.dataclass(frozen=True)
class Arm:
    angle: jax.Array
    length: jax.Array


jds.register_tangent_space(
    Arm,
    zero=lambda arm: jnp.zeros(()),
    retract=lambda arm, turn: Arm(arm.angle + turn, arm.length),
    local=lambda start, end: end.angle - start.angle,
)


def height(arm):
    return arm.length * jnp.sin(arm.angle)


forward_height = jds.custom_jvp(height)
forward_height.defjvps(lambda turn, _, arm: arm.length * jnp.cos(arm.angle) * turn)

backward_height = jds.custom_vjp(height)
backward_height.defvjp(
    lambda arm: (height(arm), arm), lambda arm, g: (g * arm.length * jnp.cos(arm.angle),)
)


@jds.custom_jvp
def doubled(arm):
    return Arm(2 * arm.angle, arm.length)


doubled.defjvps(lambda turn, _, arm: 2 * turn)

DROPPED = "length.*does not move it"


@pytest.mark.parametrize("function", [forward_height, backward_height])
@pytest.mark.parametrize("context", [lambda f: f, jax.jit])
def test_a_rule_refuses_to_drop_its_derivative(function, context):
    with pytest.raises(ValueError, match=DROPPED):
        jax.grad(context(lambda x: function(Arm(x, 3 * x))))(0.5)

    cured = context(lambda x: function(jds.stop_constants(Arm(x, 3 * x))))
    np.testing.assert_allclose(jax.grad(cured)(0.5), 1.5 * np.cos(0.5), 1e-6)


def test_an_output_refuses_to_drop_its_derivative():
    with pytest.raises(ValueError, match=DROPPED):
        jds.jvp(lambda x: Arm(x, 3 * x), (0.5,), (1.0,))

    stretched = jds.custom_jvp(lambda x: Arm(x, 3 * x))
    stretched.defjvps(lambda dx, _, x: dx)
    with pytest.raises(ValueError, match=DROPPED):
        jax.grad(lambda x: height(stretched(x)))(0.5)


def test_it_passes_through_rules_and_loops_while_nothing_moves_it():
    def after_two_steps(arm):
        arm, _ = jax.lax.scan(lambda arm, _: (doubled(arm), None), arm, length=2)
        return forward_height(arm)

    arm = Arm(jnp.array(0.1), jnp.array(3.0))
    np.testing.assert_allclose(jax.jit(jds.grad(after_two_steps))(arm), 12 * np.cos(0.4), 1e-6)
    np.testing.assert_allclose(jax.jit(jds.hessian(after_two_steps))(arm), -48 * np.sin(0.4), 1e-5)
    np.testing.assert_allclose(jax.jit(jds.jacfwd(doubled))(arm), 2)
