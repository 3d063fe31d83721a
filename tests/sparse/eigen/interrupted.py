"""Ctrl-C in the middle of a search, in a process of its own. The next call must be right."""

import signal
import threading

import jax
import numpy as np
from eigen_problems import grid, hypercube, ours

from jax_diffspec.sparse import eigsh
from jax_diffspec.sparse._eigen import arpack

jax.config.update("jax_cpu_enable_async_dispatch", False)  # so it calls back on this thread
signal.signal(signal.SIGINT, signal.default_int_handler)
honest = arpack.call
caught = threading.Event()


def interrupting(*args, **options):
    arpack.call = honest
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    caught.wait(20)  # the search goes on only once the caller has left
    return honest(*args, **options)


# The grid takes factors, and the hypercube takes none.
for A in (ours(grid(40, 30)), ours(grid(40, 30)).astype(np.complex64), ours(hypercube(9))):
    expected, _ = eigsh(A, 3, which="SA")
    caught.clear()
    arpack.call = interrupting
    try:
        eigsh(A, 3, which="SA")
    except KeyboardInterrupt:
        caught.set()
    assert caught.is_set()
    np.testing.assert_array_equal(eigsh(A, 3, which="SA")[0], expected)
