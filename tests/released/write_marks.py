"""Writes the files that `test_stored_marks.py` opens, with release 0.5.0.

    python tests/released/write_marks.py tests/released/0.5.0
    python tests/released/write_marks.py tests/released/0.5.0/nnx

Use the oldest supported JAX for the first, since a later one can read its pickles. The second needs
`nnx.List`, which came with Flax 0.12; it was written with Flax 0.12.8 and JAX 0.10.2.
"""

import pathlib
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from write_ties import Cloudpickler, write, write_json

import jax_diffspec as jds

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent))
import stored_marks
from stored_marks import RUNS, WAYS, Above, layout, optimizer, run, start
from stored_ties import fit_of, readings
from support import x64


def write_orbax(path, tree):
    with ocp.Checkpointer(ocp.StandardCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(path.resolve(), tree)
    (path / "commit_success.txt").write_text("Checkpoint commit was successful\n")


def has_equinox(tree):
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, eqx.Module))
    return any(isinstance(node, eqx.Module) for node in nodes)


def write_trees(folder, name, trees):
    write(folder, **{name: trees})
    write_json(folder / f"{name}.json", {x: layout(tree) for x, tree in trees.items()})
    # Equinox cannot use any treedef that was pickled.
    treedefs = {x: jax.tree.structure(tree) for x, tree in trees.items() if not has_equinox(tree)}
    if treedefs:
        write(folder, **{f"{name}_treedefs": treedefs})


def write_runs(folder, title, names):
    """The parameters and the state after two steps, and the numbers after two more."""
    runs = {x: run(x, start(x), optimizer(x).init(start(x)), 2) for x in names}
    states = {name: state for name, (_, state) in runs.items()}
    write(folder, **{f"{title}_params": {name: params for name, (params, _) in runs.items()}})
    write_json(folder / f"{title}_params.json", {x: layout(runs[x][0]) for x in runs})
    write_json(folder / f"{title}_later.json", {x: layout(run(x, *runs[x], 2)) for x in runs})
    write_trees(folder, f"{title}_states", states)
    write_orbax(folder / f"{title}_orbax", states)


def write_vectors(folder):
    halves, vectors, expected = {}, {}, {}
    for name, (kind, how) in WAYS.items():
        if "bounds" not in how:
            halves[name] = jds.partition(start(kind), **how)
        vector, unravel = vectors[name] = jds.ravel(start(kind), **how)
        expected[name] = {
            "vector": vector.tolist(),
            "names": unravel.names,
            "bounds": jnp.array(unravel.bounds).tolist(),
            "moved": layout(unravel(vector + 0.125)),
        }
    treedefs = {name: jax.tree.structure(rest) for name, (_, rest) in halves.items()}
    write(folder, halves=halves, rest_treedefs=treedefs, vectors=vectors)
    write_json(folder / "vectors.json", expected)


def write_fits(folder, precision, names):
    """A fit keeps what was read from it, so each is stored before that and after."""
    found, fresh, read = {}, {}, {}
    for name in names:
        fresh[name] = fit_of(name, allow_float32=precision == "float32")
        read[name] = fit = fit_of(name, allow_float32=precision == "float32")
        found[name] = {"names": fit.names, "printed": str(fit), "readings": readings(fit)}
    write(folder, **{f"fresh_{precision}": fresh, f"read_{precision}": read})
    write_json(folder / f"fits_{precision}.json", found)


def custom_functions():
    """Their rules are not the true derivatives, so a lost rule shows."""

    @jds.custom_jvp
    def forward(params):
        return params["a"] * params["b"]

    @jds.custom_vjp
    def backward(params):
        return params["a"] * params["b"]

    forward.defjvp(lambda x, t: (forward(*x), 10 * t[0]["a"] + 20 * t[0]["b"]))
    backward.defvjp(lambda x: (backward(x), None), lambda _, g: ({"a": 30 * g, "b": 40 * g},))
    return {"custom_jvp": forward, "custom_vjp": backward}


def main(folder):
    write_trees(folder, "containers", stored_marks.containers())
    models = stored_marks.equinox_models()
    write_trees(folder, "models", models)
    write_orbax(folder / "models_orbax", eqx.filter(models, eqx.is_array))
    write_runs(folder, "runs", RUNS)
    write_runs(folder, "defaults", ["float field"])
    write_vectors(folder)
    write(folder, constraint=Above(1.0))
    with (folder / "rules.cloudpickle").open("wb") as file:
        Cloudpickler(file).dump(custom_functions())
    write_fits(folder, "float32", ["at a bound"])
    with x64():
        write_fits(folder, "float64", ["tied", "frozen"])


def main_for_nnx(folder):
    from flax import nnx

    models = stored_marks.nnx_models()
    write_trees(folder, "models", models)
    # Orbax cannot restore a model with an `nnx.List` itself, whether it is frozen or not.
    states = {name: nnx.state(models[name]) for name in ("stock", "list")}
    write_orbax(folder / "models_orbax", {"module": models["module"], **states})
    write_runs(folder, "runs", ["nnx"])
    write_runs(folder, "defaults", ["plain variable"])

    model = start("nnx")
    its_optimizer = stored_marks.nnx_optimizer(model)
    stored_marks.run_in_place(model, its_optimizer, 2)
    state = nnx.state(its_optimizer)
    write_trees(folder, "optimizer", {"model": model, "state": state})
    write_orbax(folder / "optimizer_orbax", state)
    stored_marks.run_in_place(model, its_optimizer, 2)
    later = {"model": layout(model), "state": layout(nnx.state(its_optimizer))}
    write_json(folder / "optimizer_later.json", later)


if __name__ == "__main__":
    assert jds.__version__ == "0.5.0"
    folder = pathlib.Path(sys.argv[1])
    folder.mkdir()
    (main_for_nnx if folder.name == "nnx" else main)(folder)
