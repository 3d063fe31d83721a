"""Arrays that pass from the host to JAX, and whether there is room for them."""

from __future__ import annotations

import contextlib
import math
import os
import pathlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ._types import DType, Shape

_ALIGNMENT = 64  # in bytes


def empty(shape: Shape, dtype: DType) -> np.ndarray:
    """As `np.empty`, but aligned so that JAX on a CPU can use the array without copying it."""
    dtype = np.dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    storage = np.empty(nbytes + _ALIGNMENT, np.uint8)
    offset = -storage.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, dtype, storage, offset=offset)


def copied(array: np.ndarray, dtype: DType | None = None) -> np.ndarray:
    """A copy that is aligned as by `empty`. As in JAX, a conversion overflows with no warning."""
    copy = empty(array.shape, dtype or array.dtype)
    with np.errstate(over="ignore"):
        copy[...] = array
    return copy


def put(array: ArrayLike, dtype: DType | None = None) -> jax.Array:
    """Hands an array to JAX, which may share its memory. So nothing else may hold the array."""
    on_host = np.asarray(array)
    on_host = on_host.astype(dtype or on_host.dtype, copy=False)
    with own_transfers():
        result: jax.Array = jax.device_put(on_host)
    return result


@contextlib.contextmanager
def own_transfers() -> Iterator[None]:
    """Lets what the host works out pass `jax.transfer_guard`, which is for the caller's arrays."""
    with jax.transfer_guard_host_to_device("allow"):
        yield


def owned(values: ArrayLike) -> jax.Array:
    """The caller's values as an array of JAX.

    `jnp.asarray` alone would share the memory of a NumPy array, and wrap large integers.
    """
    if isinstance(values, jax.Array):
        return jnp.asarray(values)
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        return jnp.asarray(values)
    array = np.asarray(values)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind in "iu" and dtype != array.dtype and array.size:
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:
            extreme = max(array.min(), array.max(), key=abs)
            raise OverflowError(
                f"the values reach {extreme}, which {dtype} cannot "
                "hold. Convert them with astype(float), or turn on jax_enable_x64."
            )
    return jnp.asarray(jax.device_put(copied(array, dtype)))


def check_room(count: int, bytes_each: int, refusal: str) -> None:
    """Raises if so many items do not fit in memory.

    `refusal` starts the message, and has a pair of braces where the count goes.
    """
    most = room() // bytes_each
    if count > most:
        raise ValueError(
            f"{refusal.format(count)}, or about {count * bytes_each / 1e9:,.1f} GB, but at most "
            f"{most:,} fit here. Call sum_duplicates first, or work with dense vectors, as in "
            "A @ (B @ x)."
        )


def room() -> int:
    """The machine's memory in bytes, or what is left of the process's address space if less."""
    if not hasattr(os, "sysconf"):  # Windows
        return 2**63
    import resource

    page_size = os.sysconf("SC_PAGE_SIZE")
    physical = os.sysconf("SC_PHYS_PAGES") * page_size
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space == resource.RLIM_INFINITY:
        return physical
    with contextlib.suppress(OSError):  # only Linux tells what is in use
        pages_in_use = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
        address_space -= pages_in_use * page_size
    return max(min(physical, address_space), 0)
