"""Attention, reductions and SciPy's spellings, beyond what the generated tables compare."""

import itertools
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from support import close, mesh, using
from untidy_matrices import SHAPE, dense, densified, untidy

import jax_diffspec as jds
from jax_diffspec import sparse
from jax_diffspec.sparse import SparseMatrix, diags, eye, sampled_product, softmax, tril

MODES = pytest.mark.parametrize("compile", [lambda f: f, jax.jit], ids=["eager", "jit"])


@MODES
def test_each_entry_keeps_its_slot_and_a_repeat_becomes_padding(compile):
    A = SparseMatrix([1.0, 2, 4, 8], [[1, 0], [0, 1], [1, 0], [2, 2]], (2, 2))

    def results(A):
        return A.map(jnp.negative), softmax(A), sampled_product(jnp.eye(2), jnp.ones((2, 2)), A)

    for result, values in zip(compile(results)(A), [[-5, -2], [1, 1], [1, 1]], strict=True):
        assert result.data.tolist() == [*values, 0, 0]
        assert (result.row.tolist(), result.col.tolist()) == ([1, 0, 2, 2], [0, 1, 2, 2])


@pytest.mark.every_jax
def test_no_duplicate_is_missed_among_many_entries_out_of_order():
    indices = np.random.default_rng(0).integers(0, 300, (40_000, 2))
    A = SparseMatrix(np.ones(len(indices)), indices, (300, 300))
    merged = jax.jit(lambda A: A.map(jnp.square))(A)
    _, first_slots, counts = np.unique(indices, return_index=True, return_counts=True, axis=0)
    expected = np.zeros(len(indices))
    expected[first_slots] = counts**2
    np.testing.assert_array_equal(merged.data, expected)


@pytest.mark.every_jax
def test_padding_reaches_no_derivative_of_what_a_function_closes_over():
    def total(weight, A):
        return A.map(lambda x: weight * jnp.log(x - 1)).sum()

    A = SparseMatrix([0, 3.0], [[2, 2], [0, 1]], (2, 2))
    by_weight, by_matrix = jax.jit(jds.grad(total, (0, 1)))(2.0, A)
    close(by_weight, np.log(2))
    close(by_matrix.data, [0, 1])
    nothing = SparseMatrix([0.0], [[2, 2]], (2, 2))
    assert jax.grad(lambda w: nothing.map(lambda x: w * jnp.log(x)).sum())(2.0) == 0


@MODES
@pytest.mark.parametrize(
    "function",
    [
        *(lambda x: x / x.sum(), jax.nn.standardize, jax.nn.softmax, jnp.cumsum, jnp.sort),
        lambda x: jax.lax.cond(True, jax.nn.softmax, jnp.sin, x),
    ],
)
def test_a_function_that_would_count_the_padding_is_refused(compile, function):
    with pytest.raises(ValueError, match="combines the values"):
        compile(lambda A: A.map(function))(untidy(0))


@pytest.mark.every_jax
def test_functions_of_one_value_may_use_products_sums_and_tables():
    weights = jnp.array([0.5, -1.0, 2.0])
    A = SparseMatrix([0.25, 1.5, np.nan, 0.75], [[0, 0], [0, 1], [2, 2], [1, 1]], (2, 2))
    for function in (
        jax.vmap(lambda x: jax.nn.softmax(x * weights).cumsum() @ weights),
        lambda x: jnp.interp(x, jnp.arange(3.0), weights),
        lambda x: jax.lax.map(jnp.sin, x),
        np.log,
    ):
        close(A.map(function).data, np.insert(function(jnp.array([0.25, 1.5, 0.75])), 2, 0))


def test_a_function_is_called_once_and_anew_each_time():
    factors = iter([2, 3])

    def scaled(x):
        return next(factors) * x

    assert [eye(2).map(scaled).sum() for _ in range(2)] == [4, 6]


@pytest.mark.nnx
def test_a_layer_with_state_can_be_mapped():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    ours, theirs = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    for _ in range(2):
        close(eye(20).map(ours).data, theirs(jnp.ones(20)))


def integers_in(function, *args):
    """The size of the largest array of integers that a program computes and uses."""
    text = jax.jit(function).lower(*args).as_text()
    shapes = re.findall(r"tensor<((?:\d+x)+)u?i32>", text)
    return max(np.prod([int(size) for size in shape.split("x")[:-1]]) for shape in shapes)


