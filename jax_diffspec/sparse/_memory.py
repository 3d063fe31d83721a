"""Arrays that pass from the host to JAX, and whether there is room for them."""

from __future__ import annotations

import contextlib
import math
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """At an address where JAX on a CPU can read it, and so needs no copy of its own."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, room, offset=-room.ctypes.data % 64)


def copied(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    copy = empty(array.shape, dtype or array.dtype)
    with np.errstate(over="ignore"):
        copy[...] = array
    return copy


def put(array: Any, dtype: Any = None) -> jax.Array:
    """An array that nothing else holds, as JAX's."""
    array = np.asarray(array)
    with own_transfers():
        result: jax.Array = jax.device_put(array.astype(dtype or array.dtype, copy=False))
    return result


@contextlib.contextmanager
def own_transfers() -> Iterator[None]:
    """Lets what the host works out pass `jax.transfer_guard`, which is for the caller's arrays."""
    with jax.transfer_guard_host_to_device("allow"):
        yield


def owned(values: Any) -> jax.Array:
    """`jnp.asarray`, but that would share the caller's memory, and wrap large integers."""
    if isinstance(values, jax.Array) or any(
        isinstance(x, jax.Array) for x in jax.tree.leaves(values)
    ):
        return jnp.asarray(values)
    array = np.asarray(values)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind in "iu" and dtype != array.dtype and array.size:
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:
            raise OverflowError(
                f"the values reach {max(array.min(), array.max(), key=abs)}, which {dtype} cannot "
                "hold. Convert them with astype(float), or turn on jax_enable_x64."
            )
    return jnp.asarray(jax.device_put(copied(array, dtype)))


def check_room(count: int, bytes_each: int, what: str) -> None:
    """`what` has a place for the count."""
    most = room() // bytes_each
    if count > most:
        raise ValueError(
            f"{what.format(count)}, or about {count * bytes_each / 1e9:,.1f} GB, but at most "
            f"{most:,} fit here. Call sum_duplicates first, or work with dense vectors, as in "
            "A @ (B @ x)."
        )


def room() -> int:
    """The machine's memory, or what is left of the process's address space if that is less."""
    if not hasattr(os, "sysconf"):  # Windows
        return 2**63
    import resource

    page, (limit, _) = os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)
    memory = os.sysconf("SC_PHYS_PAGES") * page
    if limit == resource.RLIM_INFINITY:
        return memory
    with contextlib.suppress(OSError):  # only Linux tells what is in use
        limit -= int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * page
    return max(min(memory, limit), 0)
