"""eigsh beside SciPy's eigsh in double precision: on a grid with gradients, and on other kinds."""

import argparse
import functools
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial
from timing import compare, print_machine

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, eigsh, solve

PAIRS = 6
MATRICES = pathlib.Path(__file__).resolve().parents[2] / "shared" / "matrices"


class Problem(NamedTuple):
    """An end of a spectrum, and the options that a user of SciPy might try for it."""

    name: str
    A: Any
    k: int
    which: str
    peers: list[dict[str, Any]]
    M: Any = None


def laplacian(unknowns: int) -> Any:
    """On a grid of sides 5 to 4, whose lowest values are simple, so the vectors have gradients."""
    long_side = round((1.25 * unknowns) ** 0.5)
    return scipy.sparse.kronsum(line(long_side), line(unknowns // long_side), format="csc")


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


def line(size: int) -> Any:
    return scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))


def graph_of(ends: np.ndarray, size: int) -> Any:
    weights = np.random.default_rng(0).uniform(0.5, 1, ends.shape[1])
    half = scipy.sparse.csr_array((weights, tuple(ends)), shape=(size, size))
    return half + half.T


def laplacian_of(graph: Any) -> Any:
    return scipy.sparse.diags_array(graph.sum(axis=1)) - graph


def ising_ring(spins: int) -> Any:
    """In a transverse field of the critical strength."""
    states = np.arange(2**spins)
    bits = 1 << np.arange(spins)
    ups = np.where(states[:, None] & bits, 1.0, -1.0)
    ends = np.repeat(states, spins), (states[:, None] ^ bits).ravel()
    flips = scipy.sparse.csr_array((np.ones(ups.size), ends))
    return -scipy.sparse.diags_array((ups * np.roll(ups, 1, axis=1)).sum(axis=1)) - flips


def kinds() -> Iterator[Problem]:
    rng = np.random.default_rng(0)
    lowest, highest, near_zero = {"which": "SA"}, {"which": "LA"}, {"sigma": -1e-6}

    cube = functools.reduce(scipy.sparse.kronsum, map(line, (24, 23, 22)))
    disordered = cube + scipy.sparse.diags_array(rng.uniform(0, 4, cube.shape[0]))
    yield Problem("a disordered solid", disordered, 4, "SA", [lowest])
    slab = functools.reduce(scipy.sparse.kronsum, map(line, (60, 50, 5)))
    yield Problem("a slab", slab, 4, "SA", [lowest, near_zero])
    masses = scipy.sparse.diags_array(rng.uniform(1, 3, cube.shape[0]))
    yield Problem("a solid with lumped masses", cube, 4, "SA", [lowest, near_zero], masses)
    yield Problem("a ring of 14 spins", ising_ring(14), 3, "SA", [lowest])

    mesh = scipy.sparse.kronsum(line(200), line(200))
    sites = np.zeros(mesh.shape[0])
    places = np.random.default_rng(1)
    sites[places.choice(len(sites), 5, replace=False)] = 10, 8, 6, 5, 4
    yield Problem("a mesh with wells", mesh - scipy.sparse.diags_array(sites), 4, "SA", [lowest])
    stiff = mesh + scipy.sparse.diags_array(10 * sites)
    yield Problem("a mesh with stiff sites", stiff, 4, "LA", [highest])
    rough = mesh + scipy.sparse.diags_array(places.uniform(0, 4, len(sites)))
    yield Problem("a disordered mesh", rough, 4, "SA", [lowest])

    size = 10_000
    newer = np.repeat(np.arange(1, size), 3)
    hubs = graph_of(np.stack([newer, (newer * rng.random(len(newer)) ** 3).astype(int)]), size)
    yield Problem("a graph with hubs", hubs, 4, "LA", [highest])
    nodes = np.arange(1, size)
    tree = laplacian_of(graph_of(np.stack([nodes, rng.integers(nodes)]), size))
    yield Problem("a tree, lowest", tree, 4, "SA", [near_zero])
    yield Problem("a tree, highest", tree, 4, "LA", [highest])
    for dimension in (2, 10):
        points = rng.random((5000, dimension))
        _, nearest = scipy.spatial.KDTree(points).query(points, range(2, 10))
        near = laplacian_of(graph_of(np.stack([np.arange(5000).repeat(8), nearest.ravel()]), 5000))
        peers = [near_zero] if dimension == 2 else [lowest]
        yield Problem(f"nearest neighbours in {dimension}D", near, 4, "SA", peers)

    if not MATRICES.is_dir():
        print(f"Skipped the real matrices, since {MATRICES} is absent.")
        return
    for name in ("494_bus", "1138_bus", "dwt_992", "karate"):
        A = scipy.io.mmread(MATRICES / f"{name}.mtx", spmatrix=False).astype(float)
        yield Problem(f"{name}, lowest", A, 4, "SA", [near_zero if "bus" in name else lowest])
        yield Problem(f"{name}, highest", A, 4, "LA", [highest])