@pytest.mark.parametrize(
    "then",
    [lambda S, _: S, lambda S, _: S.T, lambda S, _: sparse.tril(S), operator.add, operator.mul],
)
def test_heads_are_searched_for_repeats_once(then):
    def weights(A, data):
        return softmax(then(A.with_data(data), A))

    def greatest(A, heads):
        return weights(A, heads).max(-1)

    A = SparseMatrix(np.ones(50), np.random.default_rng(0).integers(0, 4, (50, 2)), (4, 4))
    heads = jax.random.normal(jax.random.key(0), (7, 50))
    assert integers_in(greatest, A, heads) < heads.size
    close(jax.jit(greatest)(A, heads), [weights(A, x).todense().max(1) for x in heads])


def test_heads_outlive_the_pattern_that_they_repeat():
    A = untidy(0)
    expected = 2 * densified(A).sum(1)
    heads = A.with_data(jnp.stack([A.data, A.data]))
    A.indices.delete()  # as a donation does
    close(heads.sum((0, 2)), expected)


@pytest.mark.every_jax
def test_vmap_over_pairs_reads_the_entries_once():
    def entries(A, rows, cols):
        return jax.vmap(jax.vmap(lambda i, j: A[i, j], (None, 0)), (0, None))(rows, cols)

    A, rows, cols = untidy(30), jnp.array([2, 0, 1, 0]), jnp.array([3, 1, 0, 2, 1])
    assert integers_in(entries, A, rows, cols) < len(rows) * A.nse

    def with_gradient(pick):
        values, pull = jax.vjp(lambda data: pick(A.with_data(data)) ** 2, A.data)
        return values, *pull(jnp.ones_like(values))

    expected = with_gradient(lambda A: densified(A)[rows][:, cols])
    for ours, theirs in zip(with_gradient(lambda A: entries(A, rows, cols)), expected, strict=True):
        close(ours, theirs)


@pytest.mark.every_jax
@pytest.mark.parametrize("seed", range(3))
def test_a_product_of_two_matrices_on_the_same_slots(seed):
    """Each has padding of its own, so a coordinate may be in both and yet share no slot."""
    random = np.random.default_rng(seed)
    indices = random.integers(0, 4, (20, 2))
    A, B = (
        SparseMatrix(random.normal(size=20), np.where(is_padding, 4, indices), (4, 4))
        for is_padding in random.random((2, 20, 1)) < 0.4
    )
    product = jax.jit(operator.mul)(A, B)
    close(product.todense(), densified(A) * densified(B))
    is_stored = product.row < 4
    assert is_stored.sum() == np.count_nonzero(densified(A) * densified(B))
    assert (product.indices == indices)[is_stored].all()


@pytest.mark.parametrize("other", [lambda G: G.map(jnp.sin), lambda G: G.T, lambda G: G + G])
def test_a_product_keeps_the_order_of_the_slots_in_every_mode(other):
    """Or else an array of edge features would match it under `jit` and not outside."""
    indices = [[2, 0], [0, 1], [1, 1], [0, 2], [1, 0]]

    def times_other(G):
        return G * other(G)

    for repeats in (0, 1):
        G = SparseMatrix(np.arange(1.0, 6 + repeats), indices + indices[:repeats], (3, 3))
        for product in (
            times_other(G),
            jax.jit(times_other)(G),
            jax.jit(lambda data, G=G: times_other(G.with_data(data)))(G.data),
        ):
            assert product.indices[:5].tolist() == indices
            close(product.todense(), densified(G) * densified(other(G)))


@MODES
def test_scores_from_node_terms_and_a_mask_of_nodes_as_the_manual_writes_them(compile):
    def weights(graph, s, keep):
        edges = (graph * keep[None]).map(lambda w: w != 0).map(jnp.ones_like)
        return softmax(edges.with_data(s[edges.row] + s[edges.col])).todense()

    graph = SparseMatrix(np.ones(5), [[0, 1], [0, 2], [0, 1], [0, 0], [3, 3]], (3, 3))
    found = compile(weights)(graph, jnp.array([1.0, 2, 2]), jnp.array([False, True, True]))
    assert found.tolist() == [[0, 0.5, 0.5], [0, 0, 0], [0, 0, 0]]


