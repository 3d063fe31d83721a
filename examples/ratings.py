"""Factorise a large matrix of ratings, with gradients by rows.

The ratings are made up: each is the product of a user's and an item's hidden traits, with noise.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_diffspec as jds

USERS, ITEMS, RATINGS, TRAITS, NOISE = 1_000_000, 50_000, 8_000_000, 3, 0.3
WIDTH, BATCH, EPOCHS, HELD_OUT = 16, 2048, 2, 100_000
STEPS = (RATINGS - HELD_OUT) // BATCH
OPTIMIZER = jds.wrap_optimizer(optax.adam(optax.cosine_decay_schedule(0.03, EPOCHS * STEPS)))


def make_ratings(rng):
    # As in real data, a few users and items have most of the ratings.
    users, items = ((size * rng.random(RATINGS) ** 12).astype("i4") for size in (USERS, ITEMS))
    tastes, traits = (rng.standard_normal((size, TRAITS), "f") for size in (USERS, ITEMS))
    liking = np.einsum("ij,ij->i", tastes[users], traits[items]) / TRAITS**0.5
    return users, items, 3 + liking + NOISE * rng.standard_normal(RATINGS, "f")


def start():
    users, items = jax.random.split(jax.random.key(0))
    return {
        "users": 0.05 * jax.random.normal(users, (USERS, WIDTH)),
        "items": 0.05 * jax.random.normal(items, (ITEMS, WIDTH)),
        "mean": jnp.float32(3),
    }


def squared_error(params, users, items, ratings):
    liking = jnp.sum(params["users"][users] * params["items"][items], axis=1)
    return jnp.mean((params["mean"] + liking - ratings) ** 2)


def trainer(rows):
    def step(params, state, *batch):
        gradient = jds.grad(squared_error, rows=rows)(params, *batch)
        updates, state = OPTIMIZER.update(gradient, state, params)
        return jds.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def train(step, params, state, data, steps):
    """It also gives the seconds for one step."""
    began = time.perf_counter()
    for first in range(0, steps * BATCH, BATCH):
        params, state = step(params, state, *(column[first : first + BATCH] for column in data))
    jax.block_until_ready(params)
    return params, state, (time.perf_counter() - began) / steps


def main():
    columns = make_ratings(np.random.default_rng(0))
    held_out, data = [x[:HELD_OUT] for x in columns], [x[HELD_OUT:] for x in columns]
    print(f"{RATINGS:,} ratings of {ITEMS:,} items by {USERS:,} users, with a noise of {NOISE}")

    step, params = trainer(rows=["users", "items"]), start()
    state = OPTIMIZER.init(params)
    first_error = squared_error(params, *held_out) ** 0.5
    print(f"at the start, the held-out error is {first_error:.3f}")
    for epoch in range(1, EPOCHS + 1):
        params, state, seconds = train(step, params, state, data, STEPS)
        error = squared_error(params, *held_out) ** 0.5
        print(f"after epoch {epoch}, it is {error:.3f}", flush=True)
    assert error < 0.6 * first_error

    # The same state serves the dense step. Its first call compiles.
    dense = trainer(rows=None)
    params, state, _ = train(dense, params, state, data, 1)
    _, _, dense_seconds = train(dense, params, state, data, 30)
    print(f"a step takes {seconds * 1e3:.1f} ms by rows, and {dense_seconds * 1e3:.1f} ms densely")


if __name__ == "__main__":
    main()
