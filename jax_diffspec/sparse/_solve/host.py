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
_Reply = queue.SimpleQueue[tuple[Any, BaseException | None]]  # a result, or else an error
_Results = Sequence[jax.ShapeDtypeStruct]

# A signal handler can raise between any two steps of Python, and so leave a `Future` or a `Thread`
# in a broken state. These queues change in one step.
_jobs: queue.SimpleQueue[tuple[Callable[[], Any], _Reply] | None] = queue.SimpleQueue()
_turn = threading.Lock()  # held by the thread whose job the worker has
_used = threading.Event()  # set once any program has a callback of this module
_last = threading.local()  # its `error` is what a callback on this thread raised
_process_of_worker: int | None = os.getpid()  # `None` once the worker has stopped


def on_worker(function: Callable[[], T]) -> T:
    """The result of `function()`, run on the worker thread. Only one runs at a time.

    After an interrupt the function runs on to its end, so it must own all the memory that it uses.
    """
    with _turn:
        if not _has_a_worker():
            return function()
        reply = _Reply()
        _jobs.put((function, reply))
        result, error = reply.get()
    if error is not None:
        raise error
    return cast(T, result)


def fill_on_worker(fill: Callable[..., T], results: list[np.ndarray], *args: np.ndarray) -> T:
    """For a callback: runs `fill(results, *args)` on the worker thread, and gives its result."""
    # The worker gets copies: after an interrupt it runs on, while XLA frees these buffers.
    own_results = [np.empty_like(result) for result in results]
    own_args = [np.copy(arg) for arg in args]
    returned = on_worker(functools.partial(fill, own_results, *own_args))
    for result, own_result in zip(results, own_results, strict=True):
        result[...] = own_result
    return returned


def _work() -> None:
    """The worker thread. It runs jobs until it is given `None`."""
    while True:
        job = _jobs.get()
        if job is None:
            return
        function, reply = job
        try:
            reply.put((function(), None))
        except BaseException as error:
            reply.put((None, error))
        del job, function, reply  # they hold large arrays


# An executor would refuse work once the main thread has ended, while other threads still solve.
_worker = threading.Thread(target=_work, name="jax_diffspec.sparse", daemon=True)


def _has_a_worker() -> bool:
    """Starts the worker on first use. A fork has none, and nor has a process that is ending."""
    if _process_of_worker != os.getpid():
        return False
    if _worker.ident is None:
        with contextlib.suppress(RuntimeError):  # Python starts no thread while it shuts down
            _worker.start()
    return _worker.ident is not None


@atexit.register
def _stop() -> None:
    """Ends the worker thread, after all callbacks that are still to come."""
    global _process_of_worker
    # A callback that comes while the interpreter shuts down aborts the process. A device runs its
    # programs in order, so this waits for those whose results nobody awaited.
    if _used.is_set():
        for device in jax.local_devices():
            zeros = jax.device_put(np.zeros(1 << 16, np.float32), device)
            (zeros + 1).block_until_ready()
    # SuperLU raises an error if the interpreter has to clean up after its thread.
    with _turn:
        _process_of_worker = None
        if _worker.is_alive():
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


def call(fill: Callable[..., None], results: _Results, *args: jax.Array) -> Any:
    """Runs `fill(results, *args)` on NumPy arrays. It writes into the results.

    Each array has one leading axis for each `vmap`, of size 1 where an argument is not mapped.
    """
    _used.set()
    return jax.lax.platform_dependent(
        *args,
        cpu=functools.partial(_in_place, fill, results),
        default=functools.partial(_on_copies, fill, results),
    )


def call_on_worker(fill: Callable[..., None], results: _Results, *args: jax.Array) -> Any:
    """As `call`, for a `fill` that runs on the worker thread from start to end."""
    return call(functools.partial(fill_on_worker, fill), results, *args)


def served_by(
    matrix_index: tuple[int, ...], batch_shape: tuple[int, ...]
) -> tuple[int | slice, ...]:
    """The index of one matrix's right-hand sides: all, along an axis with a single matrix."""
    index: list[int | slice] = []
    for position, length in zip(matrix_index, batch_shape, strict=True):
        index.append(position if length > 1 else slice(None))
    return tuple(index)


def _in_place(fill: Callable[..., None], results: _Results, *args: jax.Array) -> Any:
    """For the CPU, where NumPy works on XLA's own buffers.

    `pure_callback` would copy the arguments on the pool that runs it, and hang if that is full.
    """

    def callback(_: Any, outputs: Any, *inputs: Any) -> None:
        try:
            output_arrays = [np.asarray(output) for output in outputs]
            fill(output_arrays, *map(np.asarray, inputs))
        except BaseException as error:
            _last.error = error
            raise

    return buffer_callback(callback, list(results), vmap_method="expand_dims")(*args)


def _on_copies(fill: Callable[..., None], results: _Results, *args: jax.Array) -> Any:
    """For accelerators, whose buffers NumPy cannot read.

    Arrays travel as 32-bit words, along one more axis at the end. A callback's thread may lack
    `jax_enable_x64`, and would round an array of double precision.
    """
    dtypes = [arg.dtype for arg in args]
    rank_without_vmap = args[0].ndim

    def callback(*input_words: np.ndarray) -> list[np.ndarray]:
        inputs = []
        for words, dtype in zip(input_words, dtypes, strict=True):
            inputs.append(np.ascontiguousarray(words).view(dtype)[..., 0])
        vmap_axes = inputs[0].ndim - rank_without_vmap
        batch_shapes = [array.shape[:vmap_axes] for array in inputs]
        batch_shape = np.broadcast_shapes(*batch_shapes)
        outputs = [np.empty(batch_shape + result.shape, result.dtype) for result in results]
        fill(outputs, *inputs)
        return [output[..., None].view(np.uint32) for output in outputs]

    word_types = [jax.ShapeDtypeStruct(_shape_in_words(result), np.uint32) for result in results]
    arg_words = [_to_words(arg) for arg in args]
    result_words = jax.pure_callback(callback, word_types, *arg_words, vmap_method="expand_dims")
    pairs = zip(result_words, results, strict=True)
    return [_from_words(words, result.dtype) for words, result in pairs]


def _shape_in_words(array: jax.Array | jax.ShapeDtypeStruct) -> tuple[int, ...]:
    return (*array.shape, array.dtype.itemsize // 4)


def _to_words(array: jax.Array) -> jax.Array:
    reals = array
    if jnp.iscomplexobj(array):
        reals = jnp.stack([array.real, array.imag], axis=-1)
    return jax.lax.bitcast_convert_type(reals, jnp.uint32).reshape(_shape_in_words(array))


def _from_words(words: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """Undoes `_to_words`."""
    is_complex = dtype.kind == "c"
    real_dtype = np.finfo(dtype).dtype if is_complex else dtype
    # The last axis becomes one over the real numbers of an entry, of which a complex one has two.
    grouped_shape = [*words.shape[:-1], -1]
    if real_dtype.itemsize == 8:
        grouped_shape.append(2)  # the cast joins these two words into one number
    reals = jax.lax.bitcast_convert_type(words.reshape(grouped_shape), real_dtype)
    if is_complex:
        return jax.lax.complex(reals[..., 0], reals[..., 1])
    return reals[..., 0]
