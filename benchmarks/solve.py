"""solve beside SciPy's splu, JAX's spsolve and CHOLMOD, on Laplacians in double precision."""

import argparse
import importlib.util
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental import sparse
from jax.experimental.sparse.linalg import spsolve
from timing import print_machine, race

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, solve

STEPS = 40


def laplacian(side: int, dimensions: int) -> Any:
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    matrix = line
    for _ in range(dimensions - 1):
        matrix = scipy.sparse.kronsum(matrix, line)
    return matrix.tocsr()


def solvers(matrix: Any) -> dict[str, Callable[[jax.Array, jax.Array], jax.Array]]:
    """Each contender, as a function of the matrix's values and a vector."""
    A = SparseMatrix.from_scipy(matrix)
    found = {
        "ours": lambda data, b: solve(A.with_data(data), b),
        "spsolve": lambda data, b: spsolve(data, matrix.indices, matrix.indptr, b),
    }
    if importlib.util.find_spec("sparsax"):
        import sparsax

        rows, cols = np.asarray(A.indices).T
        found["CHOLMOD"] = lambda data, b: sparsax.solve(rows, cols, data, b)
    return found


def new_matrix(matrix: Any, rounds: int) -> dict[str, float]:
    """Value and gradient, with values that no contender has seen."""
    b, scales = np.ones(matrix.shape[0]), itertools.count(1.0, 0.01)
    columns = matrix.tocsc()
    runs = {"SciPy": lambda: scipy.sparse.linalg.splu(columns * next(scales)).solve(b)}
    expected = runs["SciPy"]().sum()
    for name, solver in solvers(matrix).items():
        gradient = jax.jit(jax.value_and_grad(lambda data, b, f=solver: f(data, b).sum()))
        np.testing.assert_allclose(gradient(matrix.data, b)[0], expected, rtol=1e-9)
        runs[name] = lambda gradient=gradient: gradient(matrix.data * next(scales), b)
    return race(runs, rounds)


def one_matrix(matrix: Any, rounds: int) -> dict[str, float]:
    """Time steps, each of which solves with the same matrix."""
    b, lu = np.ones(matrix.shape[0]), scipy.sparse.linalg.splu(matrix.tocsc())

    def by_scipy() -> np.ndarray:
        x = b
        for _ in range(STEPS):
            x = lu.solve(x / x.max())
        return x

    def steps(solver: Callable[..., jax.Array], data: jax.Array, b: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, _: (solver(data, x / x.max()), None), b, length=STEPS)[0]

    runs, data = {"SciPy": by_scipy}, jnp.asarray(matrix.data)
    for name, solver in solvers(matrix).items():
        if name != "spsolve":  # it would factorise at each step
            runs[name] = lambda f=solver: jax.jit(steps, static_argnums=0)(f, data, b)
            np.testing.assert_allclose(runs[name](), by_scipy(), rtol=1e-8)
    return race(runs, rounds)


def compiling(matrix: Any, rounds: int) -> dict[str, float]:
    """Tracing and compiling the gradient of a product with a matrix that is closed over."""
    X = jnp.ones((matrix.shape[1], 32))

    def compile_with(A: Any) -> None:
        jax.jit(jds.grad(lambda X: jnp.sum((A @ X) ** 2))).lower(X).compile()

    ours, theirs = SparseMatrix.from_scipy(matrix), sparse.BCOO.from_scipy_sparse(matrix)
    return race({"BCOO": lambda: compile_with(theirs), "ours": lambda: compile_with(ours)}, rounds)


def report(measure: Callable[..., dict[str, float]], grids: list[Any], rounds: int) -> None:
    print(measure.__doc__)
    ratios = []
    for side, dimensions in grids:
        (peer, base), *others = measure(laplacian(side, dimensions), rounds).items()
        ratios.append(others[0][1] / base)
        cells = "  ".join(f"{name} {seconds / base:.2f}x" for name, seconds in others)
        print(f"  {side}^{dimensions}: {peer} {base * 1e3:.0f} ms  {cells}")
    print(f"  geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {max(ratios):.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    jax.config.update("jax_enable_x64", True)
    print_machine()
    report(new_matrix, [(300, 2), (24, 3)], rounds)
    report(one_matrix, [(100, 2), (300, 2)], rounds)
    report(compiling, [(447, 2)], rounds)
