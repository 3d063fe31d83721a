"""Gauss-Newton on a graph of 500 SE(3) poses with loop closures. It needs jaxlie and asdex."""

import argparse

import asdex
import jax
import jax.numpy as jnp
import numpy as np
from jaxlie import SE3, SO3

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, solve

POSES, PER_LAP, NOISE = 500, 50, 0.01

jds.register_tangent_space(
    SE3,
    zero=lambda pose: jnp.zeros(6),
    retract=lambda pose, t: pose @ SE3.exp(t),
    batch_shape=SE3.get_batch_axes,
)


def pick(poses, numbers):
    return SE3(poses.wxyz_xyz[numbers])


def helix():
    angle = 2 * jnp.pi * jnp.arange(POSES) / PER_LAP
    position = jnp.stack([5 * jnp.cos(angle), 5 * jnp.sin(angle), angle / 8], axis=1)
    return SE3.from_rotation_and_translation(SO3.from_z_radians(angle), position)


def plot(panels, truth, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    for number, (title, poses) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, 2, number, projection="3d", title=title)
        axes.plot(*np.transpose(truth.translation()), color="0.8", label="truth")
        axes.plot(*np.transpose(poses.translation()), linewidth=1, label="estimate")
    axes.legend()
    figure.savefig(path, dpi=100)
    print(f"wrote {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE.png")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    # Each pose is seen from the one before it, and every fifth also from a lap earlier.
    closures = np.arange(0, POSES - PER_LAP, 5)
    starts = np.concatenate([np.arange(POSES - 1), closures])
    ends = np.concatenate([np.arange(1, POSES), closures + PER_LAP])
    noise = NOISE * np.random.default_rng(0).normal(size=(len(starts), 6))

    def relative(poses):
        return pick(poses, starts).inverse() @ pick(poses, ends)

    @jax.jit
    def simulate():
        truth = helix()
        measured = relative(truth) @ SE3.exp(noise)
        steps = pick(measured, slice(POSES - 1)).wxyz_xyz
        moves = SE3(jnp.concatenate([truth.wxyz_xyz[:1], steps]))
        odometry = jax.lax.scan(lambda at, move: (at @ move,) * 2, SE3.identity(), moves)[1]
        return truth, measured, odometry

    truth, measured, odometry = simulate()

    def residuals(vector, poses):
        moved = jds.ravel(poses)[1](vector)
        return (measured.inverse() @ relative(moved)).log().ravel() / NOISE

    zero = jds.ravel(odometry)[0]
    jacobian = asdex.jacobian(residuals, zero, odometry)  # finds the pattern, and colours it

    @jax.jit
    def step(poses):
        r = residuals(zero, poses)
        J = SparseMatrix.from_bcoo(jacobian(zero, poses))[:, 6:]  # the first pose stays
        update = zero.at[6:].set(solve(J.T @ J, -(r @ J)))
        return jds.apply_updates(poses, update.reshape(POSES, 6)), r @ r

    def distance(poses):
        return np.linalg.norm(poses.translation() - truth.translation(), axis=1).mean()

    poses, costs = odometry, []
    for number in range(8):
        error = distance(poses)
        poses, cost = step(poses)
        costs.append(float(cost))
        print(f"step {number}  cost {cost:12.2f}  mean distance from the truth {error:.3f}")

    # At the optimum the cost is chi-squared, with six degrees of freedom for each loop.
    expected = 6 * len(closures)
    print(f"noise alone gives a cost of {expected}, give or take {np.sqrt(2 * expected):.0f}")
    assert abs(costs[-1] - expected) < 3 * np.sqrt(2 * expected) and costs[-2] - costs[-1] < 1e-3
    assert distance(poses) < distance(odometry) / 3
    if options.plot:
        plot({"Odometry alone": odometry, "With loop closures": poses}, truth, options.plot)


if __name__ == "__main__":
    main()
