"""`A @ x` in a loop, on a concrete pattern, over SciPy's; and over the same on a traced pattern."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.spatial
from timing import compare, print_machine

from jax_diffspec.sparse import SparseMatrix, solve

jax.config.update("jax_enable_x64", True)
RANDOM = np.random.default_rng(0)


def grid(*sizes):
    lines = [scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (n, n)) for n in sizes]
    return functools.reduce(scipy.sparse.kronsum, lines)


def bricks(size):
    """Each node of a cube is coupled to its 26 neighbours."""
    line = scipy.sparse.diags([1.0, 4.0, 1.0], [-1, 0, 1], (size, size))
    return scipy.sparse.kron(line, scipy.sparse.kron(line, line))


def disc(size):
    inside = np.hypot(*(np.indices((size, size)) - size / 2)).ravel() < size / 2
    return grid(size, size).tocsr()[inside][:, inside]


def neighbours(count, degree):
    points = RANDOM.random((count, 3))
    _, columns = scipy.spatial.KDTree(points).query(points, degree)
    rows = np.arange(count).repeat(degree)
    return scipy.sparse.coo_array((np.ones(count * degree), (rows, columns.ravel())))


MATRICES = {
    "grid 30²": lambda: grid(30, 30),
    "grid 300²": lambda: grid(300, 300),
    "grid 1000²": lambda: grid(1000, 1000),
    "cube 50³": lambda: grid(50, 50, 50),
    "bricks 30³": lambda: bricks(30),
    "disc 400²": lambda: disc(400),
    "15 nearest of 50,000": lambda: neighbours(50_000, 15),
    "random, uneven rows": lambda: scipy.sparse.random(50_000, 50_000, 2e-4, rng=RANDOM),
}


def compiled(function, *arguments):
    """The compiled call, and the seconds that it took to make."""
    start = time.perf_counter()
    program = jax.jit(function).lower(*arguments).compile()
    return functools.partial(program, *arguments), time.perf_counter() - start


def products(name, M):
    M = scipy.sparse.csr_array(M / abs(M).sum(1).max())
    A, x = SparseMatrix.from_scipy(M), RANDOM.random(M.shape[0])
    steps = int(np.clip(2e7 // M.nnz, 20, 1000))

    def in_scipy():
        return functools.reduce(lambda x, _: M @ x, range(steps), x)

    def loop(A, x):
        return jax.lax.fori_loop(0, steps, lambda _, x: A @ x, x)

    def hidden():
        """The same constants, of which the product cannot see the pattern."""
        return SparseMatrix(A.data, jax.lax.optimization_barrier(A.indices), A.shape)

    ours, seconds = compiled(lambda x: loop(A, x), jnp.asarray(x))
    _, general_seconds = compiled(lambda x: loop(hidden(), x), jnp.asarray(x))
    np.testing.assert_allclose(ours(), in_scipy(), atol=1e-9)
    compare(f"{name} (compiling {seconds / general_seconds:.1f}x)", ours, in_scipy, rounds=3)

    def gradient(pattern):
        def loss(data, x):
            return jnp.sum(jnp.sin(pattern().with_data(data) @ x))

        return compiled(jax.grad(loss, (0, 1)), A.data, jnp.asarray(x))[0]

    compare("  gradient, over a traced pattern's", gradient(lambda: A), gradient(hidden), rounds=5)


def conjugate_gradients(name, M):
    M = scipy.sparse.csr_array(M)
    A, b = SparseMatrix.from_scipy(M), RANDOM.random(M.shape[0])
    ours = functools.partial(solve, A, b, "cg", tol=1e-8)
    compare(f"cg, {name}", ours, lambda: scipy.sparse.linalg.cg(M, b, rtol=1e-8), rounds=1)


if __name__ == "__main__":
    print_machine()
    for name, make in MATRICES.items():
        products(name, make())
    for name in ("grid 30²", "grid 300²", "cube 50³", "disc 400²"):
        conjugate_gradients(name, MATRICES[name]())
