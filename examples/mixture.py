"""Sample the posterior of a mixture of three normal distributions, with BlackJAX's NUTS.

The density is written in natural units. The weights sum to 1, the widths are positive, and the
means are ordered, which keeps the components from swapping their labels.
"""

import dataclasses

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jax_diffspec as jds
from jax_diffspec.constraints import ordered, positive, simplex


@jds.register
@dataclasses.dataclass(frozen=True)
class Mixture:
    weights: jax.Array = jds.field(constraint=simplex)
    means: jax.Array = jds.field(constraint=ordered)
    widths: jax.Array = jds.field(constraint=positive)

    def log_posterior(self, x):
        def log_likelihood(point):
            each = stats.norm.logpdf(point, self.means, self.widths)
            return jax.nn.logsumexp(jnp.log(self.weights) + each)

        # The prior of the weights is flat.
        prior = stats.norm.logpdf(self.means, 0, 10) + stats.expon.logpdf(self.widths)
        return prior.sum() + jax.vmap(log_likelihood)(x).sum()


def sample(start, x, count):
    free, rest = jds.partition(start, constraints={})

    def log_density(free):
        return jds.combine(free, rest).log_posterior(x) + jds.log_jacobian(free, rest)

    warmup = blackjax.window_adaptation(blackjax.nuts, log_density)
    (state, tuned), _ = warmup.run(jax.random.key(0), free, 500)
    sampler = blackjax.nuts(log_density, **tuned)

    def draw(state, key):
        state, _ = sampler.step(key, state)
        return state, jds.combine(state.position, rest)

    return jax.lax.scan(draw, state, jax.random.split(jax.random.key(1), count))[1]


def main():
    truth = Mixture(np.array([0.5, 0.2, 0.3]), np.array([-5.0, 0, 6]), np.array([1, 0.5, 1.2]))
    random = np.random.default_rng(0)
    labels = random.choice(3, 600, p=truth.weights)
    x = random.normal(truth.means[labels], truth.widths[labels])

    start = Mixture(jnp.ones(3) / 3, jnp.array([-3.0, 0, 3]), jnp.ones(3))
    draws = sample(start, x, 2000)

    print(f"{'name':12}{'mean':>8}{'deviation':>11}{'true':>8}")
    for name, values in jds.split(draws)[0].items():
        for n, (column, true) in enumerate(zip(values.T, getattr(truth, name), strict=True)):
            print(f"{f'{name}[{n}]':12}{column.mean():8.3f}{column.std():11.3f}{true:8.3f}")
            assert abs(column.mean() - true) < 4 * column.std()

    # The components hardly overlap, so the labels are as good as known: the weights are Dirichlet.
    counts = np.bincount(labels) + 1
    exact = counts / counts.sum()
    np.testing.assert_allclose(draws.weights.mean(axis=0), exact, atol=0.004)
    deviations = np.sqrt(exact * (1 - exact) / (counts.sum() + 1))
    np.testing.assert_allclose(draws.weights.std(axis=0), deviations, rtol=0.1)


if __name__ == "__main__":
    main()
