"""Whole jobs, against certified fits, NumPyro and known moments."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
import scipy.optimize
import scipy.stats
from absl.testing import parameterized
from support import REGRESSIONS, certified, close, lenient, neighbour, x64

import jax_diffspec as jds
from jax_diffspec import constraints as c


def through_optimistix(residuals, start, within):
    free, rest = jds.partition(start, constraints=within)
    solver = optimistix.LevenbergMarquardt(1e-10, 1e-10)
    fit = optimistix.least_squares(
        lambda free, rest: residuals(jds.combine(free, rest)), solver, free, rest, max_steps=1000
    )
    return jds.combine(fit.value, rest)


def nuts(start, within, log_density, draws=4000):
    blackjax = neighbour("blackjax")
    free, rest = jds.partition(start, constraints=within)

    def of_free(free):
        return log_density(jds.combine(free, rest)) + jds.log_jacobian(free, rest)

    warmup = blackjax.window_adaptation(blackjax.nuts, of_free, target_acceptance_rate=0.9)
    (state, tuned), _ = warmup.run(jax.random.key(0), free, 500)

    def step(state, key):
        state, _ = blackjax.nuts(of_free, **tuned).step(key, state)
        return state, jds.combine(state.position, rest)

    return jax.lax.scan(step, state, jax.random.split(jax.random.key(1), draws))[1]


@pytest.mark.slow
class FittingTest(parameterized.TestCase):
    @parameterized.parameters(*REGRESSIONS)
    def test_a_certified_regression_through_optimistix(self, name):
        (_, start, values, deviations), x, y = certified(name)
        model, within = REGRESSIONS[name][0], {"**": c.positive} | REGRESSIONS[name][1]

        def residuals(params):
            return model(x, **params) - y

        with x64(), lenient():
            params = {f"b{n}": b for n, b in enumerate(start, 1)}
            fit = through_optimistix(residuals, params, within)
            vector, unravel = jds.ravel(fit, constraints=within)
            jacobian = np.asarray(jax.jit(jax.jacfwd(lambda v: residuals(unravel(v))))(vector))
            variance = np.sum(residuals(fit) ** 2) / (len(y) - len(start))
            errors = unravel.standard_errors(
                vector, variance * np.linalg.inv(jacobian.T @ jacobian)
            )
        np.testing.assert_allclose([fit[b] for b in unravel.names], values, rtol=1e-6)
        np.testing.assert_allclose([errors[b] for b in unravel.names], deviations, rtol=1e-4)


@pytest.mark.slow
class SamplingTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(lenient())

    def test_eight_schools_agrees_with_numpyro(self):
        numpyro, stats = neighbour("numpyro"), jax.scipy.stats
        dist = numpyro.distributions
        effects = jnp.array([28.0, 8, -3, 7, -1, 1, 18, 12])
        errors = jnp.array([15.0, 10, 16, 11, 9, 11, 10, 18])

        def log_density(p):
            prior = stats.norm.logpdf(p["mu"], 0, 5) + stats.cauchy.logpdf(p["tau"], 0, 5)
            fit = stats.norm.logpdf(effects, p["mu"] + p["tau"] * p["z"], errors)
            return prior + jnp.sum(stats.norm.logpdf(p["z"]) + fit)

        def model():
            mu = numpyro.sample("mu", dist.Normal(0, 5))
            tau = numpyro.sample("tau", dist.HalfCauchy(5))
            z = numpyro.sample("z", dist.Normal(jnp.zeros(8), 1))
            numpyro.sample("effects", dist.Normal(mu + tau * z, errors), obs=effects)

        ours = nuts({"mu": 0.0, "tau": 1.0, "z": jnp.zeros(8)}, {"tau": c.positive}, log_density)
        kernel = numpyro.infer.NUTS(model, target_accept_prob=0.9)
        chain = numpyro.infer.MCMC(kernel, num_warmup=500, num_samples=4000, progress_bar=False)
        chain.run(jax.random.key(2))
        for name, theirs in chain.get_samples().items():
            quartiles = [np.quantile(x, [0.25, 0.5, 0.75], axis=0) for x in (ours[name], theirs)]
            np.testing.assert_allclose(*quartiles, atol=0.15 * theirs.std())

    def test_known_distributions(self):
        alpha, scale = jnp.array([1.0, 2, 5]), jnp.array([[2, 0.5], [0.5, 1]])

        def log_density(x):
            dirichlet = jnp.sum((alpha - 1) * jnp.log(x["p"]))
            trace = jnp.trace(jnp.linalg.solve(scale, x["S"]))
            return dirichlet + (5 - 2 - 1) / 2 * jnp.linalg.slogdet(x["S"])[1] - trace / 2

        start = {"p": jnp.ones(3) / 3, "S": jnp.eye(2), "u": jnp.eye(3)[0], "Q": jnp.eye(3, 2)}
        within = {"p": c.simplex, "S": c.positive_definite, "u": c.unit_norm, "Q": c.orthogonal}
        draws = nuts(start | {"R": -jnp.eye(3)}, within | {"R": c.orthogonal}, log_density, 8000)
        close(np.linalg.det(draws["R"]), -np.ones(8000))
        close(draws["p"].mean(0), alpha / alpha.sum(), 0.01)
        np.testing.assert_allclose(draws["S"].mean(0), 5 * scale, atol=0.3)
        # On the sphere in three dimensions, each coordinate is uniform.
        for coordinate in np.hstack([draws["u"], draws["Q"].reshape(-1, 6), draws["R"][:, 0]]).T:
            self.assertLess(scipy.stats.kstest(coordinate, "uniform", (-1, 2)).statistic, 0.03)