def race_on(problem: Problem) -> None:
    """Prints our time for the values, under `jit`, over that of SciPy's quickest call."""
    matrices = [None if X is None else scipy.sparse.csc_array(X) for X in (problem.A, problem.M)]
    A, M = (None if X is None else SparseMatrix.from_scipy(X) for X in matrices)
    program = jax.jit(lambda A, M: eigsh(A, problem.k, M, which=problem.which)[0])

    def peer(options: dict[str, Any]) -> Any:
        return scipy.sparse.linalg.eigsh(matrices[0], problem.k, matrices[1], **options)[0]

    def seconds(options: dict[str, Any]) -> float:
        start = time.perf_counter()
        values = peer(options)
        elapsed = time.perf_counter() - start
        np.testing.assert_allclose(program(A, M), np.sort(values), rtol=1e-7, atol=1e-9)
        return elapsed

    best = min(problem.peers, key=seconds)
    compare(problem.name, lambda: program(A, M), lambda: peer(best), rounds=1)


def race_at_full_size() -> None:
    """One run each, since SciPy alone takes seconds."""
    size = 200_000
    network = graph_of(np.random.default_rng(0).integers(size, size=(2, 5 * size)), size)

    def gap(A: SparseMatrix) -> jax.Array:
        values = eigsh(A, 2, which="SA")[0]
        return values[1] - values[0]

    def ground_state(A: SparseMatrix) -> jax.Array:
        return (eigsh(A, 2, which="SA")[1][:, 0] ** 4).sum()

    tasks = [
        ("18 spins, the gap with its gradient", ising_ring(18), 2, "SA", jds.value_and_grad(gap)),
        ("18 spins, a vector's gradient", ising_ring(18), 2, "SA", jds.grad(ground_state)),
        ("200,000 nodes, the highest", network, 4, "LA", lambda A: eigsh(A, 4, which="LA")[0]),
    ]
    for name, matrix, k, which, task in tasks:
        A = SparseMatrix.from_scipy(matrix)
        program = jax.jit(task).lower(A).compile()
        start = time.perf_counter()
        results = jax.block_until_ready(program(A))
        middle = time.perf_counter()
        scipy.sparse.linalg.eigsh(matrix, k, which=which, return_eigenvectors=False)
        ours, theirs = middle - start, time.perf_counter() - middle
        assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(results))
        print(f"{name}: {ours / theirs:.2f}x ({ours:.2f} s and {theirs:.2f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unknowns", type=int, default=80_000)
    parser.add_argument("--scaling", action="store_true", help="beside solve, at 1/10 and all")
    parser.add_argument("--kinds", action="store_true", help="the values, on other matrices")
    parser.add_argument("--large", action="store_true", help="18 spins, and 200,000 nodes")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print_machine()

    if options.kinds:
        for problem in kinds():
            race_on(problem)
        return
    if options.large:
        race_at_full_size()
        return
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
