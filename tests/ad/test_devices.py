"""Inside `shard_map`, all that is made for a buffer varies over the devices as that buffer does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compositions import Turn
from jax.sharding import PartitionSpec
from support import Pair, around_shard_map, close, mesh

import jax_diffspec as jds
from jax_diffspec import constraints as c

pytestmark = pytest.mark.every_jax

ANGLES = np.array([1.0, 2, 3, 4], "float32")


def on_each_device(function, argument):
    each = PartitionSpec("d")
    with around_shard_map():
        return jax.jit(jax.shard_map(function, mesh=mesh(), in_specs=each, out_specs=each))(
            argument
        )


def test_each_device_gets_the_gradient_of_its_own_point():
    slope = jds.grad(lambda points: points.z.imag.sum())
    close(on_each_device(slope, Turn(np.exp(1j * ANGLES))), np.cos(ANGLES))


def test_the_gradient_of_a_shared_point_is_summed_as_jax_sums_an_arrays():
    def slope(weights):
        return jds.grad(lambda point: (weights * point.z.imag).sum())(
            Turn(jnp.ones(1, "complex64"))
        )

    close(on_each_device(slope, ANGLES), np.full(4, ANGLES.sum()))


def test_a_missing_tangent_and_a_missing_cotangent():
    def slopes(x):
        pair, missing = Pair(x, 2 * x), Pair(jnp.ones(1), jds.NoTangent)
        forward = jds.jvp(lambda pair: pair.a * pair.b, (pair,), (missing,))[1]
        return forward, jds.vjp(lambda x: Pair(x * x, x), x)[1](missing)[0]

    close(on_each_device(slopes, ANGLES), [2 * ANGLES, 2 * ANGLES])


def test_a_sum_of_gradients_starts_from_zero_tangent():
    def total(points):
        def add(total, _):
            return total + jds.grad(lambda points: points.z.imag.sum())(points), None

        return jax.lax.scan(add, jds.zero_tangent(points), length=2)[0]

    close(on_each_device(total, Turn(np.exp(1j * ANGLES))), 2 * np.cos(ANGLES))


def test_each_devices_own_gradient_of_shared_parameters():
    ties = {"a": c.positive, "b": c.derived(lambda params: 3 * params["a"])}
    optimizer = jds.wrap_optimizer(optax.sgd(0.1), constraints=ties)
    params = {"a": jnp.ones(1), "b": jnp.full(1, 3.0)}
    state = optimizer.init(params)

    def step(gradient):
        return optimizer.update({"a": gradient, "b": gradient}, state, params)[0]["a"]

    close(on_each_device(step, ANGLES), np.exp(-0.4 * ANGLES) - 1)


def test_each_devices_own_bound():
    def moved(high):
        vector, unravel = jds.ravel(np.full(1, 0.5), constraints={"**": c.between(0, high)})
        return unravel(0 * vector)

    close(on_each_device(moved, ANGLES), ANGLES / 2)
    close(on_each_device(jax.grad(lambda high: moved(high).sum()), ANGLES), np.full(4, 0.5))
