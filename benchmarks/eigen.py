"""eigsh with its gradients, beside SciPy's eigsh with none, on Laplacians in double precision."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from timing import compare, print_machine

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, eigsh, solve

PAIRS = 6


def laplacian(unknowns: int) -> Any:
    """On a grid of sides 5 to 4, whose lowest values are simple, so the vectors have gradients."""
    long_side = round((1.25 * unknowns) ** 0.5)
    lines = [
        scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
        for side in (long_side, unknowns // long_side)
    ]
    return scipy.sparse.kronsum(*lines, format="csc")


def of_values(A: SparseMatrix) -> jax.Array:
    return eigsh(A, PAIRS, which="SA")[0].sum()


def of_vectors(A: SparseMatrix) -> jax.Array:
    return (eigsh(A, PAIRS, which="SA")[1] ** 4).sum()


def with_gradient(loss: Callable[[SparseMatrix], jax.Array], matrix: Any) -> Callable[[], object]:
    """A run of the loss and its gradient. Each has new values, so that no factors are reused."""
    A = SparseMatrix.from_scipy(matrix)
    program = jax.jit(lambda A, scale: jds.value_and_grad(loss)(A * scale))
    rng = np.random.default_rng(0)

    def run() -> None:
        _, gradient = program(A, rng.uniform(1, 2))
        assert np.isfinite(gradient.data).all()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unknowns", type=int, default=80_000)
    parser.add_argument("--scaling", action="store_true", help="beside solve, at 1/10 and all")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print_machine()

    if options.scaling:
        for unknowns in (options.unknowns // 10, options.unknowns):
            matrix = laplacian(unknowns)
            peer = with_gradient(lambda A: solve(A, np.ones(A.shape[0])).sum(), matrix)
            name = f"values over solve, with gradients, {matrix.shape[0]} unknowns"
            compare(name, with_gradient(of_values, matrix), peer, rounds=1)
        return

    matrix = laplacian(options.unknowns)
    for name, loss in (("values", of_values), ("a loss on the vectors", of_vectors)):
        compare(
            f"{name} with the gradient, over SciPy's eigsh, {matrix.shape[0]} unknowns",
            with_gradient(loss, matrix),
            lambda: scipy.sparse.linalg.eigsh(matrix, PAIRS, sigma=0),
            rounds=1,
        )


if __name__ == "__main__":
    main()
