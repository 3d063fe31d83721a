"""What the declarations cost, beside jax.grad on the bare buffers and two other libraries."""

import argparse
import dataclasses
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


class Module(eqx.Module):
    data: jax.Array
    indices: jax.Array
    size: int = eqx.field(static=True)


def bare_loss(buffers: list[jax.Array]) -> Any:
    """One operation a node, so that little hides the overhead."""
    return sum(jnp.sum(data) for data in buffers)


def loss(nodes: list[Any]) -> Any:
    return bare_loss([node.data for node in nodes])


def trees(count: int) -> tuple[list[Any], ...]:
    buffers = [DATA + i for i in range(count)]
    return (
        buffers,
        [Node(data, INDICES, 5) for data in buffers],
        [sparse.BCOO((data, INDICES), shape=(5,)) for data in buffers],
        [Module(data, INDICES, 5) for data in buffers],
    )


def eager(count: int, rounds: int) -> None:
    buffers, nodes, matrices, modules = trees(count)
    seconds = race(
        {
            "jax.grad": lambda: jax.grad(bare_loss)(buffers),
            "jax_diffspec": lambda: jds.grad(loss)(nodes),
            "sparse.grad": lambda: sparse.grad(loss)(matrices),
            "filter_grad": lambda: eqx.filter_grad(loss)(modules),
        },
        rounds,
    )
    bare = seconds.pop("jax.grad")
    ratios = "  ".join(f"{name} {time / bare:.2f}x" for name, time in seconds.items())
    print(f"eager, {count:>6,} nodes: jax.grad {bare / count * 1e6:.0f} us a node  {ratios}")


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
        eager(count, rounds=min(max(15_000 // count, 3), 51))
    jitted(min(max(options.nodes), 1_000), rounds=101)
