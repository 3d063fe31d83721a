"""Timing for the benchmarks: contenders take turns, so that drift hits them all alike."""

import gc
import platform
import statistics
import time
from collections.abc import Callable, Mapping

import jax


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int, wait: bool = True
) -> dict[str, float]:
    """The median seconds of each contender, after one run to warm up.

    To `wait` for a result flattens it, which is no part of the cost of an eager gradient.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            gc.collect()
            start = time.perf_counter()
            result = run()
            if wait:
                jax.block_until_ready(result)
            times[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def compare(
    name: str,
    ours: Callable[[], object],
    peer: Callable[[], object],
    rounds: int,
    wait: bool = True,
) -> None:
    """Prints our time over the peer's, from five races."""
    races = [race({"ours": ours, "peer": peer}, rounds, wait) for _ in range(5)]
    ratios = [seconds["ours"] / seconds["peer"] for seconds in races]
    times = [1e3 * statistics.median(seconds[key] for seconds in races) for key in races[0]]
    print(
        f"{name}: median {statistics.median(ratios):.4f}x, worst {max(ratios):.4f}x "
        f"({times[0]:.2f} ms and {times[1]:.2f} ms)"
    )


def print_machine() -> None:
    device = jax.devices()[0].device_kind
    print(f"jax {jax.__version__}, Python {platform.python_version()}, {device}")
