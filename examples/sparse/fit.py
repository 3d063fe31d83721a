"""Recover the entries of a sparse matrix from its pattern and some products A @ X."""

import argparse
import importlib.util
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from matrix_market import UnreadableMatrixError, read_matrix

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

TARGET = 1e-3
MAX_STEPS = 2000


def poisson(side: int) -> scipy.sparse.csr_array:
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def fit(start: SparseMatrix, X: jax.Array, Y: jax.Array) -> tuple[SparseMatrix, list[float]]:
    def loss(A: SparseMatrix) -> jax.Array:
        residual = A @ X - Y
        return jnp.vdot(residual, residual).real / X.shape[1]

    @jax.jit
    def step(A: SparseMatrix) -> tuple[SparseMatrix, jax.Array]:
        value, gradient = jds.value_and_grad(loss)(A)
        # For complex entries, the way down is the conjugate of JAX's gradient.
        return jds.tree.map(lambda a, g: a - 0.2 * g.conj(), A, gradient), value

    A, losses = start, []
    for count in range(MAX_STEPS):
        A, value = step(A)
        losses.append(float(value))
        done = losses[-1] <= 1e-11 * losses[0] or (count > 0 and losses[-1] >= losses[-2])
        if count % 10 == 0 or done:
            print(f"step {count:4d}  loss {losses[-1]:.3e}", flush=True)
        if done:
            break
    return A, losses


def plot(matrix: scipy.sparse.csr_array, losses: list[float], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    pattern, progress = figure.subplots(1, 2)
    pattern.spy(matrix, precision="present", markersize=max(0.5, 150 / max(matrix.shape)))
    pattern.set_title(f"Pattern: {matrix.nnz:,} entries")
    progress.semilogy(np.maximum(losses, 1e-30))
    progress.set(title="Loss", xlabel="step")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=pathlib.Path, help="a Matrix Market file")
    parser.add_argument("--plot", type=pathlib.Path, metavar="FILE.png", help="draw the result")
    options = parser.parse_args()
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        sys.exit("error: --plot needs matplotlib. Run: pip install matplotlib")
    try:
        matrix = read_matrix(options.file) if options.file else poisson(32)
    except UnreadableMatrixError as error:
        sys.exit(f"error: {error}")
    rows, cols = matrix.shape
    print(f"{options.file or 'Poisson'}: {rows} x {cols}, {matrix.nnz:,} entries")

    # Entries of size one or less keep the squares within single precision.
    truth = SparseMatrix.from_scipy(matrix / abs(matrix.data).max())
    # Each row is its own least-squares problem. Four products an unknown make it well conditioned.
    products = 4 * int(np.diff(matrix.indptr).max()) + 32
    X = jax.random.normal(jax.random.key(0), (cols, products))
    A, losses = fit(truth.with_data(jnp.zeros_like(truth.data)), X, truth @ X)

    error = float(jnp.linalg.norm(A.data - truth.data) / jnp.linalg.norm(truth.data))
    unchanged = A.indices.dtype == truth.indices.dtype and np.array_equal(A.indices, truth.indices)
    print(f"relative error of the entries: {error:.2e}")
    print(f"indices unchanged: {unchanged}")
    if options.plot:
        try:
            plot(matrix, losses, options.plot)
        except (OSError, ValueError) as failure:
            sys.exit(f"error: cannot write {options.plot}: {failure}")
    if not (error < TARGET and unchanged):
        sys.exit(f"error: the fit did not reach a relative error of {TARGET}")


if __name__ == "__main__":
    main()
