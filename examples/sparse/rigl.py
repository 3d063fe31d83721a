"""Find a sparse pattern by pruning and regrowing inside `jit`, and resume from a checkpoint.

This is RigL (Evci et al., 2020): drop the smallest weights, and grow new ones where the gradient is
largest. Here it recovers a sparse linear map, starting from a random pattern of the same size.
"""

import pickle
import tempfile

import jax
import jax.numpy as jnp
import optax

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

SIZE, TRUE_ENTRIES, ENTRIES, SWAPPED, ROUNDS, STEPS = 64, 200, 300, 60, 12, 60
OPTIMIZER = jds.wrap_optimizer(optax.adam(0.05))


def on_places(data, places):
    return SparseMatrix(data, jnp.stack(jnp.divmod(places, SIZE), axis=-1), (SIZE, SIZE))


def random_places(key, count):
    return jax.random.choice(key, SIZE * SIZE, (count,), replace=False)


def loss(W, x, truth):
    return jnp.mean((W @ x - truth @ x) ** 2)


def regrown(W, x, truth):
    places = W.indices[:, 0] * SIZE + W.indices[:, 1]
    promise = jnp.abs(jax.grad(loss)(W.todense(), x, truth)).ravel().at[places].set(-1)
    kept = jax.lax.top_k(jnp.abs(W.data), ENTRIES - SWAPPED)[1]
    grown = jax.lax.top_k(promise, SWAPPED)[1]
    data = jnp.concatenate([W.data[kept], jnp.zeros(SWAPPED)])
    return on_places(data, jnp.concatenate([places[kept], grown]))


@jax.jit
def one_round(W, state, number, truth):
    batches = jax.random.normal(jax.random.key(number), (STEPS, SIZE, 128))
    new = regrown(W, batches[0], truth)
    state = jds.transfer_state(OPTIMIZER, state, W, new)  # each moment follows its entry

    def step(carry, x):
        W, state = carry
        value, gradient = jds.value_and_grad(loss)(W, x, truth)
        updates, state = OPTIMIZER.update(gradient, state, W)
        return (jds.apply_updates(W, updates), state), value

    (W, state), values = jax.lax.scan(step, (new, state), batches)
    return W, state, values[-1]


def train(W, state, rounds, truth):
    for number in rounds:
        W, state, value = one_round(W, state, number, truth)
        found = jnp.sum((W.todense() != 0) & (truth.todense() != 0))
        print(f"round {number:2d}  loss {value:.1e}  true entries found: {found}/{TRUE_ENTRIES}")
    return W, state


def main():
    keys = jax.random.split(jax.random.key(0), 3)
    values = jax.random.uniform(keys[0], (TRUE_ENTRIES,), minval=0.5, maxval=1.5)
    truth = on_places(values, random_places(keys[1], TRUE_ENTRIES))
    W = on_places(jnp.zeros(ENTRIES), random_places(keys[2], ENTRIES))

    halfway = train(W, OPTIMIZER.init(W), range(ROUNDS // 2), truth)
    with tempfile.TemporaryFile() as checkpoint:
        pickle.dump(halfway, checkpoint)
        checkpoint.seek(0)
        print("resuming from a checkpoint")
        W, _ = train(*pickle.load(checkpoint), range(ROUNDS // 2, ROUNDS), truth)

    for number in range(ROUNDS // 2, ROUNDS):
        halfway = one_round(*halfway, number, truth)[:2]
    assert jnp.array_equal(W.todense(), halfway[0].todense())
    assert jnp.abs((W - truth).todense()).max() < 0.1


if __name__ == "__main__":
    main()
