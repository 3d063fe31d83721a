"""How the cost of path patterns, of ties and of standard errors grows with their number."""

import numpy as np
from timing import print_machine, race

import jax_diffspec as jds
from jax_diffspec.constraints import derived, positive


def one_pattern_each(count: int) -> object:
    tree = {f"block{n}": {f"w{n}": np.ones(2, "float32")} for n in range(count)}
    patterns = [f"**.w{n}" for n in range(count)]
    return lambda: (
        jds.explain(tree, wrt=patterns),
        jds.explain(tree, constraints=dict.fromkeys(patterns, positive)),
    )


def derived_buffers(count: int) -> object:
    tree = {"a": [np.float32(1)] * count, "d": [np.float32(2)] * count}
    within = {f"d.{n}": derived(lambda p, n=n: 2 * p["a"][n]) for n in range(count)}

    def there_and_back() -> object:
        vector, unravel = jds.ravel(tree, constraints=within)
        return unravel(vector)

    return there_and_back


def standard_errors(count: int) -> object:
    vector, unravel = jds.ravel(np.ones(count, "float32"), constraints={"**": positive})
    covariance = np.eye(count)
    return lambda: unravel.standard_errors(vector, covariance)


if __name__ == "__main__":
    print_machine()
    for task, count in [(one_pattern_each, 300), (derived_buffers, 100), (standard_errors, 400)]:
        races = [race({"few": task(count), "many": task(10 * count)}, 3) for _ in range(3)]
        _, median, worst = sorted(seconds["many"] / seconds["few"] for seconds in races)
        print(
            f"{task.__name__}: {10 * count:,} take {median:.1f} ({worst:.1f}) times as long as "
            f"{count}, which is {races[0]['many']:.3f} s"
        )
