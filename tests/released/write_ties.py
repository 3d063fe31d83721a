"""Writes the files that `test_stored_ties.py` and `test_stored_layers.py` open, with release 0.4.0.

    python tests/released/write_ties.py tests/released/0.4.0
    python tests/released/write_ties.py tests/released/0.4.0/nnx

Use the oldest supported JAX for the first, since a later one can read its pickles. The second needs
`nnx.List`, which came with Flax 0.12; it was written with Flax 0.12.8 and JAX 0.10.2.
"""

import json
import os
import pathlib
import pickle
import sys
import types

import cloudpickle
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

import jax_diffspec as jds
import jax_diffspec.fit
import jax_diffspec.sparse

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent))
import stored_ties
from stored_ties import (
    CONSTRAINTS,
    OPTIMIZERS,
    TIES,
    WAYS,
    fit_of,
    layout,
    look_up,
    readings,
    start,
)
from stored_trees import OPTIMIZER
from support import x64


class Cloudpickler(cloudpickle.Pickler):
    """It leaves out the folder of each function's source file."""

    def reducer_override(self, obj):
        if isinstance(obj, types.CodeType):
            short = obj.replace(co_filename=os.path.basename(obj.co_filename))
            return self.dispatch_table[types.CodeType](short)
        reduced = super().reducer_override(obj)
        if isinstance(obj, types.FunctionType) and reduced is not NotImplemented:
            _, its_globals, *_ = reduced[1]
            its_globals.pop("__file__", None)
        return reduced


def write(folder, **things):
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing, protocol=4))


def write_json(path, things):
    lines = (f"{json.dumps(name)}: {json.dumps(thing)}" for name, thing in things.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_frozen(folder, trees):
    write(folder, frozen=trees, frozen_treedefs={x: jax.tree.structure(trees[x]) for x in trees})
    write_json(folder / "frozen.json", {name: layout(tree) for name, tree in trees.items()})


def write_runs(folder, runs, later):
    states = {name: state for name, (_, state) in runs.items()}
    write(folder, runs=runs, later=later)
    write_json(folder / "states.json", {name: layout(state) for name, state in states.items()})
    with ocp.Checkpointer(ocp.StandardCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save((folder / "orbax").resolve(), states)
    (folder / "orbax" / "commit_success.txt").write_text("Checkpoint commit was successful\n")


def write_fits(folder, precision, names):
    """A fit keeps what was read from it, so each is stored before that and after."""
    found, fresh, read = {}, {}, {}
    for name in names:
        fresh[name], read[name] = fit_of(name), fit_of(name)
        fit = read[name]
        found[name] = {"names": fit.names, "printed": str(fit), "readings": readings(fit)}
    write(folder, **{f"fresh_{precision}": fresh, f"read_{precision}": read})
    write_json(folder / f"fits_{precision}.json", found)


def write_failure(folder):
    try:
        fit_of("frozen", max_nfev=2)
    except jax_diffspec.fit.ConvergenceError as error:
        write(folder, failure=(error, str(error), layout(error.params)))


def main(folder):
    write_frozen(folder, stored_ties.frozen_trees())
    runs = {x: stored_ties.run(x, start(), OPTIMIZERS[x].init(start()), 2) for x in OPTIMIZERS}
    write_runs(folder, runs, {x: stored_ties.run(x, *runs[x], 2)[0] for x in runs})
    with (folder / "optimizer.cloudpickle").open("wb") as file:
        Cloudpickler(file).dump(OPTIMIZERS["all"])

    rows = jds.grad(look_up, rows="rows")(start())["rows"]
    halves = {x: jds.partition(start(), **how) for x, how in WAYS.items() if "bounds" not in how}
    vectors = {name: jds.ravel(start(), **how) for name, how in WAYS.items()}
    modules = jds, jds.tree, jds.constraints, jax_diffspec.fit, jax_diffspec.sparse
    write(
        folder,
        rows=(rows, jax.tree.structure(rows)),
        halves=halves,
        rest_treedefs={name: jax.tree.structure(rest) for name, (_, rest) in halves.items()},
        vectors=vectors,
        split=jds.split(start()),
        constraints=CONSTRAINTS,
        explanation=jds.explain(start(), constraints=TIES),
        public={
            (module.__name__, name): getattr(module, name)
            for module in modules
            for name in module.__all__
            if getattr(module, name) not in modules
        },
    )
    moved = {
        name: {
            "names": unravel.names,
            "bounds": jnp.array(unravel.bounds).tolist(),
            "moved": layout(unravel(vector + 0.125)),
        }
        for name, (vector, unravel) in vectors.items()
    }
    write_json(folder / "vectors.json", moved)

    write_fits(folder, "float32", ["at a bound"])
    with x64():
        write_fits(folder, "float64", stored_ties.FITS)
    write_failure(folder)


def main_for_nnx(folder):
    from stored_layers import frozen_models, run, trained_models

    write_frozen(folder, frozen_models())
    runs = {name: run(model, OPTIMIZER.init(model), 2) for name, model in trained_models().items()}
    write_runs(folder, runs, {name: run(*halfway, 2)[0] for name, halfway in runs.items()})


if __name__ == "__main__":
    assert jds.__version__ == "0.4.0"
    folder = pathlib.Path(sys.argv[1])
    folder.mkdir()
    (main_for_nnx if folder.name == "nnx" else main)(folder)
