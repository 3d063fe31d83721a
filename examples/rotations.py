"""Fit a rotation, stored as a unit quaternion and differentiated as a 3-vector."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.spatial.transform import Rotation

import jax_diffspec as jds


def multiply(p, q):
    vector = p[3] * q[:3] + q[3] * p[:3] + jnp.cross(p[:3], q[:3])
    return jnp.append(vector, p[3] * q[3] - p[:3] @ q[:3])


def retract(rotation, t):
    # Agrees with the exponential map to second order, and is smooth at zero with no special case.
    q = multiply(rotation.xyzw, jnp.append(t / 2, 1.0))
    return Quaternion(q / jnp.linalg.norm(q))


def local(start, end):
    q = multiply(start.xyzw * jnp.array([-1.0, -1, -1, 1]), end.xyzw)
    return 2 * q[:3] / q[3]


@jds.register_tangent_space(zero=lambda q: jnp.zeros(3, q.xyzw.dtype), retract=retract, local=local)
@dataclasses.dataclass(frozen=True)
class Quaternion:
    xyzw: jax.Array

    def rotate(self, point):
        twice = 2 * jnp.cross(self.xyzw[:3], point)
        return point + self.xyzw[3] * twice + jnp.cross(self.xyzw[:3], twice)


def main():
    rng = np.random.default_rng(0)
    source = rng.normal(size=(50, 3))
    target = Rotation.from_rotvec([0.9, -1.2, 0.5]).apply(source) + np.array([1.0, 2.0, 3.0])
    target += 0.05 * rng.normal(size=target.shape)

    def residuals(pose):
        moved = jax.vmap(lambda point: pose["rotation"].rotate(point) + pose["shift"])(source)
        return (moved - target).ravel()

    def loss(pose):
        return jnp.mean(residuals(pose) ** 2)

    optimizer = jds.wrap_optimizer(optax.adam(0.1))

    @jax.jit
    def adam(pose, state):
        updates, state = optimizer.update(jds.grad(loss)(pose), state, pose)
        return jds.apply_updates(pose, updates), state

    @jax.jit
    def gauss_newton(pose):
        rows = jax.vmap(lambda row: jds.ravel(row)[0])(jds.jacfwd(residuals)(pose))
        step = jnp.linalg.solve(rows.T @ rows, -rows.T @ residuals(pose))
        return jds.apply_updates(pose, jds.ravel(jds.zero_tangent(pose))[1](step))

    expected, _ = Rotation.align_vectors(target - target.mean(0), source - source.mean(0))

    def report(name, pose):
        angle = (Rotation.from_quat(np.array(pose["rotation"].xyzw)) * expected.inv()).magnitude()
        print(f"{name:13} loss {jax.jit(loss)(pose):.6f}, {angle:.1e} rad from SciPy's answer")
        assert abs(np.linalg.norm(pose["rotation"].xyzw) - 1) < 1e-6 and pose["sensor"] == 7
        return angle

    pose = {"rotation": Quaternion(jnp.array([0.0, 0, 0, 1])), "shift": jnp.zeros(3), "sensor": 7}
    state = optimizer.init(pose)
    for _ in range(60):
        pose, state = adam(pose, state)
    assert report("adam", pose) < 0.2
    for _ in range(4):
        pose = gauss_newton(pose)
    assert report("Gauss-Newton", pose) < 1e-5

    block = np.asarray(jax.jit(jds.hessian(loss))(pose)["rotation"]["rotation"])
    print("Hessian in the rotation:", block, sep="\n")
    assert block.shape == (3, 3) and np.all(np.linalg.eigvalsh(block) > 0)


if __name__ == "__main__":
    main()
