"""Programs that could crash, hang or leak. `test_host.py` runs each in a process of its own."""

import concurrent.futures
import os
import resource
import signal
import sys
import threading
import time

if sys.argv[1] == "one_core":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.sharding import PartitionSpec as P

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, solve

jax.config.update("jax_num_cpu_devices", 4)


def system(side):
    """A matrix, and a right-hand side whose solution is all ones."""
    line = scipy.sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    A = SparseMatrix.from_scipy(scipy.sparse.kronsum(line, line))
    return A, A.sum(1)


def check(x, expected):
    np.testing.assert_allclose(x, expected, rtol=1e-4)


def random_matrices():
    jax.config.update("jax_enable_x64", True)
    run, rng, solved = jax.jit(solve), np.random.default_rng(0), 0
    for size, count in [(20, 50), (20, 110), (100, 300)]:
        for trial in range(1000):
            places = rng.integers(0, size, (count, 2))
            if trial % 3 == 0:
                places[count // 2 :] = places[: count // 2, ::-1]
                places[:size] = np.arange(size)[:, None]
            values = rng.choice([-1.0, 1.0], count) if trial % 2 else rng.normal(size=count)
            A = SparseMatrix(values, places, (size, size))
            x, dense = np.asarray(run(A, np.ones(size))), A.to_scipy().toarray()
            if np.isnan(x).any():
                assert np.linalg.matrix_rank(dense, rtol=1e-11) < size
            else:
                assert abs(dense @ x - 1).max() < 1e-12 * abs(x).max()
                solved += 1
    assert 300 < solved < 2700


def all_at_once():
    A, b = system(120)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    specs = {"in_specs": (P(), P(None, "d")), "out_specs": P(None, "d")}
    sharded = jax.jit(jax.shard_map(solve, mesh=mesh, **specs))
    programs = [
        lambda A: solve(A, b),
        jax.jit(lambda A: solve(A, b) / 2 + solve(A * 2, b)),
        lambda A: sharded(A, jnp.tile(b[:, None], 4)),
        jax.jit(lambda A: jax.vmap(lambda s: s * solve(A * s, b))(jnp.array([1.0, 3.0]))),
    ]

    def work(step):
        check(programs[step % 4](A * (1.0 + step)), 1 / (1 + step))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(16)))


one_core = all_at_once


def memory():
    A, b = system(50)
    gradient, peaks = jax.jit(jds.grad(lambda A: solve(A, b).sum())), []
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for start in range(0, 1000, 250):
            scales = 1 + np.arange(start, start + 250) / 1000
            assert all(pool.map(lambda s: float(gradient(A * s).data[0]) < 0, scales))
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    assert peaks[-1] < 1.1 * peaks[0], peaks


def exit_while_solving():
    A, b = system(120)

    def late():
        threading.main_thread().join()
        check(solve(A * 3, b), 1 / 3)

    solve(A * 3, b)
    threading.Thread(target=late).start()
    run = jax.jit(solve)
    for step in range(6):
        run(A * (1.0 + step), b)


def interrupted():
    """XLA frees its buffers once the caller stops waiting, while the solve goes on."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # so it calls back on this thread
    A, b = system(150)
    programs = [
        lambda scale: solve(A * scale, b).mean(),
        jax.jit(lambda scale: solve(A * scale, b).mean()),
        jax.jit(jax.grad(lambda scale: -solve(A * scale, b).mean())),
    ]
    for program in programs:
        check(program(1.0), 1)
    start = time.perf_counter()
    programs[1](1.5).block_until_ready()
    seconds, interrupts = time.perf_counter() - start, 0

    def time_limit(*_):
        raise TimeoutError

    for step in range(12):
        program = programs[step % 3]
        signal.signal(signal.SIGALRM, time_limit if step % 2 else signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.4 * seconds)
            program(2.0 + step).block_until_ready()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except (KeyboardInterrupt, TimeoutError):
            interrupts += 1
        except (RuntimeError, ValueError):
            assert step % 3, "an eager call must raise what the signal's handler raised"
            interrupts += 1
        unrelated = [np.full(size, 7.0, np.float32) for size in (b.size, A.nse, 2 * A.nse) * 3]
        check(program(1.0), 1)  # it waits for the solve that was left behind
        assert all((array == 7).all() for array in unrelated)
        check(programs[1](2.0 + step), 1 / (2 + step))
    assert interrupts >= 6, interrupts


globals()[sys.argv[1]]()
