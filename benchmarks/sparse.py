"""SparseMatrix beside BCOO, BCSR and SciPy, on the value and gradient of sum((A @ X)**2)."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental import sparse
from timing import print_machine, race

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

PEERS = ("BCOO", "BCSR")


def poisson(entries: int, rng: np.random.Generator) -> Any:
    side = round((entries / 5) ** 0.5)
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def random_matrix(entries: int, rng: np.random.Generator, exponent: float) -> Any:
    """Ten entries a row on average. The k-th busiest row or column has weight k**-exponent."""
    size = entries // 10
    weights = np.arange(1.0, size + 1) ** -exponent
    rows, cols = (
        rng.permutation(size)[rng.choice(size, entries, p=weights / weights.sum())] for _ in "rc"
    )
    values = rng.standard_normal(entries)
    return scipy.sparse.csr_array((values, (rows, cols)), shape=(size, size))


MATRICES: dict[str, Callable[[int, np.random.Generator], Any]] = {
    "Poisson": poisson,
    "uniform": functools.partial(random_matrix, exponent=0.0),
    "power law": functools.partial(random_matrix, exponent=0.7),
}


def loss(A: Any, X: jax.Array) -> jax.Array:
    return jnp.sum((A @ X) ** 2)


def measure(matrix: Any, columns: int, rounds: int, peers: bool) -> tuple[Any, Any, Any]:
    """Seconds of the gradient, its scratch megabytes, and seconds of the product alone."""
    shape = (matrix.shape[1], columns) if columns > 1 else matrix.shape[1]
    host = np.random.default_rng(1).standard_normal(shape, np.float32)
    X = jnp.asarray(host)
    entrants = {"ours": (SparseMatrix.from_scipy(matrix), jds.value_and_grad)}
    for name in PEERS if peers else ():
        entrants[name] = getattr(sparse, name).from_scipy_sparse(matrix), sparse.value_and_grad
    gradients, products, scratch = {}, {"SciPy": lambda: matrix @ host}, {}
    for name, (A, value_and_grad) in entrants.items():
        compiled = jax.jit(value_and_grad(loss, argnums=(0, 1))).lower(A, X).compile()
        gradients[name] = functools.partial(compiled, A, X)
        products[name] = functools.partial(jax.jit(lambda A, X: A @ X), A, X)
        scratch[name] = compiled.memory_analysis().temp_size_in_bytes / 1e6
        expected = 2 * (matrix.T @ (matrix @ host))
        error = np.linalg.norm(gradients[name]()[1][1] - expected) / np.linalg.norm(expected)
        assert error < 1e-4, f"{name} disagrees with SciPy by {error}"
    return race(gradients, rounds), scratch, race(products, rounds)


def compare(entries: int, rounds: int) -> None:
    print("gradient ms, scratch MB and product ms: ours / BCOO / BCSR (/ SciPy)")
    for columns in (1, 32):
        speedups, shares, limits = [], [], []
        for name, make in MATRICES.items():
            matrix = make(entries, np.random.default_rng(0)).astype(np.float32)
            gradient, scratch, product = measure(matrix, columns, rounds, peers=True)
            speedups.append(min(gradient[peer] for peer in PEERS) / gradient["ours"])
            shares.append(scratch["ours"] / min(scratch[peer] for peer in PEERS))
            limits.append(gradient["ours"] / (3 * product["SciPy"]))
            order = ("ours", *PEERS)
            print(
                f"{name:9} k={columns:<2} {speedups[-1]:4.1f}x"
                f"  gradient {'/'.join(f'{gradient[n] * 1e3:.1f}' for n in order)}"
                f"  scratch {'/'.join(f'{scratch[n]:.1f}' for n in order)}"
                f"  product {'/'.join(f'{product[n] * 1e3:.1f}' for n in (*order, 'SciPy'))}"
            )
        print(
            f"k={columns}: {statistics.geometric_mean(speedups):.2f}x the faster peer's speed, "
            f"in at most {max(shares):.2f} of the leaner peer's scratch, and "
            f"{statistics.geometric_mean(limits):.2f} of the time of three SciPy products\n"
        )


def scale(entries: int, rounds: int) -> None:
    print("growth, for each entry: gradient ns, scratch bytes, gradient over SciPy's product")
    for name, make in MATRICES.items():
        for count in (entries, 10 * entries):
            matrix = make(count, np.random.default_rng(0)).astype(np.float32)
            cells = []
            for columns in (1, 32):
                gradient, scratch, product = measure(matrix, columns, rounds, peers=False)
                cells.append(
                    f"k={columns}: {gradient['ours'] / matrix.nnz * 1e9:5.1f} ns "
                    f"{scratch['ours'] / matrix.nnz * 1e6:4.1f} B "
                    f"{gradient['ours'] / product['SciPy']:3.1f}x"
                )
            print(f"{name:9} {matrix.nnz:>10,}   {'   '.join(cells)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--scale", action="store_true", help="show growth to ten times the entries")
    options = parser.parse_args()
    print_machine()
    (scale if options.scale else compare)(options.entries, options.rounds)
