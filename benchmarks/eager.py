"""Eager operations beside SciPy's. Each call meets a new pattern, and a new count of entries."""

import argparse
import gc
import resource
import statistics
import time
from typing import Any

import jax
import numpy as np
import scipy.sparse
from timing import print_machine

from jax_diffspec.sparse import SparseMatrix

SIZE, ENTRIES, CHOSEN = 200_000, 1_000_000, 100_000
RANDOM = np.random.default_rng(0)

OPERATIONS = {
    "A * B": lambda A, B, rows, cols: A * B,
    "A + B": lambda A, B, rows, cols: A + B,
    "A[rows, cols]": lambda A, B, rows, cols: A[rows, cols],
    "A[rows]": lambda A, B, rows, cols: A[rows],
    "a slice": lambda A, B, rows, cols: A[SIZE // 4 : 3 * SIZE // 4],
    "abs(A)": lambda A, B, rows, cols: abs(A),
    "A @ B": lambda A, B, rows, cols: A @ B,
}


def random_matrix(size: int, entries: int) -> Any:
    count = entries + RANDOM.integers(entries // 100)
    at = RANDOM.integers(0, size, (2, count), dtype="int32")
    return scipy.sparse.csr_array((RANDOM.standard_normal(count, "float32"), at), (size, size))


def seconds(operation: Any, *operands: Any) -> float:
    gc.collect()
    start = time.perf_counter()
    jax.block_until_ready(operation(*operands))
    return time.perf_counter() - start


def speed(rounds: int) -> None:
    for name, operation in OPERATIONS.items():
        ratios, peers = [], []
        for _ in range(rounds):
            theirs = random_matrix(SIZE, ENTRIES), random_matrix(SIZE, ENTRIES)
            ours, at = map(SparseMatrix.from_scipy, theirs), RANDOM.integers(0, SIZE, (2, CHOSEN))
            own = seconds(operation, *ours, *at)
            peers.append(seconds(operation, *theirs, *at))
            ratios.append(own / peers[-1])
        print(
            f"{name:14} SciPy {statistics.median(peers) * 1e3:6.1f} ms; ours, median "
            f"{statistics.median(ratios):.1f}x, worst {max(ratios):.1f}x"
        )


def memory() -> None:
    def prune_and_grow(A: SparseMatrix) -> SparseMatrix:
        B = SparseMatrix.from_scipy(random_matrix(2000, 10_000))
        grown = (A * B + 0.5 * (A @ B)[::-1] - abs(B.T) + A).sum_duplicates()
        data, indices = np.asarray(grown.data), np.asarray(grown.indices)
        kept = np.argsort(-abs(data))[: B.nse]
        jax.block_until_ready((grown @ np.ones(2000, "float32"), grown.sum(0), grown[3]))
        return SparseMatrix(np.tanh(data[kept]), indices[kept], A.shape)

    A = SparseMatrix.from_scipy(random_matrix(2000, 10_000))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(200):
        A = prune_and_grow(A)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"200 rounds of pruning and growing add {growth / 1000:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    print_machine()
    memory()
    speed(options.rounds)
