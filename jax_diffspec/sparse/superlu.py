"""Direct solves: SciPy's SuperLU, called on the host in double precision."""

from __future__ import annotations

import collections
import functools
import hashlib
import threading
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import convert
from .layout import vary_together

# A factorisation has no fixed size, so it cannot be a residual. The backward pass finds it again
# by the matrix's content, among the latest few.
_MAX_CACHED = 8
_MAX_CACHED_ENTRIES = 50_000_000

_SINGULAR = 0.1 / np.finfo(np.float64).eps


class _Factors(NamedTuple):
    lu: Any  # of diag(rows) @ A @ diag(cols)
    rows: np.ndarray
    cols: np.ndarray


_cache: collections.OrderedDict[bytes, list[_Factors | None]] = collections.OrderedDict()
_lock = threading.Lock()


def solve(data: jax.Array, indices: jax.Array, b: jax.Array, transpose: bool) -> jax.Array:
    """Solves for each column of `b`; all NaN if the matrix is singular."""
    if not b.size:
        return b
    # As bytes, since a callback's thread may lack `jax_enable_x64` and would round to 32 bits.
    words = _to_words(b)
    callback = functools.partial(_on_host, dtype=b.dtype, transpose=transpose)
    result = jax.ShapeDtypeStruct(words.shape, words.dtype)
    args = _to_words(data), indices.astype(jnp.int32), words
    x = jax.pure_callback(callback, result, *args, vmap_method="expand_dims")
    return vary_together(_from_words(x, b.dtype), b)[0]


def _to_words(x: jax.Array) -> jax.Array:
    parts = jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x
    return jax.lax.bitcast_convert_type(parts, jnp.uint32).reshape(*x.shape, x.dtype.itemsize // 4)


def _from_words(words: jax.Array, dtype: Any) -> jax.Array:
    real = np.finfo(dtype).dtype
    grouped = words.reshape(*words.shape[:-1], -1, *([2] if real.itemsize == 8 else []))
    parts = jax.lax.bitcast_convert_type(grouped, real)
    return jax.lax.complex(parts[..., 0], parts[..., 1]) if real != dtype else parts[..., 0]


def _on_host(data: Any, indices: Any, b: Any, dtype: Any, transpose: bool) -> np.ndarray:
    """Each argument has one leading axis a `vmap`, of size 1 where it is not mapped."""
    data, b = (np.ascontiguousarray(words).view(dtype)[..., 0] for words in (data, b))
    indices = np.ascontiguousarray(indices)
    matrices = np.broadcast_shapes(data.shape[:-1], indices.shape[:-2])
    size = b.shape[-2]
    b = np.broadcast_to(b, np.broadcast_shapes(matrices, b.shape[:-2]) + b.shape[-2:])
    x = np.full(b.shape, np.nan, dtype)
    for at, factors in zip(np.ndindex(matrices), _cached(data, indices, size), strict=True):
        if factors is not None:
            served = tuple(i if n > 1 else slice(None) for i, n in zip(at, matrices, strict=True))
            sides = np.moveaxis(b[served], -2, 0)
            first, last = (
                (factors.cols, factors.rows) if transpose else (factors.rows, factors.cols)
            )
            with np.errstate(all="ignore"):
                scaled = first[:, None] * sides.reshape(size, -1)
                found = last[:, None] * factors.lu.solve(scaled, "T" if transpose else "N")
                x[served] = np.moveaxis(found.reshape(sides.shape), 0, -2)
    return x[..., None].view(np.uint32)


def _cached(data: np.ndarray, indices: np.ndarray, size: int) -> list[_Factors | None]:
    batch = np.broadcast_shapes(data.shape[:-1], indices.shape[:-2])
    data = np.broadcast_to(data, batch + data.shape[-1:])
    indices = np.broadcast_to(indices, batch + indices.shape[-2:])
    digest = hashlib.sha256(repr((size, data.dtype, data.size, data.shape[-1])).encode())
    digest.update(np.ascontiguousarray(data).data)
    digest.update(np.ascontiguousarray(indices).data)
    key = digest.digest()
    with _lock:
        if key not in _cache:
            _cache[key] = [_factorise(data[at], indices[at], size) for at in np.ndindex(batch)]
        _cache.move_to_end(key)
        while len(_cache) > _MAX_CACHED or (len(_cache) > 1 and _entries() > _MAX_CACHED_ENTRIES):
            _cache.popitem(last=False)
        return _cache[key]


def _entries() -> int:
    return sum(factors.lu.nnz for batch in _cache.values() for factors in batch if factors)


def _factorise(data: np.ndarray, indices: np.ndarray, size: int) -> _Factors | None:
    """The factors, or `None` for a matrix that is singular or not finite."""
    import scipy.linalg
    import scipy.sparse.linalg

    wide = data.astype(np.promote_types(data.dtype, np.float64))
    matrix = convert.to_scipy(wide, indices, (size, size))
    if not np.isfinite(matrix.data).all():
        return None
    # Scaling first keeps a badly scaled matrix from passing for a singular one.
    rows = _scales(abs(matrix).max(axis=1))
    matrix = matrix.multiply(rows[:, None])
    cols = _scales(abs(matrix).max(axis=0))
    matrix = matrix.multiply(cols[None, :]).tocsc()
    try:
        lu = scipy.sparse.linalg.splu(matrix)
    except RuntimeError:
        return None
    condition = abs(matrix).sum(axis=0).max() * _inverse_norm(lu, size, matrix.dtype)
    if not condition < _SINGULAR:
        return None
    if condition > 2 / np.finfo(data.dtype).eps:
        warnings.warn(
            f"solve: the matrix is singular to {data.dtype} precision (condition number about "
            f"{condition:.1e}), so the result may mean nothing. Use float64, or regularise it.",
            scipy.linalg.LinAlgWarning,
            stacklevel=1,
        )
    return _Factors(lu, rows, cols)


def _scales(largest: Any) -> np.ndarray:
    """Powers of two, which round nothing."""
    return np.asarray(np.ldexp(1.0, -np.frexp(largest.toarray().ravel())[1].clip(-1000)))


def _inverse_norm(lu: Any, size: int, dtype: Any) -> float:
    """An estimate of the norm of the inverse, from one step of the power method."""
    # SciPy's `onenormest` would draw from the user's global random generator.
    x = np.random.default_rng(0).standard_normal(size).astype(dtype)
    with np.errstate(all="ignore"):
        x = lu.solve(x)
        return float(np.linalg.norm(lu.solve(x / np.linalg.norm(x), "H")))
