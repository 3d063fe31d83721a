"""Each constraint by itself: its set, its coordinates and its log-Jacobian."""

import contextlib
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from support import close, lenient, neighbour, x64

import jax_diffspec as jds
from jax_diffspec import constraints as c

LOW, HIGH = np.array([0, -np.inf, -2, -np.inf]), np.array([1, 3, np.inf, np.inf])


class Cubed(c.Constraint):
    """A user's own, with no more than it needs."""

    def to_free(self, value):
        return jnp.log(value - 1) / 3

    def from_free(self, free):
        return 1 + jnp.exp(free) ** 3


def is_orthonormal(x, tol):
    products = x.swapaxes(-1, -2) @ x if x.shape[-2] >= x.shape[-1] else x @ x.swapaxes(-1, -2)
    return np.abs(products - np.eye(products.shape[-1])) < tol


def is_definite(x, tol):
    roots = np.sqrt(np.diagonal(x, 0, -2, -1))
    correlations = x / roots[..., :, None] / roots[..., None, :]
    return (x == x.swapaxes(-1, -2)).all() and (np.linalg.eigvalsh(correlations) > 0).all()


def batch(value):
    return np.stack([value, value])


# A constraint, a start, and NumPy's test of a value in float64.
SETS = {
    "positive": (c.positive, [1.0, 1e-3], lambda x, tol: x > 0),
    "between": (c.between(2, 5), [2.5, 4.5], lambda x, tol: (x > 2) & (x < 5)),
    "mixed": (c.between(LOW, HIGH), batch([0.5, 1, 0, 7]), lambda x, tol: (x > LOW) & (x < HIGH)),
    "simplex": (
        c.simplex,
        batch(np.ones(3) / 3),
        lambda x, tol: (x > 0).all(-1) & (abs(x.sum(-1) - 1) < tol),
    ),
    "ordered": (c.ordered, batch([-1.0, 0.5, 4]), lambda x, tol: np.diff(x) > 0),
    "unit_norm": (
        c.unit_norm,
        batch([0.6, 0, -0.8]),
        lambda x, tol: abs(np.linalg.norm(x, axis=-1) - 1) < tol,
    ),
    "tall": (c.orthogonal, batch(np.eye(4, 2)), is_orthonormal),
    "square": (c.orthogonal, batch(-np.eye(3)), is_orthonormal),
    "wide": (c.orthogonal, -np.eye(2, 3), is_orthonormal),
    "positive_definite": (
        c.positive_definite,
        batch([[2, 1, 0], [1, 2, 0.5], [0, 0.5, 1]]),
        is_definite,
    ),
    "own": (Cubed(), [1.5, 3.0], lambda x, tol: x > 1),
}
# The entries whose density a user writes, where the others follow from them.
INDEPENDENT = {
    "simplex": lambda x: x[..., :-1],
    "positive_definite": lambda x: x[..., *np.tril_indices(3)],
}


def is_inside(name, value):
    tol = max(1e-5, 3 * float(jnp.finfo(value.dtype).eps))
    wide = np.asarray(value).astype(float)
    return np.isfinite(wide).all() and np.all(SETS[name][2](wide, tol))


def log_determinant(function, vector):
    return np.linalg.slogdet(jax.jacfwd(lambda v: function(v).ravel())(vector))[1]


