"""Fit three rotations, each stored as a unit quaternion and differentiated as a 3-vector."""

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


@jds.register_tangent_space(
    zero=lambda q: jnp.zeros(3, q.xyzw.dtype),
    retract=retract,
    local=local,
    batch_shape=lambda q: q.xyzw.shape[:-1],
)
@dataclasses.dataclass(frozen=True)
class Quaternion:
    xyzw: jax.Array

    def rotate(self, points):
        twice = 2 * jnp.cross(self.xyzw[None, :3], points)
        return points + self.xyzw[3] * twice + jnp.cross(self.xyzw[None, :3], twice)


def main():
    rng = np.random.default_rng(0)
    source = rng.normal(size=(50, 3))
    truth = Rotation.from_rotvec([[0.9, -1.2, 0.5], [0.1, 0.4, -1.0], [-1.1, 0.2, 0.3]])
    targets = np.stack([truth[i].apply(source) for i in range(3)]) + rng.normal(size=(3, 1, 3))
    targets += 0.05 * rng.normal(size=targets.shape)

    def residuals(pose):
        turned = jax.vmap(lambda rotation: rotation.rotate(source))(pose["rotation"])
        return (turned + pose["shift"] - targets).ravel()

    def loss(pose):
        return jnp.mean(residuals(pose) ** 2)

    optimizer = jds.wrap_optimizer(optax.adam(0.1))

    @jax.jit
    def adam(pose, state):
        updates, state = optimizer.update(jds.grad(loss)(pose), state, pose)
        return jds.apply_updates(pose, updates), state

    @jax.jit
    def gauss_newton(pose):
        start, unravel = jds.ravel(pose)
        J = jax.jacfwd(lambda vector: residuals(unravel(vector)))(start)
        return unravel(start - jnp.linalg.solve(J.T @ J, J.T @ residuals(pose)))

    expected = Rotation.concatenate(
        [Rotation.align_vectors(y - y.mean(0), source - source.mean(0))[0] for y in targets]
    )

    def report(name, pose):
        xyzw = np.array(pose["rotation"].xyzw)
        angle = (Rotation.from_quat(xyzw) * expected.inv()).magnitude().max()
        print(f"{name:13} loss {jax.jit(loss)(pose):.6f}, {angle:.1e} rad from SciPy's answer")
        assert np.allclose(np.linalg.norm(xyzw, axis=1), 1) and pose["sensor"] == 7
        return angle

    unturned = Quaternion(jnp.tile(jnp.array([0.0, 0, 0, 1]), (3, 1)))
    pose = {"rotation": unturned, "shift": jnp.zeros((3, 1, 3)), "sensor": 7}
    state = optimizer.init(pose)
    for _ in range(60):
        pose, state = adam(pose, state)
    assert report("adam", pose) < 0.2
    for _ in range(4):
        pose = gauss_newton(pose)
    assert report("Gauss-Newton", pose) < 1e-5

    block = np.asarray(jax.jit(jds.hessian(loss))(pose)["rotation"]["rotation"])[0, :, 0]
    print("Hessian in the first rotation:", block, sep="\n")
    assert block.shape == (3, 3) and np.all(np.linalg.eigvalsh(block) > 0)


if __name__ == "__main__":
    main()
