"""Losses drawn at random from lookups, casts and several arguments, against jax.grad."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from support import leaves_close

import jax_diffspec as jds

LOOKUPS = [
    lambda x, i, j: x[i],
    lambda x, i, j: x[i, j],
    lambda x, i, j: x[i[0]],
    lambda x, i, j: x[i[0], j[0]],
    lambda x, i, j: x[i, 1:],
    lambda x, i, j: x[1:5:2, 1],
    lambda x, i, j: x.at[i, j].get(mode="clip"),
    lambda x, i, j: x.at[i, j].get(mode="fill", fill_value=0),
    lambda x, i, j: jnp.take(x, i, axis=0, mode="wrap"),
    lambda x, i, j: jnp.take_along_axis(x, i[None], axis=0, fill_value=0),
    lambda x, i, j: jax.lax.dynamic_slice(x, (i[0], j[0]), (2, 2)),
    lambda x, i, j: jax.vmap(lambda a, b: jax.lax.dynamic_slice(x, (a, b), (2, 1)))(i, j),
]
WRAPPERS = [lambda f: f, jax.jit, jax.checkpoint]
DTYPES = ["float32", "complex64", "float16", "bfloat16"]


def draw(rng, choices):
    return choices[rng.integers(len(choices))]


def random_term(rng, count):
    """A function of all the tables, which casts one and looks it up once or twice."""
    number = rng.integers(count)
    casts = [draw(rng, DTYPES) for _ in range(rng.integers(3))]
    lookups = [draw(rng, LOOKUPS) for _ in range(rng.integers(1, 3))]

    def term(tables, i, j):
        table = tables[number]
        for dtype in casts:
            table = table.astype(dtype)
        found = jnp.concatenate([lookup(table, i, j).ravel() for lookup in lookups])
        # Small whole weights keep each sum exact in every dtype, so the order of sums is no matter.
        weights = np.arange(found.size) % 3 + 1 + 1j * (np.arange(found.size) % 2 + 1)
        return jnp.sum(found.astype("complex64") * weights).real

    return draw(rng, WRAPPERS)(term)


class RandomLossesTest(parameterized.TestCase):
    def check(self, seed):
        rng = np.random.default_rng(seed)
        count = int(rng.integers(1, 4))
        tables = [jnp.ones((6, 3), draw(rng, DTYPES[:3])) for _ in range(count)]
        terms = [random_term(rng, count) for _ in range(3)]
        argnums = tuple(int(n) for n in rng.permutation(count))
        chosen = (True, *(bool(x) for x in rng.integers(2, size=count - 1)))
        indices = rng.integers(-8, 8, size=3), rng.integers(-5, 5, size=3)

        @jax.jit
        def both(tables, i, j):
            def loss(*tables):
                return sum(term(tables, i, j) for term in terms)

            return jds.grad(loss, argnums, rows=chosen)(*tables), jax.grad(loss, argnums)(*tables)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[cC]asting.*complex")
            ours, dense = both(tables, *indices)
        for gradient, expected, is_chosen in zip(ours, dense, chosen, strict=True):
            self.assertEqual(isinstance(gradient, jds.Rows), is_chosen)
            gradient = gradient.todense() if isinstance(gradient, jds.Rows) else gradient
            self.assertEqual(gradient.dtype, expected.dtype)
            np.testing.assert_array_equal(gradient, expected)

    @parameterized.parameters(range(2))
    @pytest.mark.every_jax
    def test_a_few(self, seed):
        self.check(seed)

    @parameterized.parameters(range(2, 32))
    @pytest.mark.slow
    @pytest.mark.sweep
    def test_many(self, seed):
        self.check(seed)

    @parameterized.parameters(((True, False),), (lambda _, x: len(x) > 2,))
    def test_arguments_of_one_form_are_chosen_apart(self, selector):
        def loss(a, b):
            return a[0] * b[0]

        args = jnp.ones(3), jnp.ones(2)
        first, second = jds.grad(loss, (0, 1), rows=selector)(*args)
        self.assertIsInstance(first, jds.Rows)
        self.assertIsInstance(second, jax.Array)
        self.assertIs(jds.grad(loss, (0, 1), wrt=selector)(*args)[1], jds.NoTangent)

    @pytest.mark.every_jax
    def test_a_traced_column_that_is_out_of_range(self):
        args = jnp.ones((6, 2)), 1, -3
        rows = jax.jit(jds.grad(lambda x, i, j: x[i, j], rows=True))(*args)
        leaves_close(rows.todense(), jax.jit(jax.grad(lambda x, i, j: x[i, j]))(*args))

    @parameterized.parameters(
        ("rev", lambda g: g[::-1]),
        ("neg", jnp.negative),
        ("add", lambda g: g + 1),
        ("max", lambda g: jnp.maximum(g, 0)),
        ("convert_element_type", lambda g: g.astype(int).astype("f")),
    )
    def test_a_step_that_is_not_known_to_be_safe_is_refused_by_its_name(self, name, backward):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
        with self.assertRaisesRegex(ValueError, f"comes from '{name}'.*not known.*out of rows="):
            jds.grad(lambda x: identity(x)[np.array([1, 2])].sum(), rows=True)(jnp.ones((6, 2)))
