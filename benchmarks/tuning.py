"""What each trick of the sparse product gains: the gradient's time without it, over with it."""

import argparse
import functools
import statistics
from unittest import mock

import jax
import numpy as np
from sparse import MATRICES, loss
from timing import print_machine, race

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix
from jax_diffspec.sparse._product import tuning

# For each trick, the columns at which it applies, and what stands in for it.
WITHOUT = {
    "hide_constant": ((1, 32), lambda indices: indices),
    "in_blocks": ((32,), lambda step, count, columns, target, out: step(0, count, out)),
    "suits_csr_kernel": ((32,), lambda *_: False),
    "suits_fusion": ((4, 8), lambda *_: False),
    "vectorised": ((32,), lambda terms, target: terms),
}


def compiled(A: SparseMatrix, X: jax.Array) -> functools.partial:
    jax.clear_caches()
    return functools.partial(jax.jit(jds.value_and_grad(loss, (0, 1))).lower(A, X).compile(), A, X)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tricks", nargs="*", default=list(WITHOUT))
    tricks = parser.parse_args().tricks
    print_machine()
    rng = np.random.default_rng(0)
    matrices = [SparseMatrix.from_scipy(make(10**6, rng)) for make in MATRICES.values()]
    for name in tricks:
        widths, stand_in = WITHOUT[name]
        for columns in widths:
            ratios = []
            for A in matrices:
                X = jax.random.normal(jax.random.key(0), (A.shape[1], columns))
                with mock.patch.object(tuning, name, stand_in):
                    without = compiled(A, X)
                seconds = race({"without": without, "with": compiled(A, X)}, rounds=9)
                ratios.append(seconds["without"] / seconds["with"])
            mean = statistics.geometric_mean(ratios)
            print(f"{name:17} k={columns:<2} {mean:.2f}x, least {min(ratios):.2f}x")
