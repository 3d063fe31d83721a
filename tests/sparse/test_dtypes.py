"""One generated table: each operation against the same on dense arrays, for each pair of dtypes."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_diffspec.sparse import (
    SparseMatrix,
    block,
    diags,
    kron,
    plan_product,
    sampled_product,
    softmax,
    solve,
    tril,
    triu,
)

DTYPES = ["bool", "uint8", "int8", "int16", "uint32", "int32"]
DTYPES += ["float16", "bfloat16", "float32", "complex64"]
NUMBERS = [True, 3, -2, 2.5, 1j, np.nan]
ROWS = np.array([2, 0, 2])

# A zero that is not stored stays zero where it meets NaN, so this pattern has every coordinate.
# It is in no order, with duplicates and with padding.
FULL = np.array([*np.ndindex(3, 3), (0, 0), (0, 0), (1, 2), (3, 3), (2, 1), (1, 1)])
FULL = FULL[np.random.default_rng(0).permutation(len(FULL))]
HOLED = np.where((FULL.sum(1) == 1)[:, None], 3, FULL)


def values(seed, dtype, shape, nan, large):
    """Large integers are near their limits, so sums wrap. Floats are halves, so sums are exact."""
    random = np.random.default_rng(seed)
    dtype = jnp.dtype(dtype)
    small = random.integers(-3, 4, shape)
    if dtype.kind == "b":
        return (small > -2) | nan  # XLA makes 0 of `False * nan` in some programs, and not in all
    if dtype.kind in "iu" and not large:
        return abs(small).astype(dtype)
    if dtype.kind in "iu":
        quarters = np.where(small == -3, -3, 3 - small % 2)
        return (quarters * (np.iinfo(dtype).max // 4 + 1) + random.integers(0, 2, shape)).astype(
            dtype
        )
    result = (small / 2).astype(dtype)
    if dtype.kind == "c":
        result += 1j * random.integers(-1, 2, shape)
    if nan:
        result.flat[seed] = np.nan
    return result


def matrix(seed, dtype, nan, large=True):
    """A sparse matrix, and its dense array as NumPy adds it up."""
    pattern = FULL if nan else HOLED
    data = values(seed, dtype, len(pattern), nan, large)
    dense = np.zeros((4, 4), data.dtype)
    np.add.at(dense, tuple(pattern.T), data)
    return SparseMatrix(data, pattern, (3, 3)), jnp.asarray(dense[:3, :3])


def either(sparse, dense):
    """An operation that has two spellings."""
    return lambda A, *rest: (sparse if isinstance(A, SparseMatrix) else dense)(A, *rest)


def dense_kron(a, b, *_):
    """`jnp.kron` takes no bools."""
    return (a[:, None, :, None] * b[None, :, None, :]).reshape(9, 9)


def dense_softmax(a):
    """`jax.nn.softmax` takes only floats, and would round each step to half precision."""
    dtype = (a / a).dtype
    wide = a.astype(jnp.promote_types(dtype, "float32"))
    terms = jnp.exp(wide - wide.real.max(1, keepdims=True))
    return (terms / terms.sum(1, keepdims=True)).astype(dtype)


EVERYWHERE = matrix(0, "bool", nan=True)[0]
PLANS = {nan: plan_product(*[matrix(0, "bool", nan)[0]] * 2) for nan in (False, True)}

OF_ONE = {
    "A": lambda A: A,
    "-A": operator.neg,
    "abs(A)": abs,
    "A.T": lambda A: A.T,
    "A.conj()": lambda A: A.conj(),
    "A + 0": lambda A: A + 0,
    "0 - A": lambda A: 0 - A,
    "sum([A, A.T])": lambda A: sum([A, A.T]),
    "A ** 2": lambda A: A**2,
    "A ** 2.0": lambda A: A**2.0,
    "A.sum()": lambda A: A.sum(),
    "A.sum(0)": lambda A: A.sum(0),
    "(A + A.T).sum(1)": lambda A: (A + A.T).sum(1),
    "A.diagonal()": lambda A: A.diagonal(),
    "A.sum(1, keepdims)": lambda A: A.sum(1, keepdims=True),
    "A.mean(0)": lambda A: A.mean(0),
    "A.max(1)": lambda A: A.real.max(1),  # complex NaN has no place in the order
    "A.min()": lambda A: A.real.min(),
    "A.trace()": lambda A: A.trace(),
    "A.real": lambda A: A.real,
    "A.imag": lambda A: A.imag,
    "tril": either(tril, jnp.tril),
    "triu": either(lambda A: triu(A, 1), lambda A: jnp.triu(A, 1)),
    "A.map": either(lambda A: A.map(jnp.cos), jnp.cos),
    "softmax": either(softmax, dense_softmax),
    "A.sum_duplicates()": either(SparseMatrix.sum_duplicates, lambda A: A),
    "A[0]": lambda A: A[0],
    "A[1:]": lambda A: A[1:],
    "A[rows, cols]": lambda A: A[ROWS, ROWS[::-1]],
}
for number in NUMBERS:
    OF_ONE[f"{number} * A"] = lambda A, number=number: number * A
    OF_ONE[f"A / {number}"] = lambda A, number=number: A / number

# These take two matrices, a dense array of the second's dtype, and a plan of their product.
OF_TWO = {
    "A + B": lambda A, B, x, plan: A + B,
    "A - B": lambda A, B, x, plan: A - B,
    "A * B": lambda A, B, x, plan: A * B,
    "plan(A, B)": either(lambda A, B, x, plan: plan(A, B), lambda A, B, x, plan: A @ B),
    "A @ B": lambda A, B, x, plan: A @ B,
    "kron": either(lambda A, B, *_: kron(A, B), dense_kron),
    "block": either(lambda A, B, *_: block([[A, B]]), lambda A, B, *_: jnp.block([[A, B]])),
    "diags @ A": either(lambda A, B, x, _: diags(x[0]) @ A, lambda A, B, x, _: x[0, :, None] * A),
    "sampled_product": either(
        lambda A, B, x, _: sampled_product(A.todense(), x, EVERYWHERE), lambda A, B, x, _: A @ x.T
    ),
    "A @ x": lambda A, B, x, plan: A @ x,
    "A @ v": lambda A, B, x, plan: A @ x.diagonal(),
    "x @ A": lambda A, B, x, plan: x @ A,
    "A * x": lambda A, B, x, plan: A * x,
    "A / x": lambda A, B, x, plan: A / jnp.where(x.astype(bool), x, jnp.ones_like(x)),
    "A.astype": lambda A, B, x, plan: (abs(A) if A.dtype.kind == "c" else A).astype(x.dtype),
}


def densely(result):
    return result.todense() if isinstance(result, SparseMatrix) else result


def compare(operations, mode, sparse, dense, rest=()):
    """`mode` says what is traced: nothing, the values, or the patterns too."""
    expected = {}
    for name, operation in operations.items():
        try:
            expected[name] = operation(*dense, *rest)
        except TypeError:
            with pytest.raises(TypeError, match=r"bools.*astype"):
                operation(*sparse, *rest)
    if mode == "patterns":
        expected.pop("A @ B", None)  # which takes a plan there

    def run(sparse, rest):
        return {name: operations[name](*sparse, *rest) for name in expected}

    def run_on_values(data):
        return run([A.with_data(own) for A, own in zip(sparse, data, strict=True)], rest)

    if mode == "values":
        found = jax.jit(run_on_values)([A.data for A in sparse])
    else:
        found = (jax.jit(run) if mode == "patterns" else run)(sparse, rest)
    found = {name: densely(result) for name, result in found.items()}
    wrong = [name for name in expected if not agree(found[name], expected[name])]
    assert not wrong, {name: (found[name], expected[name]) for name in wrong}


def agree(found, expected):
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    if not jnp.issubdtype(found.dtype, jnp.inexact):
        return np.array_equal(found, expected)
    rounding = 4 * float(jnp.finfo(found.dtype).eps)
    found, expected = np.asarray(found).astype(complex), np.asarray(expected).astype(complex)
    scale = abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, 0, rounding * scale, equal_nan=True)


def compare_pair(first, second, mode, nan):
    large = "float16" not in (first, second)  # it could not hold their products
    A, a = matrix(1, first, nan, large)
    B, b = matrix(2, second, nan, large)
    x = jnp.asarray(values(3, second, (3, 3), nan, large))
    compare(OF_TWO, mode, (A, B), (a, b), (x, PLANS[nan]))


def row(*cell, quick, sweep=False):
    marks = [pytest.mark.slow, pytest.mark.sweep] if sweep else [pytest.mark.slow]
    return pytest.param(*cell, marks=() if quick else marks)


MODES = "nothing", "values", "patterns"
PAIRS = list(itertools.product(DTYPES, DTYPES))
QUICK = [("bool", "float32"), ("float32", "uint8"), ("int8", "int32")]


def modes_of(first, second):
    """Compiling is what takes the time, so a pair and its mirror image share the traced modes."""
    return "nothing", "patterns" if first <= second else "values"


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [
        row(dtype, mode, quick=dtype in ("bool", "uint8") and mode == "nothing")
        for dtype, mode in itertools.product(DTYPES, MODES)
        if mode != "values" or dtype in ("bool", "uint8")
    ],
)
def test_one_matrix(dtype, mode):
    A, a = matrix(1, dtype, nan=True)
    compare(OF_ONE, mode, [A], [a])


@pytest.mark.parametrize(
    ("first", "second", "mode"),
    [
        row(*pair, mode, quick=pair in QUICK, sweep="bool" not in pair)
        for pair in PAIRS
        for mode in modes_of(*pair)
    ],
)
def test_two_operands(first, second, mode):
    compare_pair(first, second, mode, nan=True)
    if mode == "nothing":
        compare_pair(first, second, mode, nan=False)


@pytest.mark.parametrize("compile", [lambda f: f, jax.jit])
def test_a_batch_of_graphs(compile):
    (A, a), (B, b) = matrix(1, "bool", nan=False), matrix(2, "bool", nan=True)
    batch = jax.tree.map(lambda *each: jnp.stack(each), A, B)

    def counts(graphs):
        return densely(graphs.sum(0)), graphs @ jnp.arange(3.0)

    for found, expected in zip(compile(counts)(batch), counts(jnp.stack([a, b])), strict=True):
        assert agree(found, expected)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32"])
@pytest.mark.parametrize("order", [[0, 1, 2], [0, 0, 1], [2, 0, 2], [2, 1, 0], [0, 3, 0]])
def test_the_shortcuts_miss_no_duplicate(dtype, order):
    """Patterns in order, and small wide integers, need no sort."""
    indices = np.array([[0, 1], [1, 0], [1, 1], [2, 2]])[order]
    for size in (1, 2**30):
        A = SparseMatrix(np.full(3, size + 200).astype(dtype), indices, (2, 2))
        expected = np.asarray(A.todense()).astype("float32").sum(1)
        np.testing.assert_allclose(row_sums(A), expected)
        np.testing.assert_allclose(jax.jit(row_sums)(A), expected)


def row_sums(A):
    return A @ np.ones(2, "float32")


@pytest.mark.parametrize("compile", [lambda f: f, jax.jit])
def test_a_repeated_edge_carries_infinity_and_one_derivative(compile):
    A = SparseMatrix([True, True], [[0, 0], [0, 0]], (1, 1))
    assert compile(operator.matmul)(A, jnp.full(1, jnp.inf)) == jnp.inf
    assert compile(jax.grad(lambda x, A: (A @ x)[0]))(jnp.ones(1), A) == 1


def test_a_solve_counts_an_edge_once():
    assert solve(SparseMatrix([True, True], [[0, 0], [0, 0]], (1, 1)), jnp.full(1, 3.0)) == 3


def test_weakly_typed_values_promote_as_their_dense_array():
    A = SparseMatrix(jnp.full(1, 2.0), [[0, 0]], (1, 1))
    x = jnp.ones(1, "bfloat16")
    assert (A @ x).dtype == (A * x).dtype == (A.todense() @ x).dtype


def test_a_stored_zero_meets_nan():
    A, x = SparseMatrix([0.0], [[0, 0]], (2, 2)), jnp.full((2, 2), jnp.nan)
    np.testing.assert_array_equal(A @ x, [[np.nan, np.nan], [0, 0]])
    np.testing.assert_array_equal(x @ A, [[np.nan, 0], [np.nan, 0]])
