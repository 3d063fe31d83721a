"""Fit the relaxation rates of the Bloch equations with diffrax.

Each instance chooses its fixed arrays by passing NumPy ones. The choice is recorded once, outside
`jit`, where NumPy and JAX arrays can still be told apart.
"""

import dataclasses

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_diffspec as jds

FIELDS = ("rates", "field", "equilibrium")
TIMES = np.linspace(0, 2, 20)


@jds.register(tangent=FIELDS)
@dataclasses.dataclass(frozen=True)
class Bloch:
    rates: jax.Array  # 1/T1 and 1/T2
    field: jax.Array
    equilibrium: jax.Array


# A module brings its own flatten and cannot be frozen, so it keeps the choice in a static field.
@jds.register(tangent=lambda module: module.free)
class BlochModule(eqx.Module):
    rates: jax.Array
    field: jax.Array
    equilibrium: jax.Array
    free: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, rates, field, equilibrium):
        self.rates, self.field, self.equilibrium = rates, field, equilibrium
        self.free = tuple(n for n in FIELDS if not isinstance(getattr(self, n), np.ndarray))


def magnetisation(model):
    def change(t, m, model):
        rest = jnp.array([0.0, 0.0, model.equilibrium])
        return jnp.cross(m, model.field) - model.rates[jnp.array([1, 1, 0])] * (m - rest)

    term, solver, at = diffrax.ODETerm(change), diffrax.Heun(), diffrax.SaveAt(ts=TIMES)
    start = jnp.array([1.0, 0.0, 0.0])
    return diffrax.diffeqsolve(term, solver, 0, 2, 0.02, start, model, saveat=at, max_steps=128).ys


def fit(model, observed):
    optimizer = jds.wrap_optimizer(optax.adamw(0.05, weight_decay=1e-4))

    @jax.jit
    def step(model, state):
        gradient = jds.grad(lambda model: jnp.mean((magnetisation(model) - observed) ** 2))(model)
        updates, state = optimizer.update(gradient, state, model)
        return jds.apply_updates(model, updates), state

    state = optimizer.init(model)
    for _ in range(300):
        model, state = step(model, state)
    return model


def main():
    rates, field = np.float32([0.8, 1.7]), np.float32([0, 0, 6])
    observed = magnetisation(Bloch(rates, field, np.array(1.5, np.float32)))
    for model in [
        jds.freeze_numpy(Bloch(jnp.ones(2), field, np.array(1.5, np.float32))),
        BlochModule(jnp.ones(2), field, jnp.array(1.2, jnp.float32)),
    ]:
        fitted = fit(model, observed)
        print(
            f"{type(model).__name__} trains {list(jds.split(model)[0])}: "
            f"rates {fitted.rates}, equilibrium {fitted.equilibrium:.3f}"
        )
        np.testing.assert_allclose(fitted.rates, rates, rtol=1e-2)
        assert np.array_equal(fitted.field, field)


if __name__ == "__main__":
    main()
