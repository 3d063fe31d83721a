"""`SparseMatrix`, declared through the public decorator like any user's class."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, overload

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
from ._layout import (
    auto_sharded,
    joined,
    keeping_concrete,
    over_blocks,
    over_sharded_batch,
    sharding_of,
)
from ._product import matmul as products
from ._product import terms


def _coordinates(matrix: SparseMatrix) -> jax.Array:
    return jnp.where(entries.is_stored(matrix.indices, matrix.shape)[..., None], matrix.indices, -1)


@jds.register(tangent="data", structure="indices", static="shape", coordinates=_coordinates)
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class SparseMatrix:
    """A matrix, or a batch of them, in coordinate form. Duplicate entries add up.

    No operation or derivative builds the dense matrix, other than `todense`. The operators are
    `A @ x` and `x @ A` with a dense array; `A * d`, `d * A` and `A / d`, entrywise with a scalar or
    a dense array that broadcasts; `-A`, `A + B`, `A - B`, `A * B` and `A @ B`; and `abs(A)` and
    `A ** p`. `A[rows]` and `A[:, cols]` are sparse, and take a slice, or concrete indices or a
    mask. `A[i]`, `A[:, j]`, `A[i, j]` and `A[rows, cols]` are dense, and may be traced.

    A derivative `g` has no indices, unless it was taken with `keep_structure=True`. It can be
    scaled, and added to another or to its matrix. `A.with_data(g.data)` makes a matrix of it.

    Attributes:
        data: the values, `(*batch, nse)`. In the Jacobian of a sparse output, the input's axes
            follow, and they follow in the result of every operation too.
        indices: the row and column of each value, `(*batch, nse, 2)`. The index equal to `shape`
            marks padding, which no operation reads.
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

    def __init__(self, data: Any, indices: Any, shape: Sequence[int]) -> None:
        data = data if checks.is_placeholder(data) else memory.owned(data)
        data_shape = np.shape(indices)[:-1] if checks.is_placeholder(data) else data.shape
        size = checks.matrix_shape(shape, data_shape[:-1])
        if not checks.is_placeholder(indices):
            indices = checks.index_buffer(indices, data_shape, size)
        vars(self).update(data=data, indices=indices, shape=size)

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
        needed = None if values is None else np.count_nonzero(values, (-2, -1)).max(initial=0)
        nse = capacity.entry_count(nse, needed and int(needed), "fromdense")
        if array.ndim == 2 and eager.serves(array):
            shape = array.shape[0], array.shape[1]
            return unchecked(
                *eager.padded(*eager.fromdense(np.asarray(array)), shape, nse, array.dtype), shape
            )

        def one(array: jax.Array) -> tuple[jax.Array, jax.Array]:
            data, indices = entries.fromdense(array, nse)
            if values is None and nse < array.size:
                data = capacity.unless_dropped(data, jnp.count_nonzero(array), "fromdense")
            return data, indices

        with keeping_concrete(array):
            data, indices = over_sharded_batch(one, [array], [2])
        return cls(data, indices, array.shape[-2:])

    @classmethod
    def from_scipy(cls, matrix: Any) -> SparseMatrix:
        """A SciPy sparse matrix, with its duplicates summed and its explicit zeros kept."""
        return cls(*convert.from_scipy(matrix))

    @classmethod
    def from_bcoo(cls, matrix: Any) -> SparseMatrix:
        """A `BCOO` or `BCSR` with two sparse axes and no dense ones."""
        return cls(*convert.from_bcoo(matrix))

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array`."""
        return convert.to_scipy(self.data, checks.pattern(self.indices), self.shape)

    def to_bcoo(self) -> Any:
        """A `jax.experimental.sparse.BCOO` with the same entries, in the same order."""
        return convert.to_bcoo(self.data, checks.pattern(self.indices), self.shape)

    def todense(self) -> jax.Array:
        """The array `(*batch, rows, columns)`; for a Hessian, with both matrices' axes."""
        if isinstance(self.data, SparseMatrix):
            return self._with(data=self.data.todense()).todense()
        if eager.serves(self):
            return eager.sums(self, lambda *at: (..., at), self.shape, self.dtype)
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
    def T(self) -> SparseMatrix:
        """The transpose of each matrix."""
        if eager.serves(self):
            indices = memory.put(memory.copied(np.asarray(self.indices)[:, ::-1]))
            return self._with(indices=indices, shape=self.shape[::-1])
        with keeping_concrete(self.indices):
            return self._with(
                indices=checks.pattern(self.indices)[..., ::-1], shape=self.shape[::-1]
            )

    def with_data(self, data: ArrayLike) -> SparseMatrix:
        """The same pattern with other values."""
        values, wanted = memory.owned(data), getattr(self.data, "shape", None)
        if values.shape != (wanted := wanted or self.indices.shape[:-1]):
            raise ValueError(
                f"with_data got shape {values.shape}, but data has shape {wanted}. Give one value "
                "for each stored entry; for a batch of values, use jax.vmap."
            )
        return self._with(data=values)

    def astype(self, dtype: DTypeLike) -> SparseMatrix:
        """The same pattern, with the values converted as those of `todense()` would be.

        Unless both dtypes are floats or complex, duplicates add up first, in their first slot.
        """
        ready = promotion.ready_for(self, jax.dtypes.canonicalize_dtype(dtype))
        return self._with(data=ready.data.astype(dtype))

    def conj(self) -> SparseMatrix:
        """The same pattern, with each value conjugated."""
        return self._with(data=self.data.conj())

    def sum(self, axis: int | Sequence[int] | None = None) -> Any:
        """`todense().sum(axis)`. A sum over batch axes alone stays sparse."""
        lead = len(self.batch_shape)
        rank = self.data.ndim + 1
        given = range(rank) if axis is None else np.atleast_1d(axis).tolist()
        axes = sorted({operator.index(a) % rank for a in given if -rank <= a < rank})
        if len(axes) != len(given):
            raise ValueError(f"sum got axis={axis}. Give distinct axes from {-rank} to {rank - 1}.")
        kept = [a for a in (0, 1) if lead + a not in axes]
        dtype = jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((), self.dtype)).dtype
        A = promotion.promoted(self, dtype)
        if len(kept) == 2:
            return A._sum_matrices(axes)
        if eager.serves(A):
            shape = tuple(self.shape[a] for a in kept)
            return eager.sums(A, lambda *at: (..., tuple(at[a] for a in kept)), shape, dtype)
        keep = kept[0] if kept else None
        out = A._each(functools.partial(entries.totals, shape=self.shape, keep=keep))
        shift = 2 - len(kept)
        return out.sum([a if a < lead else a - shift for a in axes if not lead <= a < lead + 2])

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
            values, at = eager.sum_duplicates(self)
            nse = capacity.entry_count(nse, len(values), "sum_duplicates")
            data, indices = eager.padded(values, at, self.shape, nse, self.dtype)
            return self._with(data=data, indices=indices)
        plan = functools.partial(merging.merge_plan, shape=self.shape)
        with keeping_concrete(self.indices):
            places, counts = over_sharded_batch(plan, [checks.pattern(self.indices)], [2])
        known = checks.concrete(counts)
        needed = None if known is None else int(known.max(initial=0))
        under_jit = checks.concrete(counts + 0) is None
        nse = self.nse if nse is None and under_jit else nse
        nse = capacity.entry_count(nse, needed, "sum_duplicates")

        def merged(data: jax.Array, _: jax.Array, places: jax.Array) -> jax.Array:
            data = merging.merged_data(data, places, nse)
            if needed is None and nse < self.nse:
                return capacity.unless_dropped(data, places.max() + 1, "sum_duplicates")
            return data

        data = self._each(merged, places, rank=1)
        merge = functools.partial(merging.merged_indices, shape=self.shape, nse=nse)
        with keeping_concrete(self.indices):
            indices = over_sharded_batch(merge, [self.indices, places], [2, 1])
        return self._with(data=data, indices=indices)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "a SparseMatrix was given where a dense array is needed. For a product, write A @ x "
            "or x @ A; for anything else, use its methods, or convert it with A.todense()."
        )

    def __getitem__(self, key: Any) -> Any:
        return indexing.index(self, key)

    @overload
    def __matmul__(self, other: SparseMatrix) -> SparseMatrix: ...
    @overload
    def __matmul__(self, other: ArrayLike) -> jax.Array: ...
    def __matmul__(self, other: Any) -> Any:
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
        return self._entrywise(jnp.multiply, other) if _is_operand(other, "*") else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, other: ArrayLike) -> SparseMatrix:
        return self._entrywise(jnp.divide, other) if _is_operand(other, "/") else NotImplemented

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
        return self._result(
            memory.put(-np.asarray(self.data)) if eager.serves(self) else -self.data
        )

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
            return unchecked(data, eager.joined([A.indices, B.indices]), A.shape)
        data = joined([A.data, B.data], rank=1 + A._block_rank)
        with keeping_concrete(A.indices, B.indices):
            return unchecked(data, joined([A.indices, B.indices], rank=2), A.shape)

    __radd__ = __add__

    def __sub__(self, other: SparseMatrix) -> SparseMatrix:
        if not isinstance(other, SparseMatrix):
            return self.__add__(other)
        # In its own dtype, the negative of an unsigned 1 would be 255.
        return self.__add__(-other._promoted_for(self.data))

    def __rsub__(self, other: Literal[0]) -> SparseMatrix:
        total = self.__add__(other)
        return total if total is NotImplemented else -total

    def __repr__(self) -> str:
        try:
            dims = (*self.batch_shape, *self.shape, *self.data.shape[len(self.batch_shape) + 1 :])
            if isinstance(self.data, SparseMatrix):
                raise AttributeError
            return f"SparseMatrix({self.dtype}{list(dims)}, nse={self.nse})"
        except (AttributeError, TypeError):  # a Hessian, or placeholders in the fields
            return f"SparseMatrix(data={self.data!r}, indices={self.indices!r}, shape={self.shape})"

    @property
    def _block_rank(self) -> int:
        return checks.block_rank(self.data, self.indices)

    def _with(self, **fields: Any) -> SparseMatrix:
        """A copy, which keeps frozen marks, and skips the constructor's checks."""
        new = copy.copy(self)
        vars(new).update(fields)
        return new

    def _result(self, data: Any, **fields: Any) -> SparseMatrix:
        """That of arithmetic. An operand may carry a derivative, which a frozen one would hide."""
        result = self._with(data=data, **fields)
        return result if data is jds.NoTangent else jds.unfreeze(result)

    def _unfrozen(self) -> SparseMatrix:
        return self._result(self.data)

    def _promoted_for(self, operand: Any) -> SparseMatrix:
        """In the dtype of its sum with a number, or with the data of another matrix."""
        if checks.is_placeholder(self.data) or checks.is_placeholder(operand):
            return self
        dtype = jnp.result_type(self.dtype, getattr(operand, "dtype", operand))
        promoted: SparseMatrix = promotion.promoted(self, dtype)
        return promoted

    def _plus_derivative(self, other: SparseMatrix) -> SparseMatrix:
        if checks.is_placeholder(other.data):  # that of a frozen matrix, which stays frozen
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
        self, fn: Callable[..., Any], *other: Any, rank: int = 2, spec: Any = ()
    ) -> jax.Array:
        """`fn(data, indices, *other)` for each matrix; each `other` has `rank` axes a matrix."""
        ranks = (1 + self._block_rank, 2, *(rank for _ in other))
        mapped = over_blocks(fn, self._block_rank)
        args = self.data, self.indices, *other
        return over_sharded_batch(mapped, args, ranks, spec)  # type: ignore[no-any-return]

    def _entrywise(self, op: Callable[..., Any], other: ArrayLike) -> SparseMatrix:
        dense = jnp.asarray(other)
        if checks.is_placeholder(self.indices) and dense.ndim == 0:
            return self if checks.is_placeholder(self.data) else self._result(op(self.data, dense))
        dtype = entries.result_dtype(op, self.dtype, dense)
        if jax.typeof(dense).weak_type:  # as a Python number is; gathering it would make it strong
            dense = dense.astype(dtype)
        dense = dense.reshape((1,) * (2 - dense.ndim) + dense.shape)
        if any(
            size not in (1, own) for size, own in zip(dense.shape[-2:], self.shape, strict=True)
        ):
            raise ValueError(
                f"a dense operand of shape {np.shape(other)} does not broadcast to {self.shape}. "
                "Give it that shape, or size 1 in an axis; for a matrix product, use @."
            )
        A: SparseMatrix = promotion.promoted(self, dtype)
        return A._with_dense(op, dense)

    def _with_dense(self, op: Callable[..., Any], dense: jax.Array) -> SparseMatrix:
        """The matrix has the dtype of the result, and `dense` has two axes or more."""
        if dense.ndim == 2 and eager.serves(self, dense):
            return self._result(eager.with_dense(self, dense, op))
        spec = (None,) * (dense.ndim - checks.pattern(self.indices).ndim) + sharding_of(self.data)
        one = functools.partial(entries.with_dense, shape=self.shape, op=op)
        data = self._each(one, dense, spec=spec)
        stacked = (*data.shape[: data.ndim - self._block_rank], 2)
        same = stacked == self.indices.shape
        with keeping_concrete(self.indices):
            indices = self.indices if same else jnp.broadcast_to(self.indices, stacked)
        return self._result(data, indices=indices)

    def _sum_matrices(self, axes: list[int]) -> SparseMatrix:
        lead = len(self.batch_shape)
        summed = [a for a in axes if a < lead]
        kept = [self.batch_shape[a] for a in range(lead) if a not in summed]
        nse = self.nse * math.prod(self.batch_shape[a] for a in summed)

        def fold(buffer: jax.Array) -> jax.Array:
            moved = jnp.moveaxis(buffer, summed, range(len(kept), lead))
            return moved.reshape(*kept, nse, *buffer.shape[lead + 1 :])

        data = self.data.sum([a - 1 for a in axes if a > lead])
        with keeping_concrete(self.indices):
            indices = auto_sharded(fold, self.indices)
        return self._result(auto_sharded(fold, data), indices=indices)


def unchecked(data: Any, indices: Any, shape: tuple[int, int]) -> SparseMatrix:
    """A matrix on buffers that are known to be right."""
    matrix = object.__new__(SparseMatrix)
    vars(matrix).update(data=data, indices=indices, shape=shape)
    return matrix


def _is_operand(other: Any, symbol: str) -> bool:
    if hasattr(other, "todense"):
        cure = "Convert it with SparseMatrix.from_bcoo or from_scipy."
        if symbol == "/":
            cure = "For two matrices on one pattern, use A.with_data(A.data / B.data)."
        raise TypeError(f"SparseMatrix {symbol} takes no {type(other).__name__}. {cure}")
    return checks.is_dense(other)
