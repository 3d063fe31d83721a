"""The stiffest MBB beam for half the material, by SIMP. `solve` supplies the adjoint."""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.spatial

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, diags, solve

WIDTH, HEIGHT = 60, 20  # elements in the right half of the beam
VOLUME, PENALTY, RADIUS, VOID, POISSON = 0.5, 3, 2.4, 1e-9, 0.3
CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
CELLS = np.argwhere(np.ones((WIDTH, HEIGHT)))
SIZE = 2 * (WIDTH + 1) * (HEIGHT + 1)


def dofs(points):
    """The x and y degrees of freedom of the nodes at these grid points."""
    return 2 * (points @ [HEIGHT + 1, 1])[..., None] + np.arange(2)


def element_stiffness():
    """A bilinear unit square in plane stress, by Gauss quadrature."""
    material = np.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]])
    signs, total = 2 * CORNERS - 1, np.zeros((8, 8))
    for point in itertools.product([-(3**-0.5), 3**-0.5], repeat=2):
        dx, dy = (signs * (1 + signs * point)[:, ::-1]).T / 2
        strain = np.zeros((3, 8))
        strain[0, ::2] = strain[2, 1::2] = dx
        strain[1, 1::2] = strain[2, ::2] = dy
        total += strain.T @ material @ strain / 4
    return total / (1 - POISSON**2)


def density_filter():
    """Each row averages the elements within RADIUS, with weights that fall off linearly."""
    tree = scipy.spatial.KDTree(CELLS)
    near = tree.sparse_distance_matrix(tree, RADIUS, output_type="ndarray")
    H = SparseMatrix(RADIUS - near["v"], np.stack([near["i"], near["j"]], 1), (len(CELLS),) * 2)
    return diags(1 / H.sum(axis=1)) @ H


def plot(density, path):
    from matplotlib.figure import Figure

    half = np.reshape(density, (WIDTH, HEIGHT)).T
    figure = Figure(figsize=(9, 1.5))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(np.hstack([half[:, ::-1], half]), origin="lower", cmap="Greys", vmin=0, vmax=1)
    axes.axis("off")
    figure.savefig(path, dpi=80)
    print(f"wrote {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE.png")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    element, smooth = element_stiffness(), density_filter()
    of_element = dofs(CELLS[:, None] + CORNERS).reshape(-1, 8)
    places = np.stack(np.broadcast_arrays(of_element[:, :, None], of_element[:, None]), -1)
    free, force = np.ones(SIZE, bool), np.zeros(SIZE)
    free[dofs(np.argwhere(np.ones((1, HEIGHT + 1))))[:, 0]] = False  # the plane of symmetry
    free[dofs(np.array([WIDTH, 0]))[1]] = False  # a roller under the far end
    force[dofs(np.array([0, HEIGHT]))[1]] = -1

    def compliance(design):
        modulus = VOID + (1 - VOID) * (smooth @ design) ** PENALTY
        K = SparseMatrix(jnp.outer(modulus, element).ravel(), places.reshape(-1, 2), (SIZE, SIZE))
        u = solve(K[free][:, free], force[free])
        return force[free] @ u, jnp.zeros(SIZE).at[free].set(u)

    evaluate = jax.jit(jds.value_and_grad(compliance, has_aux=True))
    shares = np.asarray(smooth.sum(axis=0)) / len(CELLS)  # of each design value in the volume

    def optimality_step(design, gradient):
        def moved(log_price):
            wanted = design * np.sqrt(np.maximum(-gradient, 0) / shares / np.exp(log_price))
            return np.clip(wanted, np.maximum(design - 0.2, 0), np.minimum(design + 0.2, 1))

        return moved(scipy.optimize.brentq(lambda x: shares @ moved(x) - VOLUME, -40, 40))

    design = np.full(len(CELLS), VOLUME)
    for step in range(101):
        (value, u), gradient = evaluate(design)
        if step % 20 == 0:
            print(
                f"step {step:3}  compliance {value:7.2f}  volume {shares @ design:.3f}", flush=True
            )
        evaluated, design = design, optimality_step(design, np.asarray(gradient))

    density = smooth @ evaluated
    energy = np.einsum("ei,ij,ej->e", u[of_element], element, u[of_element])
    analytic = (-PENALTY * (1 - VOID) * density ** (PENALTY - 1) * energy) @ smooth
    error = np.abs(gradient - analytic).max() / np.abs(analytic).max()
    print(f"the gradient is within {error:.0e} of the analytic sensitivity")
    assert error < 1e-6 and value < 240 and abs(density.mean() - VOLUME) < 1e-6
    if options.plot:
        plot(density, options.plot)


if __name__ == "__main__":
    main()
