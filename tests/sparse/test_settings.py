"""Eager operations under JAX's debugging settings: what works for arrays works for matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, block, kron, plan_product, solve, tril

SETTINGS = {
    "disable_jit": jax.disable_jit,
    "enable_checks": functools.partial(jax.enable_checks, True),
    "transfer_guard": functools.partial(jax.transfer_guard, "disallow"),
    "explicit_transfer_guard": functools.partial(jax.transfer_guard, "disallow_explicit"),
    "strict_promotion": functools.partial(jax.numpy_dtype_promotion, "strict"),
}

INDICES = np.array([[1, 1], [0, 0], [0, 1], [2, 2], [0, 0]])


def matrix(dtype, batch=()):
    data = np.broadcast_to(np.array([3, 1, 2, 9, 4], dtype), (*batch, 5))
    return SparseMatrix(data, np.broadcast_to(INDICES, (*batch, 5, 2)), (2, 2))


def product_in_a_loop(A, x):
    """From the fourth time on, a product follows a plan."""
    return [A @ A for _ in range(5)][-1]


# A dense array takes each of these under every setting.
SHARED = {
    "A @ x": lambda A, x: A @ x,
    "x @ A": lambda A, x: x @ A,
    "A @ B": product_in_a_loop,
    "A + B": lambda A, x: A + A.conj(),
    "A - B": lambda A, x: A - A,
    "A * B": lambda A, x: A * A,
    "A * x": lambda A, x: A * x[(None,) * len(getattr(A, "batch_shape", A.shape[:-2]))],
    "A / x": lambda A, x: A / x[(None,) * len(getattr(A, "batch_shape", A.shape[:-2]))],
    "A * 2": lambda A, x: A * 2,
    "A / 2": lambda A, x: A / 2,
    "A + 0": lambda A, x: A + 0,
    "abs(A)": lambda A, x: abs(A),
    "A ** 2": lambda A, x: A**2,
    "A.sum()": lambda A, x: A.sum(),
    "A.sum(0)": lambda A, x: A.sum(0),
    "A.mean(0)": lambda A, x: A.mean(0),
    "A.max(-1)": lambda A, x: A.max(-1, keepdims=True),
    "A.real": lambda A, x: A.real,
    "A.map": lambda A, x: A.map(jnp.square) if isinstance(A, SparseMatrix) else jnp.square(A),
    "tril": lambda A, x: (tril if isinstance(A, SparseMatrix) else jnp.tril)(A),
    "A.astype": lambda A, x: A.astype("int16"),
    "A[0]": lambda A, x: A[0],
    "A[..., 1, :]": lambda A, x: A[..., 1, :],
    "A[..., 0, 1]": lambda A, x: A[..., 0, 1],
}


def densely(result):
    return result.todense() if isinstance(result, SparseMatrix) else result


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    ("dtype", "batch"),
    [
        ("float32", ()),
        pytest.param("uint8", (), marks=pytest.mark.sweep),
        pytest.param("float32", (2,), marks=pytest.mark.sweep),
    ],
)
@pytest.mark.slow
def test_what_an_array_takes(setting, dtype, batch):
    A = matrix(dtype, batch)
    dense = A.todense()
    x = jnp.array([[1, 2], [3, 4]], dtype)
    failures = {}
    for name, operation in SHARED.items():
        try:
            with SETTINGS[setting]():
                expected = operation(dense, x)
        except (ValueError, RuntimeError):
            continue
        try:
            with SETTINGS[setting]():
                found = densely(operation(A, x))
        except Exception as error:
            failures[name] = error
            continue
        assert found.dtype == expected.dtype, name
        np.testing.assert_allclose(found, expected, rtol=1e-6, err_msg=name)
    assert not failures, list(failures)


@pytest.mark.parametrize("setting", SETTINGS)
def test_what_only_a_matrix_has(setting):
    A = matrix("float32")
    dense, b = A.todense(), jnp.ones(2)
    operations = [
        lambda: A.T,
        lambda: A[1:],
        lambda: A.diagonal(),
        lambda: A.sum_duplicates(nse=4),
        lambda: A.with_data(A.data),
        lambda: SparseMatrix(A.data, A.indices, A.shape),
        lambda: SparseMatrix.fromdense(dense),
        lambda: kron(A, A),
        lambda: block([[A, dense]]),
        lambda: plan_product(A, A)(A, A),
        lambda: solve(A, b),
    ]
    failures = {}
    for n, operation in enumerate(operations):
        try:
            with SETTINGS[setting]():
                found = densely(operation())
        except Exception as error:
            failures[n] = error
            continue
        np.testing.assert_allclose(found, densely(operation()), rtol=1e-6)
    assert not failures, list(failures)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["disable_jit", "enable_checks", "strict_promotion"])
@pytest.mark.parametrize("method", ["direct", "cg", "gmres"])
def test_the_gradient_of_a_solve(setting, method):
    A = SparseMatrix([2.0, 4.0], [[0, 0], [1, 1]], (2, 2))
    with SETTINGS[setting]():
        gradient = jds.grad(lambda A: (A @ solve(A * A, jnp.ones(2), method)).sum())(A)
    np.testing.assert_allclose(gradient.data, [-1 / 4, -1 / 16], rtol=1e-4)


@pytest.mark.parametrize("compile", [lambda f: f, jax.jit])
def test_debug_print(compile, capsys):
    def show(A):
        jax.debug.print("{} {}", A, A.sum(1))
        jax.debug.callback(lambda A: print((A - A.T).todense().tolist()), A)

    compile(show)(matrix("int8"))
    jax.effects_barrier()
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["SparseMatrix(int8[2, 2], nse=5) [7 3]", "[[0, 2], [-2, 0]]"]
