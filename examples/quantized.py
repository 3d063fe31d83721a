"""Train int8 weights whose tangent is a float array of the weights' shape."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_diffspec as jds


def perturb(w, t):
    """What autodiff sees. It does not round, since the slope of rounding is zero."""
    return dataclasses.replace(w, codes=w.codes + t / w.scale)


def retract(w, t):
    """What an update does. The part that rounding drops is carried over to the next update."""
    exact = jnp.clip(w.codes + w.carry + t / w.scale, -127, 127)
    codes = jnp.round(exact)
    return Quantized(codes.astype(jnp.int8), w.scale, exact - codes)


@jds.register_tangent_space(
    zero=lambda w: jnp.zeros(w.codes.shape), retract=retract, perturb=perturb
)
@dataclasses.dataclass(frozen=True)
class Quantized:
    codes: jax.Array
    scale: jax.Array
    carry: jax.Array  # in steps, between -0.5 and 0.5; only training needs it

    @classmethod
    def zeros(cls, shape, scale):
        return cls(jnp.zeros(shape, jnp.int8), jnp.float32(scale), jnp.zeros(shape))

    def value(self):
        return self.scale * self.codes


def main():
    w, codes = Quantized.zeros((), scale=1.0), []
    for _ in range(10):
        w = jax.jit(jds.apply_updates)(w, 0.21)
        codes.append(int(w.codes))
    print("the code after each update of 0.21 steps:", codes)
    assert codes == [0, 0, 1, 1, 1, 1, 1, 2, 2, 2]

    rng = np.random.default_rng(0)
    x = rng.normal(size=(256, 16))
    y = x @ rng.uniform(-1, 1, size=(16, 4))

    def loss(w):
        return jnp.mean((x @ w.value() - y) ** 2)

    optimizer = jds.wrap_optimizer(optax.adam(0.005))  # half a step at the most

    @jax.jit
    def step(w, state):
        updates, state = optimizer.update(jds.grad(loss)(w), state, w)
        return jds.apply_updates(w, updates), state

    start = w = Quantized.zeros((16, 4), scale=0.01)
    state = optimizer.init(w)
    for _ in range(800):
        w, state = step(w, state)
    print(f"loss {loss(start):.4f} -> {loss(w):.4f}, with codes of {w.codes.dtype}")
    assert loss(w) < 1e-3 * loss(start) and w.codes.dtype == jnp.int8


if __name__ == "__main__":
    main()
