"""The sparse product A @ A of a 2-D Laplacian, beside SciPy's, which also finds the pattern."""

import argparse
import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
from sparse import poisson
from timing import print_machine, race

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, plan_product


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
    seconds = race(
        {
            "SciPy": lambda: matrix @ matrix,
            "A @ B": lambda: A @ A,
            "kept plan": functools.partial(plan, A, A),
            "jitted": functools.partial(product, plan, A),
            "gradient": functools.partial(gradient, A, plan),
            "planning": functools.partial(plan_product, A, A),
        },
        rounds,
    )
    scipy = seconds.pop("SciPy")
    ratios = "  ".join(f"{name} {value / scipy:5.2f}x" for name, value in seconds.items())
    print(
        f"{matrix.nnz:>9,} {dtype}  SciPy {scipy * 1e3:5.1f} ms  {ratios}"
        f"  peak {peak / len(plan.left):.0f} B for each scalar product"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print_machine()
    for entries in (5 * 300**2, 5 * 1000**2):
        for dtype in ("float32", "float64"):
            measure(entries, dtype, options.rounds)
