"""solve beside SciPy, JAX's spsolve and CHOLMOD, on many kinds of matrix in double precision."""

import argparse
import functools
import importlib.util
import itertools
import pathlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental import sparse
from jax.experimental.sparse.linalg import spsolve
from timing import print_machine, race

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, solve

STEPS = 40
MATRICES = pathlib.Path(__file__).parents[2] / "shared" / "matrices"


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


def other_kinds() -> Iterator[tuple[str, Any]]:
    """Matrices that are no Laplacians of a grid, with their names."""
    rng, sparse_eye = np.random.default_rng(0), scipy.sparse.eye_array

    def scattered(size: int, per_row: float) -> Any:
        return scipy.sparse.random_array((size, size), density=per_row / size, rng=rng)

    plate = laplacian(120, 2)
    order = rng.permutation(plate.shape[0])
    yield "a shuffled mesh", plate[order][:, order]
    yield "a bending plate", plate @ plate
    yield "three fields on a mesh", scipy.sparse.kron(laplacian(60, 2), np.eye(3) + 0.3)
    yield "a wave in a box", laplacian(16, 3) - (3.1 + 1e-4j) * sparse_eye(16**3)
    is_free = 1.0 * (rng.random(plate.shape[0]) < 0.95)
    fixed = scipy.sparse.diags_array(is_free) @ plate + scipy.sparse.diags_array(1 - is_free)
    yield "a mesh with fixed rows", fixed
    mean = np.ones((plate.shape[0], 1))
    yield "a mesh with a fixed mean", scipy.sparse.block_array([[plate, mean], [mean.T, None]])
    yield "a mesh with a hub", scipy.sparse.block_array([[plate, mean], [mean.T, -mean.T @ mean]])
    yield "a beam", laplacian(50_000, 1) @ laplacian(50_000, 1) + sparse_eye(50_000)
    yield "a ring", laplacian(50_000, 1) + sparse_eye(50_000) - sparse_eye(50_000, k=49_999)
    yield "many small blocks", scipy.sparse.kron(sparse_eye(5000), rng.normal(size=(6, 6)))
    yield "a Markov chain", sparse_eye(3000) - 0.1 * scattered(3000, 3)
    parents = rng.integers(np.arange(1, 50_000))
    tree = scipy.sparse.coo_array((np.ones(49_999), (np.arange(1, 50_000), parents)), (50_000,) * 2)
    yield "a tree", scipy.sparse.diags_array((tree + tree.T).sum(0) + 1) - tree - tree.T
    yield "an upper triangle", sparse_eye(200_000) - 0.1 * scipy.sparse.triu(scattered(200_000, 8))
    for name in ("1138_bus", "494_bus", "west0479", "young1c"):
        if (MATRICES / f"{name}.mtx").exists():
            yield name, scipy.io.mmread(MATRICES / f"{name}.mtx")
    yield "64 unknowns", laplacian(8, 2)


def one_solve(matrix: Any, rounds: int) -> float:
    """Our time under `jit` over that of the call in SciPy that suits it, with new values."""
    matrix = scipy.sparse.csr_array(matrix)
    A, b = SparseMatrix.from_scipy(matrix), np.ones(matrix.shape[0], matrix.dtype)
    peer = scipy.sparse.linalg.spsolve
    if not scipy.sparse.tril(matrix, -1).nnz:
        peer = functools.partial(scipy.sparse.linalg.spsolve_triangular, lower=False)
    ours, scales = jax.jit(lambda A, b, scale: solve(A * scale, b)), itertools.count(1.0, 0.01)
    expected = peer(matrix, b)
    np.testing.assert_allclose(ours(A, b, 1.0), expected, atol=1e-6 * abs(expected).max())
    runs = {
        "SciPy": lambda: peer(matrix * next(scales), b),
        "ours": lambda: ours(A, b, next(scales)),
    }
    seconds = race(runs, rounds)
    print(f"SciPy {seconds['SciPy'] * 1e3:.1f} ms  ours {seconds['ours'] / seconds['SciPy']:.2f}x")
    return seconds["ours"] / seconds["SciPy"]


def report_kinds(rounds: int) -> None:
    print("One solve, with new values.")
    ratios = []
    for name, matrix in other_kinds():
        print(f"  {name}: ", end="")
        ratios.append(one_solve(matrix, rounds))
    print(f"  geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {max(ratios):.2f}x")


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
    report_kinds(rounds)
    report(compiling, [(447, 2)], rounds)
