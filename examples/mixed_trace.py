"""Gradient steps on a probabilistic trace of floats, ints, bools and a key, by jax.tree.map."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds


@jds.register(tangent="choices")
@dataclasses.dataclass(frozen=True)
class Trace:
    choices: dict  # its floats are differentiated; its ints and bools are not
    observed: jax.Array  # floats, but data
    key: jax.Array


def log_density(trace):
    """The library author's view: even a user's plain `jax.grad` must not move the data."""
    trace = jds.stop_constants(trace)
    means, cluster, outlier = (trace.choices[name] for name in ("means", "cluster", "outlier"))
    misfit = jnp.where(outlier, 0.0, trace.observed - means[cluster])
    return -0.5 * (jnp.sum(means**2) + jnp.sum(misfit**2))


@jax.jit
def climb(trace):
    def step(trace, _):
        gradient = jds.grad(log_density)(trace)
        return jax.tree.map(lambda p, g: p + 0.1 * g, trace, gradient), None

    return jax.lax.scan(step, trace, length=100)[0]


def main():
    choices = {
        "means": jnp.zeros(2),
        "cluster": jnp.array([0, 0, 1, 1, 1]),
        "outlier": jnp.array([False, False, False, False, True]),
        "draws": jnp.int32(16777217),  # float32 cannot hold this
    }
    trace = Trace(choices, jnp.array([1.0, 2.0, -4.0, -5.0, 50.0]), jax.random.key(0))
    print(jds.explain(trace))

    best = climb(trace)
    print("most probable means:", best.choices["means"])
    np.testing.assert_allclose(best.choices["means"], [3 / 3, -9 / 3], rtol=1e-5)
    for name in ("cluster", "outlier", "draws"):
        np.testing.assert_array_equal(best.choices[name], choices[name], strict=True)
    assert best.key == trace.key and np.array_equal(best.observed, trace.observed)

    plain = jax.grad(log_density, allow_int=True)(trace)
    print("jax.grad in the observations:", plain.observed)
    assert not plain.observed.any() and plain.choices["means"].all()


if __name__ == "__main__":
    main()
