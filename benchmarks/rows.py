"""A jitted and donated adam step by rows, beside lazy Adam written by hand and the dense step."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import compare, print_machine

import jax_diffspec as jds

WIDTH, IDS, RATE, MICROBATCHES = 32, 1024, 1e-2, 4
ADAM = jds.wrap_optimizer(optax.adam(RATE))


def of_rows(rows: jax.Array) -> jax.Array:
    return jnp.mean((rows.sum(axis=1) - 1) ** 2)


def with_optax(rows: Any) -> Callable[..., Any]:
    def step(table: jax.Array, state: Any, ids: jax.Array) -> Any:
        gradient = jds.grad(lambda table: of_rows(table[ids]), rows=rows)(table)
        updates, state = ADAM.update(gradient, state, table)
        return jds.apply_updates(table, updates), state

    return step


def in_microbatches(table: jax.Array, state: Any, ids: jax.Array) -> Any:
    gradient = jds.grad(lambda table, ids: of_rows(table[ids]), rows=True)
    stacked = jax.lax.map(lambda ids: gradient(table, ids), ids.reshape(MICROBATCHES, -1))
    updates, state = ADAM.update(jds.tree.map(lambda g: g.mean(0), stacked), state, table)
    return jds.apply_updates(table, updates), state


def by_hand(table: jax.Array, state: Any, ids: jax.Array) -> Any:
    count, mu, nu = state[0]
    read, slots = jnp.unique(ids, size=IDS, fill_value=len(table), return_inverse=True)
    g = jax.ops.segment_sum(jax.grad(of_rows)(table[ids]), slots, IDS)
    count, m, v = count + 1, 0.9 * mu[read] + 0.1 * g, 0.999 * nu[read] + 0.001 * g**2
    step = -RATE * m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
    moments = optax.ScaleByAdamState(count, mu.at[read].set(m), nu.at[read].set(v))
    return table.at[read].add(step), (moments, state[1])


class Run:
    """Each call takes one step, on new ids."""

    def __init__(self, step: Callable[..., Any], size: int) -> None:
        table = jnp.full((size, WIDTH), 0.1)
        self.state, self.calls = (table, ADAM.init(table)), 0
        self.batches = list(jnp.asarray(np.random.default_rng(0).integers(size, size=(256, IDS))))
        jitted = jax.jit(step, donate_argnums=(0, 1))
        self.step = jitted.lower(*self.state, self.batches[0]).compile()

    def __call__(self) -> Any:
        self.state = self.step(*self.state, self.batches[self.calls % len(self.batches)])
        self.calls += 1
        return self.state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    size = parser.parse_args().rows
    print_machine()
    ours, hand = Run(with_optax(True), size), Run(by_hand, size)
    np.testing.assert_allclose(ours()[0], hand()[0], atol=1e-6)
    micro = Run(in_microbatches, size)
    np.testing.assert_allclose(micro()[0], ours.state[0], atol=1e-6)
    compare("over lazy Adam by hand", ours, hand, rounds=21)
    compare("four microbatches over one batch", micro, ours, rounds=21)
    dense = Run(with_optax(None), size)
    compare("over the dense step", ours, dense, rounds=5)
    runs = {"by rows": ours, "in microbatches": micro, "by hand": hand, "dense": dense}
    for name, run in runs.items():
        print(f"scratch, {name}: {run.step.memory_analysis().temp_size_in_bytes / 1e6:.1f} MB")
    del hand, micro, dense, run, runs
    compare("over a tenth of the rows", Run(with_optax(True), 10 * size), ours, rounds=21)
