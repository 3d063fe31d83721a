"""How fits from careless starts end, beside `curve_fit` and lmfit. Nothing is timed."""

import collections
import pathlib
import sys
import warnings

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import scipy.optimize
from timing import print_machine

from jax_diffspec.constraints import between
from jax_diffspec.fit import least_squares

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))
from careless_fits import judge, tasks


def ours(task):
    fit = least_squares(
        lambda p, x, y: task.function(jnp, x, *p) - y,
        task.start,
        task.x,
        task.y,
        constraints={"**": between(task.low, None)},
        allow_float32=True,
        **task.options,
    )
    return fit.params, fit.errors[""]


def by_curve_fit(task):
    values, covariance = scipy.optimize.curve_fit(
        lambda x, *values: task.function(np, x, *values),
        task.x,
        task.y,
        task.start,
        bounds=(task.low, np.inf),
        method="trf" if task.options else None,
        **task.options,
    )
    return values, np.sqrt(covariance.diagonal())


def by_lmfit(task):
    params = lmfit.Parameters()
    for number, value in enumerate(task.start):
        params.add(f"p{number}", value, min=task.low)
    fit = lmfit.minimize(
        lambda p: task.function(np, task.x, *p.valuesdict().values()) - task.y,
        params,
        method="least_squares" if task.options else "leastsq",
        **task.options,
    )
    if not fit.success:
        raise RuntimeError(fit.message)
    found = fit.params.values()
    return [x.value for x in found], [np.inf if x.stderr is None else x.stderr for x in found]


def outcome(fit, task):
    try:
        values, errors = fit(task)
    except (RuntimeError, ValueError):
        return "error"
    return judge(task, values, errors)


def count(name, fit):
    """Prints the outcomes of 400 fits: the median of three seeds, and the worst."""
    runs = [collections.Counter(outcome(fit, x) for x in tasks(400, seed)) for seed in range(3)]
    cells = []
    for kind in ("right", "local", "error", "wrong"):
        counts = sorted(run[kind] for run in runs)
        cells.append(f"{kind} {counts[1]} ({counts[0 if kind == 'right' else -1]})")
    print(f"{name}: {', '.join(cells)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_machine()
    count("least_squares in float32", ours)
    jax.config.update("jax_enable_x64", True)
    count("least_squares", ours)
    count("curve_fit", by_curve_fit)
    count("lmfit", by_lmfit)
