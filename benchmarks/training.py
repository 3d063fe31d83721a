"""A jitted training step, beside the same step written by hand in plain JAX."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from timing import compare, print_machine, race

import jax_diffspec as jds
from jax_diffspec.constraints import between, only, positive

ADAMW = optax.adamw(1e-3)


def stepping(step: Any, *carry: Any, fixed: tuple[Any, ...] = ()) -> Callable[[], Any]:
    """A function that takes one more step. It has its own copy of what the step may donate."""
    current = jax.tree.map(jnp.copy, carry)

    def run() -> Any:
        nonlocal current
        current = step(*current, *fixed)
        return current

    return run


def plain_step(loss: Callable[..., Any]) -> Callable[..., Any]:
    def step(params: Any, state: Any, *fixed: Any) -> Any:
        updates, state = ADAMW.update(jax.grad(loss)(params, *fixed), state, params)
        return optax.apply_updates(params, updates), state

    return step


def wrapped_step(loss: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
    def step(params: Any, state: Any, *fixed: Any) -> Any:
        updates, state = optimizer.update(jds.grad(loss)(params, *fixed), state, params)
        return jds.apply_updates(params, updates), state

    return step


def report(title: str, contenders: dict[str, Callable[[], Any]], rounds: int) -> None:
    """The median and the worst of five races."""
    races = [race(contenders, rounds) for _ in range(5)]
    print(f"{title}; by hand, {statistics.median(x['by hand'] for x in races) * 1e3:.1f} ms")
    for name in list(contenders)[1:]:
        ratios = [seconds[name] / seconds["by hand"] for seconds in races]
        print(f"  {name}: median {statistics.median(ratios):.2f}x, worst {max(ratios):.2f}x")


def frozen_base(rounds: int) -> None:
    width, keys = 2048, jax.random.split(jax.random.key(0), 14)
    base = [jax.random.normal(key, (width, width)) / width**0.5 for key in keys[2:]]
    adapter = {"down": jax.random.normal(keys[0], (width, 8)), "up": jnp.zeros((8, width))}
    x = jax.random.normal(keys[1], (16, width))

    def loss(params: Any, x: jax.Array) -> jax.Array:
        for weight in params["base"][:-1]:
            x = jnp.tanh(x @ weight)
        low_rank = x @ params["adapter"]["down"] @ params["adapter"]["up"]
        return jnp.mean((x @ params["base"][-1] + low_rank) ** 2)

    params = jds.freeze({"base": base, "adapter": adapter}, "base")
    free, rest = jds.partition(params)
    optimizer = jds.wrap_optimizer(ADAMW)
    by_hand = plain_step(lambda adapter, base, x: loss({"base": base, "adapter": adapter}, x))
    halves = plain_step(lambda free, rest, x: loss(jds.combine(free, rest), x))
    whole, start = wrapped_step(loss, optimizer), (params, optimizer.init(params))
    contenders = {
        "by hand": stepping(jax.jit(by_hand), adapter, ADAMW.init(adapter), fixed=(base, x)),
        "partition": stepping(jax.jit(halves), free, ADAMW.init(free), fixed=(rest, x)),
        "the model, donated": stepping(jax.jit(whole, donate_argnums=0), *start, fixed=(x,)),
        "the model, copied": stepping(jax.jit(whole), *start, fixed=(x,)),
    }
    report(f"an adapter on {jds.explain(params).fixed_size:,} frozen weights", contenders, rounds)


def donating(step: Callable[..., Any]) -> Any:
    return jax.jit(step, donate_argnums=(0, 1))


def three_new_rows(rounds: int) -> None:
    keys = jax.random.split(jax.random.key(0))
    table = jax.random.normal(keys[0], (50_257, 768)) / 768**0.5
    tokens = jax.random.randint(keys[1], (65,), len(table) - 20, len(table))

    def loss(table: jax.Array, tokens: jax.Array) -> Any:
        logits = jnp.tanh(table[tokens[:-1]]) @ table.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()

    def by_hand(table: jax.Array, state: Any, tokens: jax.Array) -> Any:
        updates, state = ADAMW.update(jax.grad(loss)(table, tokens)[-3:], state, table[-3:])
        return table.at[-3:].add(updates), state

    optimizer = jds.wrap_optimizer(ADAMW, constraints={"**": only(slice(-3, None))})
    ours = donating(wrapped_step(loss, optimizer))
    contenders = {
        "by hand": stepping(donating(by_hand), table, ADAMW.init(table[-3:]), fixed=(tokens,)),
        "only": stepping(ours, table, optimizer.init(table), fixed=(tokens,)),
    }
    report("three rows of a 50,257 by 768 table, with a tied output", contenders, rounds)


def positive_layer(rounds: int) -> None:
    keys = jax.random.split(jax.random.key(0))
    logs = jax.random.normal(keys[0], (1024, 1024)) - 4
    weight, x = jnp.exp(logs), jax.random.normal(keys[1], (256, 1024))

    def loss(weight: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.mean((jnp.tanh(x @ weight) - x) ** 2)

    by_hand = donating(plain_step(lambda logs, x: loss(jnp.exp(logs), x)))
    optimizer = jds.wrap_optimizer(ADAMW, constraints={"**": positive})
    ours = donating(wrapped_step(loss, optimizer))
    contenders = {
        "by hand": stepping(by_hand, logs, ADAMW.init(logs), fixed=(x,)),
        "positive": stepping(ours, weight, optimizer.init(weight), fixed=(x,)),
    }
    report("a positive 1024 by 1024 layer, with a batch of 256", contenders, rounds)


def cheap_loss(rounds: int) -> None:
    """The loss is entrywise, so that nothing hides the cost of the constraint."""
    free = jax.random.normal(jax.random.key(0), (100_000,))

    def loss(values: jax.Array) -> jax.Array:
        return jnp.sum((values - 0.3) ** 2)

    def eight_times(step: Callable[..., Any]) -> Any:
        def steps(*carry: Any) -> Any:
            return jax.lax.scan(lambda carry, _: (step(*carry), None), carry, length=8)[0]

        return donating(steps)

    def race_with(constraint: Any, from_free: Callable[[jax.Array], jax.Array]) -> None:
        optimizer = jds.wrap_optimizer(ADAMW, constraints={"**": constraint})
        by_hand = eight_times(plain_step(lambda free: loss(from_free(free))))
        ours, values = eight_times(wrapped_step(loss, optimizer)), from_free(free)
        contenders = {
            "by hand": stepping(by_hand, free, ADAMW.init(free)),
            str(constraint): stepping(ours, values, optimizer.init(values)),
        }
        report("eight steps on 100,000 entries, with an entrywise loss", contenders, rounds)

    race_with(positive, jnp.exp)
    race_with(between(0, 1), jax.nn.sigmoid)


def many_frozen_layers(rounds: int) -> None:
    """The arrays are tiny, so that the time goes into passing them to `jit` and back."""
    plain = {f"layer{n}": {"w": jnp.ones((4, 4)), "b": jnp.ones(4)} for n in range(200)}
    frozen = jds.freeze(plain, "!layer199")
    labels = {name: "train" if name == "layer199" else "fixed" for name in plain}
    masked = optax.partition({"train": ADAMW, "fixed": optax.set_to_zero()}, labels)
    optimizer = jds.wrap_optimizer(ADAMW)

    def loss(params: Any) -> jax.Array:
        return jnp.sum((params["layer199"]["w"] @ params["layer0"]["b"]) ** 2)

    def masked_step(params: Any, state: Any) -> Any:
        updates, state = masked.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    def twenty_times(step: Any, *carry: Any) -> Callable[[], Any]:
        run = stepping(step, *carry)
        return lambda: [run() for _ in range(20)][-1]

    same = jax.jit(lambda params: (params,))
    name = "200 frozen layers into jit and out, over a plain dict"
    compare(name, twenty_times(same, frozen), twenty_times(same, plain), rounds)
    ours = twenty_times(donating(wrapped_step(loss, optimizer)), frozen, optimizer.init(frozen))
    theirs = twenty_times(donating(masked_step), plain, masked.init(plain))
    compare("a step of the last layer, over optax.partition", ours, theirs, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    print_machine()
    frozen_base(options.rounds)
    three_new_rows(options.rounds)
    positive_layer(options.rounds)
    cheap_loss(options.rounds)
    many_frozen_layers(options.rounds)
