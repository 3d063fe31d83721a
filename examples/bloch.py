"""Fit a relaxation rate of the Bloch equations with diffrax.

The model is made of plain Equinox modules. What is known is passed as NumPy arrays, and
`freeze_numpy` records that once, outside `jit`, where they can still be told from JAX's.
"""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_diffspec as jds

TIMES = np.linspace(0, 2, 20)


class Tissue(eqx.Module):
    r1: jax.Array
    r2: jax.Array
    equilibrium: jax.Array

    def relaxation(self, m):
        rest = jnp.array([0.0, 0.0, self.equilibrium])
        return jnp.array([self.r2, self.r2, self.r1]) * (rest - m)


class Scan(eqx.Module):
    tissue: Tissue
    field: jax.Array

    def __call__(self, start):
        term = diffrax.ODETerm(lambda t, m, s: jnp.cross(m, s.field) + s.tissue.relaxation(m))
        solver, at = diffrax.Heun(), diffrax.SaveAt(ts=TIMES)
        return diffrax.diffeqsolve(
            term, solver, 0, 2, 0.02, start, self, saveat=at, max_steps=128
        ).ys


def main():
    start, field = jnp.array([1.0, 0.0, 0.0]), np.float32([0, 0, 6])
    r1 = 1 / np.array(1.25, np.float32)
    observed = Scan(Tissue(r1, 1.7, 1.5), field)(start)

    model = jds.freeze_numpy(Scan(Tissue(r1, r2=jnp.array(1.0), equilibrium=jnp.array(1.0)), field))
    print(jds.explain(model))
    optimizer = jds.wrap_optimizer(optax.adamw(0.05, weight_decay=1e-4))

    @jax.jit
    def step(model, state):
        gradient = jds.grad(lambda model: jnp.mean((model(start) - observed) ** 2))(model)
        updates, state = optimizer.update(gradient, state, model)
        return jds.apply_updates(model, updates), state

    state = optimizer.init(model)
    for _ in range(200):
        model, state = step(model, state)

    print(f"r2 {model.tissue.r2:.3f}, equilibrium {model.tissue.equilibrium:.3f}")
    np.testing.assert_allclose([model.tissue.r2, model.tissue.equilibrium], [1.7, 1.5], rtol=1e-2)
    assert model.tissue.r1 == r1 and np.array_equal(model.field, field)


if __name__ == "__main__":
    main()