class SetsTest(parameterized.TestCase):
    @parameterized.parameters(*SETS)
    @pytest.mark.every_jax
    @pytest.mark.slow
    def test_every_vector_is_allowed_and_the_start_comes_back(self, name):
        constraint, start, _ = SETS[name]
        vector, unravel = jds.ravel(jnp.array(start), constraints={"**": constraint})
        unravel = jax.jit(unravel)
        close(unravel(vector), start)
        for row in np.random.default_rng(0).normal(size=(20, vector.size)):
            self.assertTrue(is_inside(name, unravel(vector + row)))

    @parameterized.parameters(*sorted(SETS.keys() - {"unit_norm", "tall", "square", "wide"}))
    @pytest.mark.slow
    def test_the_log_jacobian_is_that_of_autodiff(self, name):
        constraint, start, _ = SETS[name]
        vector, unravel = jds.ravel(jnp.array(start), constraints={"**": constraint})
        vector += np.random.default_rng(0).normal(size=vector.size) / 2
        independent = INDEPENDENT.get(name, lambda x: x)
        expected = log_determinant(jax.jit(lambda v: independent(unravel(v))), vector)
        close(jax.jit(unravel.log_jacobian)(vector), expected, 1e-4)

    @parameterized.product(name=list(SETS), dtype=["float32", "bfloat16"])
    @pytest.mark.slow
    def test_after_any_finite_step_the_stored_value_is_inside(self, name, dtype):
        constraint, start, _ = SETS[name]
        random, start = np.random.default_rng(0), jnp.array(start, dtype)
        steps = optax.GradientTransformationExtraArgs(lambda _: (), lambda *_, step: (step, ()))
        optimizer = jds.wrap_optimizer(steps, constraints={"**": constraint})

        @jax.jit
        def take(x, state, step):
            updates, state = optimizer.update(jnp.ones_like(x), state, x, step=step)
            return optax.apply_updates(x, updates), state

        first = optimizer.init(start)
        for size in (1, 23, 200, 1e30):
            x, state = start, first
            for _ in range(25):
                step = size * random.normal(size=first.free_coordinates.shape)
                x, state = take(x, state, step.astype("float32"))
                self.assertEqual(x.dtype, dtype)
                self.assertTrue(is_inside(name, x), (size, x))
            if size == 1:
                self.assertGreater(np.abs(x - start).max(), 0.1)

    @parameterized.parameters(*SETS)
    @pytest.mark.slow
    def test_a_traced_start_outside_is_nan(self, name):
        constraint, start, _ = SETS[name]
        outside = jnp.full(np.shape(start), -7.0)
        vector = jax.jit(lambda x: jds.ravel(x, constraints={"**": constraint})[0])(outside)
        self.assertTrue(np.isnan(vector[0]))
        with self.assertRaisesRegex(ValueError, r"'x' holds .*-7.* outside .*constraints=False"):
            jds.ravel({"x": outside}, constraints={"x": constraint})

    @parameterized.parameters(*SETS)
    def test_a_copy_is_equal(self, name):
        constraint = SETS[name][0]
        self.assertIn(pickle.loads(pickle.dumps(constraint)), {constraint})
        self.assertNotEqual(constraint, c.between(0, 7))

    def test_the_coordinates_are_those_of_the_manual(self):
        within = {"**": c.between([0, None, 1, -np.inf], [4, 3, None, None])}
        vector, _ = jds.ravel(jnp.array([1.0, 1, 4, 9]), constraints=within)
        close(vector, [np.log(1 / 3), np.log(2), np.log(3), 9])

    @parameterized.parameters(contextlib.nullcontext, x64)
    @pytest.mark.slow
    def test_the_middle_of_a_range_is_zero(self, precision):
        """SciPy's first step is as long as the start, unless that is exactly zero."""
        low = np.round(np.random.default_rng(0).uniform(-20, 20, 500), 1)
        high = low + np.round(np.random.default_rng(1).uniform(0.1, 30, 500), 1)
        with precision():
            start = jnp.array(np.round((low + high) / 2, 6))
            vector, unravel = jds.ravel(start, constraints={"**": c.between(low, high)})
            close(unravel(vector), start)
            self.assertEqual(np.count_nonzero(vector), 0)

    def test_a_small_value_between_symmetric_bounds(self):
        start = jnp.array([1e-19, -1e-6, 0, 0.3])
        vector, unravel = jds.ravel(start, constraints={"**": c.between(-1, 1)})
        np.testing.assert_allclose(unravel(vector), start, rtol=1e-6)

    @pytest.mark.slow
    def test_a_square_orthogonal_matrix_keeps_its_determinant(self):
        starts = jnp.stack([jnp.eye(3), -jnp.eye(3)])
        take = functools.partial(jds.partition, constraints={"**": c.orthogonal})
        draws = np.random.default_rng(0).normal(size=(50, 2, 3, 3)).astype("float32")
        for traced in (take, jax.jit(take), jax.vmap(take)):
            _, rest = pickle.loads(pickle.dumps(traced(starts)))
            matrices = jax.jit(jax.vmap(jds.combine, (0, None)))(draws, rest)
            close(np.linalg.det(matrices), [[1, -1]] * 50)
        jds.check_grads(jax.jit(lambda x: jds.combine(x, rest)), (starts,), order=2)

    def test_bounds_may_be_traced_and_differentiated(self):
        def middle(high):
            _, unravel = jds.ravel(0.5, constraints={"**": c.between(0, high)})
            return unravel(jnp.zeros(1))

        close(jax.jit(jax.value_and_grad(middle))(3.0), (1.5, 0.5))

    def test_float64_keeps_its_digits(self):
        with x64():
            start = jnp.array([1e-200, 1 - 1e-12, 0.3])
            vector, unravel = jds.ravel(start, constraints={"**": c.between(0, 1)})
            np.testing.assert_allclose(unravel(vector), start, rtol=1e-13)

    @pytest.mark.slow
    def test_those_of_numpyro_are_as_it_defines_them(self):
        distributions = neighbour("numpyro.distributions")
        theirs = distributions.constraints
        cases = [
            (theirs.interval(1.0, 3.0), jnp.array([1.5, 2.5])),
            (theirs.simplex, jnp.array([[0.2, 0.3, 0.5]])),
            (theirs.corr_cholesky, jnp.linalg.cholesky(jnp.array([[1, 0.5], [0.5, 1]]))),
        ]
        for constraint, start in cases:
            with lenient():
                transform = distributions.biject_to(constraint)
                free, rest = jds.partition(start, constraints={"**": constraint})
                close(free, transform.inv(start))
                close(jds.combine(free + 1, rest), transform(free + 1))
                terms = transform.log_abs_det_jacobian(free, start)
                close(jds.log_jacobian(free, rest), terms.sum())
                optimizer = jds.wrap_optimizer(optax.sgd(0.1), constraints={"**": constraint})
                updates, _ = optimizer.update(start, optimizer.init(start), start)
                (slope,) = jax.vjp(transform, free)[1](start)
                close(start + updates, transform(free - 0.1 * slope))
                with self.assertRaisesRegex(ValueError, "outside NumPyro's"):
                    jds.partition(start + 7, constraints={"**": constraint})
