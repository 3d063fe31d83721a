"""Calling NumPy code from a compiled program, always on one thread that does nothing else.

SuperLU frees memory only on the thread that allocated it, and XLA calls back on any of its own.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

T = TypeVar("T")
_Reply = queue.SimpleQueue[tuple[Any, BaseException | None]]

# A signal handler can raise between any two steps of Python, and so leave a `Future` or a `Thread`
# in a broken state. These queues change in one step.
_jobs: queue.SimpleQueue[tuple[Callable[[], Any], _Reply] | None] = queue.SimpleQueue()
_turn = threading.Lock()
_used = threading.Event()
_last = threading.local()  # what a callback on this thread raised
_process_of_worker: int | None = os.getpid()


def on_worker(function: Callable[[], T]) -> T:
    """The result of `function()`, run on the worker thread. Only one runs at a time.

    After an interrupt the function runs on to its end, so it must own all the memory that it uses.
    """
    with _turn:
        if _process_of_worker != os.getpid():  # the process is ending, or is a fork
            return function()
        reply = _Reply()
        _jobs.put((function, reply))
        result, error = reply.get()
    if error is not None:
        raise error
    return cast(T, result)


def _work() -> None:
    while (job := _jobs.get()) is not None:
        function, reply = job
        try:
            reply.put((function(), None))
        except BaseException as error:
            reply.put((None, error))
        del job, function, reply  # they hold large arrays


# An executor would refuse work once the main thread has ended, while other threads still solve.
_worker = threading.Thread(target=_work, name="jax_diffspec.sparse", daemon=True)
_worker.start()


@atexit.register
def _stop() -> None:
    global _process_of_worker
    # A callback that comes while the interpreter shuts down aborts the process. A device runs its
    # programs in order, so this waits for those whose results nobody awaited.
    if _used.is_set():
        for device in jax.local_devices():
            (jax.device_put(np.zeros(1 << 16, np.float32), device) + 1).block_until_ready()
    # SuperLU raises an error if the interpreter has to clean up after its thread.
    with _turn:
        _process_of_worker = None
        _jobs.put(None)
        _worker.join()


@contextlib.contextmanager
def keeping_interrupts() -> Iterator[None]:
    """XLA turns what a callback raises into an error of its own. This raises the original."""
    _last.error = None
    try:
        yield
    except Exception:
        if _last.error is not None:
            raise vars(_last).pop("error") from None
        raise


def call(fill: Callable[..., None], results: Sequence[jax.ShapeDtypeStruct], *args: Any) -> Any:
    """Runs `fill(results, *args)` on NumPy arrays. It writes into the results.

    Each array has one leading axis for each `vmap`, of size 1 where an argument is not mapped.
    """
    _used.set()
    return jax.lax.platform_dependent(
        *args,
        cpu=functools.partial(_in_place, fill, results),
        default=functools.partial(_on_copies, fill, results),
    )


def _in_place(fill: Callable[..., None], results: Sequence[Any], *args: Any) -> Any:
    # `pure_callback` would copy the arguments on the pool that runs it, and hang if that is full.
    def callback(_: Any, outputs: Any, *inputs: Any) -> None:
        try:
            fill([np.asarray(out) for out in outputs], *map(np.asarray, inputs))
        except BaseException as error:
            _last.error = error
            raise

    return buffer_callback(callback, list(results), vmap_method="expand_dims")(*args)


def _on_copies(fill: Callable[..., None], results: Sequence[Any], *args: Any) -> Any:
    """For accelerators, whose buffers NumPy cannot read.

    Arrays travel as words: a callback's thread may lack `jax_enable_x64`, and would round them.
    """
    dtypes, rank = [arg.dtype for arg in args], args[0].ndim

    def callback(*words: Any) -> list[np.ndarray]:
        pairs = zip(words, dtypes, strict=True)
        inputs = [np.ascontiguousarray(x).view(dtype)[..., 0] for x, dtype in pairs]
        batch = np.broadcast_shapes(*(x.shape[: inputs[0].ndim - rank] for x in inputs))
        outputs = [np.empty(batch + result.shape, result.dtype) for result in results]
        fill(outputs, *inputs)
        return [out[..., None].view(np.uint32) for out in outputs]

    types = [jax.ShapeDtypeStruct((*r.shape, r.dtype.itemsize // 4), np.uint32) for r in results]
    words = jax.pure_callback(callback, types, *map(_to_words, args), vmap_method="expand_dims")
    return [_from_words(x, result.dtype) for x, result in zip(words, results, strict=True)]


def _to_words(x: jax.Array) -> jax.Array:
    parts = jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x
    return jax.lax.bitcast_convert_type(parts, jnp.uint32).reshape(*x.shape, x.dtype.itemsize // 4)


def _from_words(words: jax.Array, dtype: Any) -> jax.Array:
    part = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    grouped = words.reshape(*words.shape[:-1], -1, *([2] if part.itemsize == 8 else []))
    parts = jax.lax.bitcast_convert_type(grouped, part)
    return jax.lax.complex(parts[..., 0], parts[..., 1]) if part != dtype else parts[..., 0]
