"""What the declarations cost, beside jax.grad on the bare buffers and two other libraries."""

import argparse
import dataclasses
import functools
import statistics
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.experimental import sparse
from timing import print_machine, race

import jax_diffspec as jds

DATA, INDICES = jnp.ones(3), jnp.zeros((3, 1), int)


@jds.register(tangent="data", structure="indices", static="size")
@dataclasses.dataclass(frozen=True)
class Node:
    data: jax.Array
    indices: jax.Array
    size: int


@jds.register(tangent="data", structure="indices")
class Module(eqx.Module):
    data: jax.Array
    indices: jax.Array
    size: int = eqx.field(static=True)


def bare_loss(buffers: list[jax.Array]) -> Any:
    return sum(jnp.sum(data) for data in buffers)


def loss(nodes: list[Any]) -> Any:
    return bare_loss([node.data for node in nodes])


def first(nodes: list[Any]) -> Any:
    """It reads one node, so that no work of JAX's hides the overhead."""
    return jnp.sum(nodes[0].data)


def trees(count: int) -> tuple[list[Any], ...]:
    buffers = [DATA + i for i in range(count)]
    return (
        buffers,
        [Node(data, INDICES, 5) for data in buffers],
        [sparse.BCOO((data, INDICES), shape=(5,)) for data in buffers],
        [Module(data, INDICES, 5) for data in buffers],
    )


def compare(name: str, ours: Any, peer: Any, count: int) -> None:
    """The median and the worst of five races."""
    races = [
        race({"ours": ours, "peer": peer}, max(5_000 // count, 3), wait=False) for _ in range(5)
    ]
    ratios = [seconds["ours"] / seconds["peer"] for seconds in races]
    print(
        f"eager, {count:>6,} {name}: median {statistics.median(ratios):.2f}x, worst "
        f"{max(ratios):.2f}x; the peer takes {races[0]['peer'] / count * 1e6:.0f} us a node"
    )


def eager(count: int, others: bool) -> None:
    buffers, nodes, matrices, modules = trees(count)
    ours, bare = jds.grad(first), jax.grad(lambda buffers: jnp.sum(buffers[0]))
    compare("nodes, over jax.grad", lambda: ours(nodes), lambda: bare(buffers), count)
    for name, tree, peer in (
        [
            ("modules, over filter_grad", modules, eqx.filter_grad(first)),
            ("BCOOs, over sparse.grad", matrices, sparse.grad(first)),
        ]
        if others
        else []
    ):
        compare(name, functools.partial(ours, tree), functools.partial(peer, tree), count)


def jitted(count: int, rounds: int) -> None:
    buffers, nodes, _, modules = trees(count)
    ours, bare = jax.make_jaxpr(jds.grad(loss))(nodes), jax.make_jaxpr(jax.grad(bare_loss))(buffers)
    print(f"jit, {count:,} nodes: {len(ours.eqns)} operations, and {len(bare.eqns)} by hand")
    for name, body in {"taking": lambda tree: tree[0].data, "returning": lambda tree: tree}.items():
        f = jax.jit(body)
        seconds = race({"ours": lambda f=f: f(nodes), "eqx": lambda f=f: f(modules)}, rounds)
        print(f"  a call {name} them: {seconds['ours'] / seconds['eqx']:.2f}x equinox.Module")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[100, 1_000, 10_000])
    options = parser.parse_args()
    print_machine()
    for count in options.nodes:
        eager(count, others=count == 1_000)
    jitted(min(max(options.nodes), 1_000), rounds=101)
