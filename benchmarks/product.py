"""The sparse product A @ A of a 2-D Laplacian, and the other operations, beside SciPy's."""

import argparse
import functools
import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from sparse import poisson
from timing import print_machine, race

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, block, kron, plan_product


def measure(entries: int, dtype: str, rounds: int) -> None:
    matrix = poisson(entries, np.random.default_rng(0)).astype(dtype)
    A = SparseMatrix.from_scipy(matrix)
    tracemalloc.start()
    plan = plan_product(A, A)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    product = jax.jit(lambda plan, A: plan(A, A))
    gradient = jax.jit(jds.value_and_grad(lambda A, plan: jnp.sum(plan(A, A).data ** 2)))
    assert abs(product(plan, A).to_scipy() - matrix @ matrix).max() == 0
    # Equal patterns in other arrays, with other values, as a loop that assembles would have them.
    renewed = itertools.cycle([SparseMatrix.from_scipy(matrix * scale) for scale in (2, 3, 4)])
    seconds = race(
        {
            "SciPy": lambda: matrix @ matrix,
            "A @ B": lambda: next(renewed) @ next(renewed),
            "kept plan": functools.partial(plan, A, A),
            "jitted": functools.partial(product, plan, A),
            "gradient": functools.partial(gradient, A, plan),
            "planning": functools.partial(plan_product, A, A),
        },
        rounds,
    )
    theirs = seconds.pop("SciPy")
    ratios = "  ".join(f"{name} {value / theirs:5.2f}x" for name, value in seconds.items())
    print(
        f"{matrix.nnz:>9,} {dtype}  SciPy {theirs * 1e3:5.1f} ms  {ratios}"
        f"  peak {peak / len(plan.left):.0f} B for each scalar product"
    )


def measure_others(rounds: int) -> None:
    M = poisson(5 * 300**2, np.random.default_rng(0))
    small, (rows, cols) = scipy.sparse.eye_array(3, format="csr"), M[:200].nonzero()
    A, B = SparseMatrix.from_scipy(M), SparseMatrix.from_scipy(small)
    pairs = {
        "A * A.T": (lambda A: A * A.T, lambda: M * M.T),
        "abs(A)": (abs, lambda: abs(M)),
        "A[i]": (lambda A: A[5], lambda: M[5].toarray()),
        "A[rows, cols]": (lambda A: A[rows, cols], lambda: M[rows, cols]),
        "block": (lambda A: block([[A, A]]), lambda: scipy.sparse.block_array([[M, M]])),
        "kron": (lambda A: kron(A, B), lambda: scipy.sparse.kron(M, small)),
    }
    for name, (ours, theirs) in pairs.items():
        jitted = jax.jit(lambda data, ours=ours: jax.tree.leaves(ours(A.with_data(data)))[0])
        eager, jitted = functools.partial(ours, A), functools.partial(jitted, A.data)
        seconds = race({"SciPy": theirs, "eager": eager, "jitted": jitted}, rounds)
        ratios = "  ".join(
            f"{x} {seconds[x] / seconds['SciPy']:6.2f}x" for x in ("eager", "jitted")
        )
        print(f"{name:14} SciPy {seconds['SciPy'] * 1e3:5.2f} ms  {ratios}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print_machine()
    for entries in (5 * 300**2, 5 * 1000**2):
        for dtype in ("float32", "float64"):
            measure(entries, dtype, options.rounds)
    measure_others(options.rounds)