def test_small_integers_keep_their_slots_where_jit_closes_over_them():
    graph = SparseMatrix([1, 3, 5], [[0, 1], [1, 0], [0, 1]], (2, 2))
    assert jax.jit(lambda: (graph / 2).data)().tolist() == [0.5, 1.5, 2.5]


def test_softmax_of_huge_scores_and_of_masked_ones():
    A = SparseMatrix([1e30, 1e30, -np.inf, -1e30], [[0, 0], [0, 1], [1, 0], [1, 1]], (3, 2))
    assert softmax(A).todense().tolist() == [[0.5, 0.5], [0, 1], [0, 0]]


@MODES
@pytest.mark.slow
def test_values_that_tie_share_the_derivative_as_dense_ones_do(compile):
    values = np.array([[[2, 2, 1], [0, -1, 0]], [[2, 0, np.inf], [-3, -1, -1]]], "float32")
    batch = SparseMatrix.fromdense(np.where(values == 0, [1, 0, 0], values))
    batch = batch.with_data(batch.data.at[0, 3].set(0))  # a stored zero, beside one that is not

    for axis in (2, (0, 2), 0):

        def slope(convert, axis=axis):
            greatest = compile(lambda data: dense(convert(batch.with_data(data)).max(axis)))
            return jax.grad(lambda data: greatest(data).sum())(batch.data)

        close(slope(lambda A: A), slope(SparseMatrix.todense))


@pytest.mark.slow
def test_reductions_of_a_jacobian_keep_its_trailing_axes():
    J = jds.jacfwd(lambda t: untidy(0, (2,)) * (t @ t), keep_structure=True)(jnp.array([1.0, 2]))
    for axis in (1, (0, 3)):
        close(dense_array(J.mean(axis, keepdims=True)), J.todense().mean(axis, keepdims=True))
    close(J.trace(), jnp.trace(J.todense(), axis1=1, axis2=2))
    assert J.ndim == 4


def dense_array(result):
    return result.todense() if isinstance(result, SparseMatrix) else result


@MODES
@pytest.mark.slow
def test_matrices_with_nothing_stored(compile):
    def results(A, flat):
        features = jnp.ones((3, 2)), jnp.ones((4, 2))
        others = A.map(jnp.exp), softmax(A), sampled_product(*features, A), tril(A)
        return A.max(0), A.min(), flat.max(1), softmax(flat), *others

    found = compile(results)(SparseMatrix([], [], SHAPE), SparseMatrix([], [], (0, 2)))
    for result, shape in zip(found, [(4,), (), (0,), (0, 2), *[SHAPE] * 4], strict=True):
        close(dense_array(result), np.zeros(shape))


@pytest.mark.slow
def test_heads_share_a_pattern_that_stays_concrete():
    A, scales = untidy(0), jnp.array([[1.0], [2.0]])

    def heads(data):
        weights = softmax(A.with_data(scales * data[None]))
        assert not isinstance(weights.indices, jax.core.Tracer)
        return weights.todense()

    close(jax.jit(heads)(A.data), [softmax(A).todense(), softmax(2 * A).todense()])


@pytest.mark.parametrize(
    ("values", "offsets", "shape"),
    [
        ([[1.0, 2], [3, 4, 5], [6]], [-1, 0, 2], None),
        ([1.0, -2, 1], [-1, 0, 1], (4, 4)),
        (np.arange(12.0).reshape(3, 4), [1, 0, -1], (4, 4)),
        ([[1.0, 2], [3]], [0, 3], (2, 5)),
        ([2.0], 1, (2, 3)),
        ([1.0, 2, 3], -1, (3, 2)),
    ],
)
def test_diagonals_mean_what_they_do_in_scipy(values, offsets, shape):
    expected = scipy.sparse.diags_array(values, offsets=offsets, shape=shape).toarray()
    A = diags(values, offsets=offsets, shape=shape)
    close(A.todense(), expected)
    assert A.indices.tolist() == sorted(A.indices.tolist())
    close(jax.jit(lambda values: diags(values, offsets, shape).todense())(values), expected)


def test_eye_is_numpys():
    for n, m, k in itertools.product((0, 3), (None, 2, 4), (0, 1, -2, 7)):
        close(eye(n, m, k=k).todense(), np.eye(n, m, k))


