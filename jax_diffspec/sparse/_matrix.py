"""`SparseMatrix`, declared through the public decorator like any user's class."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import jax_diffspec as jds

from . import _capacity as capacity
from . import _checks as checks
from . import _convert as convert
from . import _eager as eager
from . import _entries as entries
from . import _entrywise as entrywise
from . import _indexing as indexing
from . import _memory as memory
from . import _merging as merging
from . import _promotion as promotion
from . import _reductions as reductions
from . import _sharing as sharing
from ._layout import (
    joined,
    keeping_concrete,
    over_blocks,
    over_sharded_batch,
    sharding_of,
)
from ._product import matmul as products
from ._product import terms
from ._scipy_names import INSTEAD
from ._types import AnyArray, Buffer, JaxSparseMatrix, MatrixShape, ScipyMatrix, ShardingSpec


def _coordinates(matrix: SparseMatrix) -> jax.Array:
    """The row and column of each value, with `-1` for padding."""
    is_stored = entries.is_stored(matrix.indices, matrix.shape)
    return jnp.where(is_stored[..., None], matrix.indices, -1)


@jds.register(tangent="data", structure="indices", static="shape", coordinates=_coordinates)
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class SparseMatrix:
    """A matrix, or a batch of them, in coordinate form. Duplicate entries add up.

    No operation or derivative builds the dense matrix, other than `todense`. The operators are
    `A @ x` and `x @ A` with a dense array; `A * d`, `d * A` and `A / d`, entrywise with a scalar or
    a dense array that broadcasts; `-A`, `A + B`, `A - B`, `A * B` and `A @ B`; and `abs(A)` and
    `A ** p`. `A[rows]` and `A[:, cols]` are sparse, and take a slice, or concrete indices or a
    mask. `A[i]`, `A[:, j]`, `A[i, j]` and `A[rows, cols]` are dense, and may be traced.

    A comparison with numbers or a matrix is an error, and so is `bool(A)`.

    A derivative `g` has no indices, unless it was taken with `keep_structure=True`. It can be
    scaled, and added to another or to its matrix. `A.with_data(g.data)` makes a matrix of it.

    Attributes:
        data: the values, `(*batch, nse)`. In the Jacobian of a sparse output, the input's axes
            follow, and they follow in the result of every operation too.
        indices: the row and column of each value, `(*batch, nse, 2)`. The index equal to `shape`
            marks padding, which no operation reads. The constructor also takes a tuple of two
            arrays, `(rows, columns)`.
        shape: `(rows, columns)`, without the batch axes.

    Examples:
        >>> A = SparseMatrix([1.0, 2.0], [[0, 1], [1, 0]], shape=(2, 2))
        >>> print(A @ jnp.array([3.0, 4.0]))
        [4. 6.]
    """

    data: jax.Array
    indices: jax.Array
    shape: tuple[int, int]

    __array_ufunc__ = None  # makes NumPy defer to the reflected operators
    __iter__ = None  # or Python would iterate by `__getitem__`
    __hash__ = object.__hash__  # which defining `__eq__` would take away

    def __init__(self, data: Buffer, indices: Buffer, shape: Sequence[int]) -> None:
        if checks.is_placeholder(data):
            data_shape = np.shape(indices)[:-1]
        else:
            data = memory.owned(data)
            data_shape = data.shape
        matrix_shape = checks.matrix_shape(shape, data_shape[:-1])
        if not checks.is_placeholder(indices):
            indices = checks.index_buffer(indices, data_shape, matrix_shape)
        vars(self).update(data=data, indices=indices, shape=matrix_shape)

    @classmethod
    def fromdense(cls, dense: ArrayLike, nse: int | None = None) -> SparseMatrix:
        """The nonzero entries of `(*batch, rows, columns)`, padded to `nse`, which `jit` needs.

        An entry that is zero is not stored, so it gets no derivative.
        """
        with keeping_concrete(*jax.tree.leaves(dense)):
            array = memory.owned(dense)
        values = checks.concrete(jds.stop_gradient(array))
        if array.ndim < 2:
            raise ValueError(f"fromdense got shape {array.shape}. Give (*batch, rows, columns).")
        needed = None
        if values is not None:
            needed = int(np.count_nonzero(values, (-2, -1)).max(initial=0))
        nse = capacity.entry_count(nse, needed, "fromdense")

        if array.ndim == 2 and eager.serves(array):
            shape = array.shape[0], array.shape[1]
            nonzeros, coordinates = eager.fromdense(np.asarray(array))
            data, indices = eager.padded(nonzeros, coordinates, shape, nse, array.dtype)
            return unchecked(data, indices, shape)

        def from_one_matrix(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
            data, indices = entries.fromdense(matrix, nse)
            if needed is None and nse < matrix.size:
                data = capacity.unless_dropped(data, jnp.count_nonzero(matrix), "fromdense")
            return data, indices

        with keeping_concrete(array):
            data, indices = over_sharded_batch(from_one_matrix, [array], [2])
        return cls(data, indices, array.shape[-2:])

    @classmethod
    def from_scipy(cls, matrix: ScipyMatrix) -> SparseMatrix:
        """A SciPy sparse matrix, with its duplicates summed and its explicit zeros kept."""
        return cls(*convert.from_scipy(matrix))

    @classmethod
    def from_bcoo(cls, matrix: JaxSparseMatrix) -> SparseMatrix:
        """A `BCOO` or `BCSR` with two sparse axes and no dense ones."""
        return cls(*convert.from_bcoo(matrix))

    def to_scipy(self) -> ScipyMatrix:
        """A `scipy.sparse.csr_array`."""
        return convert.to_scipy(self.data, checks.pattern(self.indices), self.shape)

    def to_bcoo(self) -> JaxSparseMatrix:
        """A `jax.experimental.sparse.BCOO` with the same entries, in the same order."""
        return convert.to_bcoo(self.data, checks.pattern(self.indices), self.shape)

    def todense(self) -> jax.Array:
        """The array `(*batch, rows, columns)`; for a Hessian, with both matrices' axes."""
        if isinstance(self.data, SparseMatrix):
            return self._with(data=self.data.todense()).todense()
        if eager.serves(self):
            return eager.todense(self)
        return self._each(functools.partial(entries.todense, shape=self.shape))

    @property
    def nse(self) -> int:
        """The number of stored entries of each matrix, padding included."""
        if checks.is_placeholder(self.indices):
            return self.data.shape[-1]
        return checks.pattern(self.indices).shape[-2]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes in front of each matrix."""
        return checks.pattern(self.indices).shape[:-2]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the values."""
        return self.data.dtype

    @property
    def ndim(self) -> int:
        """The number of axes of `todense()`."""
        return self.data.ndim + 1

    @property
    def row(self) -> jax.Array:
        """The row of each slot, `(*batch, nse)`. Padding has the number of rows."""
        return self._lines(0)

    @property
    def col(self) -> jax.Array:
        """The column of each slot, `(*batch, nse)`. Padding has the number of columns."""
        return self._lines(1)

    @property
    def real(self) -> SparseMatrix:
        """The same pattern, with the real part of each value."""
        return self._with(data=self.data.real)

    @property
    def imag(self) -> SparseMatrix:
        """The same pattern, with the imaginary part of each value."""
        return self._with(data=self.data.imag)

    @property
    def T(self) -> SparseMatrix:
        """The transpose of each matrix."""
        if eager.serves(self):
            swapped = np.asarray(self.indices)[:, ::-1]
            indices = memory.put(memory.copied(swapped))
        else:
            with keeping_concrete(self.indices):
                indices = sharing.original(checks.pattern(self.indices))[..., ::-1]
            indices = sharing.repeated_like(indices, self.indices)
        return self._with(indices=indices, shape=self.shape[::-1])

    def with_data(self, data: ArrayLike) -> SparseMatrix:
        """The same pattern with other values. More leading axes make a batch on that pattern."""
        values = memory.owned(data)
        # The derivative of a frozen matrix has a placeholder for its data, which has no shape.
        wanted = getattr(self.data, "shape", None) or self.indices.shape[:-1]
        if values.shape == wanted:
            return self._with(data=values)
        new_batch = values.shape[: -len(wanted)]
        if values.shape != new_batch + wanted:
            raise ValueError(
                f"with_data got shape {values.shape}, but data has shape {wanted}. Give one value "
                "for each stored entry; the axes of a batch go in front."
            )
        slots_shape = new_batch + checks.pattern(self.indices).shape[:-1]
        return self._with(data=values, indices=sharing.repeated_for(self.indices, slots_shape))

    def map(self, function: Callable[[jax.Array], ArrayLike]) -> SparseMatrix:
        """A function of each stored entry. What is not stored stays zero.

        `function` gets all of `data` at once, and one that combines values is refused. Padding
        reaches neither the result nor a derivative, so `jnp.log` is safe. Each entry keeps its
        slot. Duplicates add up first, in their first slot, and the others become padding. If
        `function` gives bools, each `False` becomes padding too, so a comparison drops edges.
        """
        return unchecked(*entrywise.mapped(self, function))

    def astype(self, dtype: DTypeLike) -> SparseMatrix:
        """The same pattern, with the values converted as those of `todense()` would be.

        Unless both dtypes are floats or complex, duplicates add up first, in their first slot.
        """
        ready = promotion.ready_for(self, jax.dtypes.canonicalize_dtype(dtype))
        return self._with(data=ready.data.astype(dtype))

    def conj(self) -> SparseMatrix:
        """The same pattern, with each value conjugated."""
        return self._with(data=self.data.conj())

    def sum(self, axis: reductions.Axis = None, *, keepdims: bool = False) -> Any:
        """`todense().sum(axis)`. Over batch axes alone, the result stays sparse."""
        return reductions.total(self, axis, keepdims)

    def mean(self, axis: reductions.Axis = None, *, keepdims: bool = False) -> Any:
        """`todense().mean(axis)`, so what is not stored counts as zero. See `sum`."""
        return reductions.mean(self, axis, keepdims)

    def max(self, axis: reductions.Axis = None, *, keepdims: bool = False) -> Any:
        """`todense().max(axis)`, so what is not stored counts as zero. See `sum`."""
        return reductions.extreme(self, "max", axis, keepdims)

    def min(self, axis: reductions.Axis = None, *, keepdims: bool = False) -> Any:
        """`todense().min(axis)`, so what is not stored counts as zero. See `sum`."""
        return reductions.extreme(self, "min", axis, keepdims)

    def trace(self, offset: int = 0) -> jax.Array:
        """The sum along a diagonal of each matrix."""
        return self.diagonal(offset).sum(len(self.batch_shape))

    def diagonal(self, offset: int = 0) -> jax.Array:
        """A diagonal of each matrix; above the main one for a positive `offset`."""
        if eager.serves(self):
            return eager.diagonal(self, offset)
        return self._each(functools.partial(entries.diagonal, shape=self.shape, offset=offset))

    @memory.own_transfers()
    def sum_duplicates(self, nse: int | None = None) -> SparseMatrix:
        """The same matrix with one entry a coordinate, in row order, and padding last.

        `nse` defaults to the fewest that fit, or under `jit` to the present number.
        """
        if eager.serves(self):
            values, coordinates = eager.sum_duplicates(self)
            nse = capacity.entry_count(nse, len(values), "sum_duplicates")
            data, indices = eager.padded(values, coordinates, self.shape, nse, self.dtype)
            return self._with(data=data, indices=indices)

        plan = functools.partial(merging.merge_plan, shape=self.shape)
        with keeping_concrete(self.indices):
            places, counts = over_sharded_batch(plan, [checks.pattern(self.indices)], [2])
        known_counts = checks.concrete(counts)
        needed = None if known_counts is None else int(known_counts.max(initial=0))
        # The counts of a closed-over pattern are concrete under `jit` too, but it traces their sum.
        under_jit = checks.concrete(counts + 0) is None
        if nse is None and under_jit:
            nse = self.nse
        nse = capacity.entry_count(nse, needed, "sum_duplicates")

        def merge_data(data: jax.Array, _indices: jax.Array, places: jax.Array) -> jax.Array:
            data = merging.merged_data(data, places, nse)
            if needed is None and nse < self.nse:
                return capacity.unless_dropped(data, places.max() + 1, "sum_duplicates")
            return data

        data = self._each(merge_data, places, rank=1)
        merge_indices = functools.partial(merging.merged_indices, shape=self.shape, nse=nse)
        with keeping_concrete(self.indices):
            indices = over_sharded_batch(merge_indices, [self.indices, places], [2, 1])
        return self._with(data=data, indices=indices)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a SparseMatrix was given where a dense array is needed. For a product, write A @ x "
            "or x @ A; for anything else, use its methods, or convert it with A.todense()."
        )

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> Any:
            if name in INSTEAD:
                raise AttributeError(f"a SparseMatrix has no {name!r}. Write {INSTEAD[name]}.")
            return object.__getattribute__(self, name)  # which raises the usual error

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a SparseMatrix is neither true nor false. Write A is not None, or for whether any "
            "value is not zero, A.astype(bool).max()."
        )

    def _compare(self, other: object) -> Any:
        if not checks.is_dense(other) and not hasattr(other, "todense"):
            return NotImplemented  # so that Python finds it unequal to `None`, or to a string
        raise TypeError(
            "a SparseMatrix cannot be compared, since what is not stored would be compared too. "
            "To compare the stored entries, as for A != 0, write A.map(lambda x: x != 0). For "
            "whether A equals B, write abs(A - B).max() == 0."
        )

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compare

    def __getitem__(self, key: Any) -> Any:
        return indexing.index(self, key)

    @overload
    def __matmul__(self, other: SparseMatrix) -> SparseMatrix: ...
    @overload
    def __matmul__(self, other: ArrayLike) -> jax.Array: ...
    def __matmul__(self, other: SparseMatrix | ArrayLike) -> SparseMatrix | jax.Array:
        if isinstance(other, SparseMatrix):
            return unchecked(*terms.unplanned_product(self, other))
        if not _is_operand(other, "@"):
            return NotImplemented
        return products.matmul(self, other, from_left=False)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        if not _is_operand(other, "@"):
            return NotImplemented
        return products.matmul(self, other, from_left=True)

    def __mul__(self, other: SparseMatrix | ArrayLike) -> SparseMatrix:
        if isinstance(other, SparseMatrix):
            return unchecked(*entrywise.product(self, other))
        if not _is_operand(other, "*"):
            return NotImplemented
        return self._entrywise(jnp.multiply, other)

    __rmul__ = __mul__

    def __truediv__(self, other: ArrayLike) -> SparseMatrix:
        if not _is_operand(other, "/"):
            return NotImplemented
        return self._entrywise(jnp.divide, other)

    def __pow__(self, exponent: ArrayLike) -> SparseMatrix:
        if not checks.is_dense(exponent):
            return NotImplemented
        return unchecked(*entrywise.power(self, exponent))

    def __abs__(self) -> SparseMatrix:
        return unchecked(*entrywise.absolute(self))

    def __neg__(self) -> SparseMatrix:
        if getattr(self.data, "dtype", None) == np.bool_:
            raise TypeError(
                "a SparseMatrix of bools cannot be negated or subtracted, as an array of bools "
                "cannot. Convert it first, with A.astype(int)."
            )
        if eager.serves(self):
            return self._result(memory.put(-np.asarray(self.data)))
        return self._result(-self.data)

    def __add__(self, other: SparseMatrix | Literal[0]) -> SparseMatrix:
        """The entries of both, side by side, so `nse` adds up; `sum_duplicates` merges them.

        A derivative with no indices is added slot by slot.
        """
        if isinstance(other, int) and other == 0:  # where Python's `sum` starts
            return self._promoted_for(other)._unfrozen()
        if checks.is_dense(other):
            raise TypeError(
                "adding a dense value to a SparseMatrix would make it dense. Use A.todense(), or "
                "convert the other operand with SparseMatrix.fromdense."
            )
        if not isinstance(other, SparseMatrix):
            return NotImplemented
        if other.shape != self.shape:
            raise ValueError(f"cannot add shapes {self.shape} and {other.shape}. Make them equal.")
        if checks.is_placeholder(other.indices):
            return self._plus_derivative(other)
        if checks.is_placeholder(self.indices):
            return other._plus_derivative(self)
        A, B = promotion.together(self, other)
        if eager.serves(A, B):
            data = eager.joined([A.data, B.data])
            indices = eager.joined([A.indices, B.indices])
            return unchecked(data, indices, A.shape)
        data = joined([A.data, B.data], rank=1 + A._block_rank)
        with keeping_concrete(A.indices, B.indices):
            indices = joined([sharing.original(A.indices), sharing.original(B.indices)], rank=2)
        return unchecked(data, sharing.repeated_like(indices, A.indices, B.indices), A.shape)

    __radd__ = __add__

    def __sub__(self, other: SparseMatrix) -> SparseMatrix:
        if not isinstance(other, SparseMatrix):
            return self.__add__(other)
        # `other` is promoted first, since in `uint8` the negative of 1 would be 255.
        return self.__add__(-other._promoted_for(self.data))

    def __rsub__(self, other: Literal[0]) -> SparseMatrix:
        total = self.__add__(other)
        return total if total is NotImplemented else -total

    def __repr__(self) -> str:
        is_hessian = isinstance(self.data, SparseMatrix)
        if not is_hessian:
            # A field may hold a placeholder, or whatever a map over the tree has put there.
            with contextlib.suppress(AttributeError, TypeError):
                block_shape = self.data.shape[len(self.batch_shape) + 1 :]
                sizes = [*self.batch_shape, *self.shape, *block_shape]
                return f"SparseMatrix({self.dtype}{sizes}, nse={self.nse})"
        return f"SparseMatrix(data={self.data!r}, indices={self.indices!r}, shape={self.shape})"

    @property
    def _block_rank(self) -> int:
        """How many axes follow `nse` in `data`, as they do in the Jacobian of a sparse output."""
        return checks.block_rank(self.data, self.indices)

    def _lines(self, axis: int) -> jax.Array:
        if eager.serves(self):
            return eager.lines(self, axis)
        with keeping_concrete(self.indices):
            lines: jax.Array = entries.plainly_padded(checks.pattern(self.indices), self.shape)
            return lines[..., axis]

    def _with(self, **fields: object) -> SparseMatrix:
        """A copy with these fields. It keeps frozen marks, and skips the constructor's checks."""
        new = copy.copy(self)
        vars(new).update(fields)
        return new

    def _result(self, data: Buffer, **fields: object) -> SparseMatrix:
        """A copy that holds the result of arithmetic, and is not frozen.

        The other operand may carry a derivative, which a frozen result would hide.
        """
        result = self._with(data=data, **fields)
        if data is jds.NoTangent:
            return result
        return jds.unfreeze(result)

    def _unfrozen(self) -> SparseMatrix:
        return self._result(self.data)

    def _promoted_for(self, operand: Buffer) -> SparseMatrix:
        """This matrix in the dtype of its sum with `operand`: a number, or another's data."""
        if checks.is_placeholder(self.data) or checks.is_placeholder(operand):
            return self
        dtype = jnp.result_type(self.dtype, getattr(operand, "dtype", operand))
        promoted: SparseMatrix = promotion.promoted(self, dtype)
        return promoted

    def _plus_derivative(self, other: SparseMatrix) -> SparseMatrix:
        """Adds a derivative that has no indices, slot by slot."""
        if checks.is_placeholder(other.data):  # it comes from a frozen matrix, which stays frozen
            return self
        if checks.is_placeholder(self.data):
            return self._result(other.data)
        if self.data.shape != other.data.shape:
            raise ValueError(
                f"cannot add a derivative whose data has shape {other.data.shape} to data of shape "
                f"{self.data.shape}. It has no indices, so add it to the matrix that it came from."
            )
        return self._result(self._promoted_for(other.data).data + other.data)

    def _each(
        self, fn: Callable[..., Any], *operands: AnyArray, rank: int = 2, spec: ShardingSpec = ()
    ) -> jax.Array:
        """`fn(data, indices, *operands)` for each matrix of a batch and each block of a Jacobian.

        Each operand has `rank` axes after its batch axes. `spec` is the sharding of the result.
        """
        block_rank = self._block_rank
        args = (self.data, sharing.original(self.indices), *operands)
        ranks = [1 + block_rank, 2] + [rank] * len(operands)
        result: jax.Array = over_sharded_batch(over_blocks(fn, block_rank), args, ranks, spec)
        return result

    def _entrywise(self, op: Callable[..., jax.Array], other: ArrayLike) -> SparseMatrix:
        """`op(self, other)` for a dense `other`, where `op` is `jnp.multiply` or `jnp.divide`."""
        dense = jnp.asarray(other)
        if checks.is_placeholder(self.indices) and dense.ndim == 0:  # a derivative is scaled
            if checks.is_placeholder(self.data):
                return self
            return self._result(op(self.data, dense))
        dtype = entries.result_dtype(op, self.dtype, dense)
        # A Python number is weakly typed. Gathering from it would give it a dtype of its own.
        if jax.typeof(dense).weak_type:
            dense = dense.astype(dtype)
        dense = dense.reshape((1,) * (2 - dense.ndim) + dense.shape)
        rows, cols = dense.shape[-2:]
        if rows not in (1, self.shape[0]) or cols not in (1, self.shape[1]):
            raise ValueError(
                f"a dense operand of shape {np.shape(other)} does not broadcast to {self.shape}. "
                "Give it that shape, or size 1 in an axis; for a matrix product, use @."
            )
        A: SparseMatrix = promotion.promoted(self, dtype)
        return A._with_dense(op, dense)

    def _with_dense(self, op: Callable[..., jax.Array], dense: jax.Array) -> SparseMatrix:
        """Finishes `_entrywise`: this matrix has the result's dtype, and `dense` has two axes.

        Any further axes of `dense` are batch axes, to which the pattern is broadcast.
        """
        if dense.ndim == 2 and eager.serves(self, dense):
            return self._result(eager.with_dense(self, dense, op))
        new_batch_rank = dense.ndim - checks.pattern(self.indices).ndim
        spec = (None,) * new_batch_rank + sharding_of(self.data)
        for_one_matrix = functools.partial(entries.with_dense, shape=self.shape, op=op)
        data = self._each(for_one_matrix, dense, spec=spec)
        slots_shape = data.shape[: data.ndim - self._block_rank]
        return self._result(data, indices=sharing.repeated_for(self.indices, slots_shape))


def unchecked(data: Buffer, indices: Buffer, shape: MatrixShape) -> SparseMatrix:
    """A matrix on buffers that are known to be right."""
    matrix = object.__new__(SparseMatrix)
    vars(matrix).update(data=data, indices=indices, shape=shape)
    return matrix


def require_matrix(A: object, operation: str) -> None:
    if not isinstance(A, SparseMatrix):
        raise TypeError(
            f"{operation} takes a SparseMatrix, not a {type(A).__name__}. Convert it with "
            "SparseMatrix.from_scipy, from_bcoo or fromdense."
        )


def _is_operand(other: object, symbol: str) -> bool:
    """Whether `other` is dense. A sparse one is refused, with a cure for the operator `symbol`."""
    if hasattr(other, "todense"):
        cure = "Convert it with SparseMatrix.from_bcoo or from_scipy."
        if symbol == "/":
            cure = "For two matrices on one pattern, use A.with_data(A.data / B.data)."
        raise TypeError(f"SparseMatrix {symbol} takes no {type(other).__name__}. {cure}")
    return checks.is_dense(other)
