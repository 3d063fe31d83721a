"""Time and memory for each leaf as a tree grows, beside a jax.tree.map over the same tree."""

import argparse
import dataclasses
import tracemalloc
from collections.abc import Callable

import jax
import jax.numpy as jnp
from timing import print_machine, race

import jax_diffspec as jds


@jds.register(tangent="data", structure="indices")
@dataclasses.dataclass(frozen=True)
class Node:
    data: jax.Array
    indices: jax.Array


def peak_bytes(run: Callable[[], object]) -> int:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure(leaves: int) -> None:
    data, indices = jnp.ones(3), jnp.arange(3)
    tree = {f"n{i}": Node(data, indices) for i in range(leaves // 2)}
    runs = {
        "jax.tree.map": lambda: jax.tree.map(jnp.add, tree, tree),
        "grad": lambda: jds.grad(lambda tree: tree["n0"].data.sum())(tree),
        "apply_updates": lambda: jds.apply_updates(tree, tree),
        "split with wrt": lambda: jds.split(tree, wrt=list(tree)[::2])[0],
    }
    seconds = race(runs, rounds=3)
    for name, run in runs.items():
        print(
            f"{leaves:>8,} leaves  {name:15} {seconds[name] / leaves * 1e6:5.1f} us a leaf "
            f"({seconds[name] / seconds['jax.tree.map']:.1f}x)  "
            f"{peak_bytes(run) / leaves:5.0f} B a leaf"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    print_machine()
    for count in options.leaves:
        measure(count)
