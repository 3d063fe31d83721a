"""Fine-tune a small transformer with low-rank adapters on an int8 base.

It first learns to copy a sequence. Its linear layers are then quantized, and adapters alone teach
it to reverse one.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jax_diffspec as jds

TOKENS, LENGTH, WIDTH, RANK = 12, 6, 32, 4


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm
    head: eqx.nn.MLP

    def __init__(self, key):
        keys = jax.random.split(key, 4)
        self.embedding = eqx.nn.Embedding(TOKENS, WIDTH, key=keys[0])
        self.positions = eqx.nn.Embedding(LENGTH, WIDTH, key=keys[1])
        self.attention = eqx.nn.MultiheadAttention(2, WIDTH, key=keys[2])
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.head = eqx.nn.MLP(WIDTH, TOKENS, 2 * WIDTH, depth=1, key=keys[3])

    def __call__(self, tokens):
        x = jax.vmap(self.embedding)(tokens) + self.positions.weight
        return jax.vmap(self.head)(jax.vmap(self.norm)(x + self.attention(x, x, x)))


class Adapted(eqx.Module):
    """A linear layer in int8, and a low-rank correction that starts at zero."""

    codes: jax.Array
    scale: jax.Array
    bias: jax.Array | None
    lora_a: jax.Array
    lora_b: jax.Array

    def __init__(self, linear, key):
        self.scale = jnp.abs(linear.weight).max(axis=1) / 127
        self.codes = jnp.round(linear.weight / self.scale[:, None]).astype(jnp.int8)
        self.bias = linear.bias
        self.lora_a = jax.random.normal(key, (RANK, linear.in_features)) / linear.in_features**0.5
        self.lora_b = jnp.zeros((linear.out_features, RANK))

    def __call__(self, x):
        y = self.scale * (self.codes @ x) + self.lora_b @ (self.lora_a @ x)
        return y if self.bias is None else y + self.bias


def with_adapters(model, key):
    nodes, treedef = jax.tree.flatten(model, is_leaf=lambda x: isinstance(x, eqx.nn.Linear))
    pairs = zip(nodes, jax.random.split(key, len(nodes)), strict=True)
    return treedef.unflatten(Adapted(x, k) if isinstance(x, eqx.nn.Linear) else x for x, k in pairs)


def loss_and_accuracy(model, tokens, answers):
    logits = jax.vmap(model)(tokens)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, answers).mean()
    return loss, jnp.mean(logits.argmax(-1) == answers)


OPTIMIZER = optax.adamw(5e-3)


@jax.jit
def step(free, state, rest, key, order):
    """It returns only what trains, so no frozen weight is copied."""
    tokens = jax.random.randint(key, (64, LENGTH), 0, TOKENS)

    def loss(free):
        return loss_and_accuracy(jds.combine(free, rest), tokens, tokens[:, order])

    gradient, accuracy = jax.grad(loss, has_aux=True)(free)
    updates, state = OPTIMIZER.update(gradient, state, free)
    return optax.apply_updates(free, updates), state, accuracy


def train(name, model, order, steps, state=None):
    free, rest = jds.partition(model)
    if state is None:
        state = OPTIMIZER.init(free)
    for key in jax.random.split(jax.random.key(steps), steps):
        free, state, accuracy = step(free, state, rest, key, order)
    model = jds.combine(free, rest)
    size = jds.explain(model).trainable_size
    print(f"{name}: {size:,} numbers train, and {accuracy:.0%} of the tokens are right")
    assert accuracy > 0.95
    return model, state


def changed(before, after):
    paths = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(before))
    leaves = zip(paths, jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    return [path for path, old, new in leaves if not jnp.all(old == new)]


def main():
    copy, reverse = jnp.arange(LENGTH), jnp.arange(LENGTH)[::-1]
    model = Transformer(jax.random.key(0))
    model, _ = train("copying", model, copy, 30)

    base = jds.unfreeze(jds.freeze(with_adapters(model, jax.random.key(1))), "**.lora_*")
    tuned, state = train("reversing, by adapters", base, reverse, 500)
    assert all(".lora_" in path for path in changed(base, tuned))

    # The norm joins in, and the adapters keep their moments.
    wider = jds.unfreeze(tuned, "norm")
    state = jds.transfer_state(jds.wrap_optimizer(OPTIMIZER), state, tuned, wider)
    model, _ = train("reversing, with the norm too", wider, reverse, 50, state)
    assert [x for x in changed(base, model) if ".lora_" not in x] == [".norm.weight", ".norm.bias"]


if __name__ == "__main__":
    main()