@MODES
def test_a_tuple_holds_the_rows_and_the_columns(compile):
    build = compile(lambda rows, cols: SparseMatrix([1.0, 2.0], (rows, cols), (2, 2)).todense())
    assert build(np.array([0, 0]), np.array([1, 0])).tolist() == [[2, 1], [0, 0]]
    assert SparseMatrix([1, 2, 3], ([0, 0, 1], [0, 1, 1]), (2, 2)).trace() == 4


A = untidy(0)
COMMON = {name for cls in (scipy.sparse.csr_array, scipy.sparse.coo_array) for name in dir(cls)}


def test_each_name_of_scipys_works_or_says_what_to_write():
    for name in COMMON - {"check_format"}:
        if not name.startswith("_") and not hasattr(A, name):
            with pytest.raises(AttributeError, match="Write "):
                getattr(A, name)


@MODES
def test_a_comparison_drops_edges(compile):
    def weights(graph):
        strong = graph.map(lambda x: x > 0.5)
        return softmax(sampled_product(jnp.eye(2), jnp.eye(2), strong)).todense()

    graph = SparseMatrix.fromdense(np.array([[0.2, 0.9], [0.1, 0]]))
    assert compile(weights)(graph).tolist() == [[0, 1], [0, 0]]


def test_the_cures_for_a_comparison():
    B = SparseMatrix.fromdense(np.array([[1.0, -2], [-2, 0]]))
    assert B.map(lambda x: x != 0).todense().tolist() == [[True, True], [True, False]]
    assert B.map(lambda x: x > 0).todense().tolist() == [[True, False], [False, False]]
    assert abs(B - B.T).max() == 0 and B.astype(bool).max()
    assert B not in (None, "auto") and B in {B} and B in [B]


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        *[
            (lambda op=op, other=other: op(A, other), TypeError, "cannot be compared")
            for op in (operator.eq, operator.ne, operator.gt)
            for other in (0, A)
        ],
        (lambda: jnp.zeros(SHAPE) == A, TypeError, "cannot be compared"),
        (lambda: np.zeros(SHAPE) != A, TypeError, "cannot be compared"),
        (lambda: bool(A), TypeError, "is not None"),
        (lambda: A.nnz, AttributeError, "A.nse"),
        (lambda: A.anything, AttributeError, "no attribute 'anything'"),
        (lambda: SparseMatrix([1, 2], ((0, 1), (1, 1)), (2, 2)), ValueError, "could be two"),
        (lambda: A.with_data(np.ones((A.nse, 2))), ValueError, "go in front"),
        (lambda: A.map(jnp.sum), ValueError, r"returned shape \(\)"),
        (lambda: A[:0].max(0), ValueError, "no values along"),
        (lambda: softmax(untidy(0, (2,)), 0), ValueError, "axis=0"),
        (lambda: softmax(jnp.eye(2)), TypeError, "fromdense"),
        (lambda: sparse.sampled_product(np.eye(3), np.eye(3, 4), A), ValueError, "no transpose"),
        (lambda: diags([[1, 2], [3, 4]], [0, 0]), ValueError, "repeat"),
        (lambda: diags([[1, 2, 3], [3, 4]], [1, 0]), ValueError, "2 values for the offset 0"),
        (lambda: diags([1, 2], [0, 1, 2]), ValueError, "a list of each"),
    ],
)
def test_the_error_names_the_cause(run, error, message):
    with pytest.raises(error, match=message):
        run()


@pytest.mark.slow
def test_a_symbolic_number_of_heads_is_exported():
    def scores(features):
        return sampled_product(features, features, tril(eye(3) + eye(3, k=-1))).sum(-1)

    heads = jax.ShapeDtypeStruct(jax.export.symbolic_shape("heads, 3, 2"), "float32")
    features = jnp.arange(12.0).reshape(2, 3, 2)
    close(jax.export.export(jax.jit(scores))(heads).call(features), scores(features))


@pytest.mark.slow
def test_map_on_values_that_alone_are_sharded():
    devices = mesh("Explicit")
    values = jax.device_put(
        jnp.arange(8.0), jax.NamedSharding(devices, jax.sharding.PartitionSpec("d"))
    )
    with using(devices):
        mapped = jax.jit(lambda values: eye(8).with_data(values).map(jnp.tanh).data)(values)
    close(np.asarray(mapped), np.tanh(np.arange(8)))
