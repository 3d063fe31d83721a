"""Writes the files that `test_stored_fits.py` opens, with release 0.3.0 installed.

    python tests/released/write_fits.py tests/released/0.3.0

Use the oldest supported JAX, since a later one can read its pickles.
"""

import dataclasses
import pathlib
import pickle
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import stored_model
from stored_fits import OPTIMIZERS, WITHIN, nnx_model, run, start, taken_apart
from stored_trees import DENSE, OPTIMIZER, frozen_trees, step

import jax_diffspec as jds
import jax_diffspec.sparse


def local_instances():
    """cloudpickle stores their class with all that `register` did to it."""

    @jds.register
    @dataclasses.dataclass(repr=False)
    class Local:
        a: jax.Array
        b: jax.Array

    return Local(2.0, 3.0), jds.freeze(Local(4.0, 5.0), "a")


def main(folder):
    frozen, params = frozen_trees(), stored_model.start()
    gradient = jds.grad(stored_model.loss)(params)
    runs = {name: run(name, start(), x.init(start()), 2) for name, x in OPTIMIZERS.items()}
    halves = {name: jds.partition(tree, **how) for name, (tree, how) in taken_apart().items()}
    modules = jds, jds.tree, jds.constraints, jax_diffspec.sparse
    A, model = jax_diffspec.sparse.SparseMatrix.fromdense(jnp.array(DENSE)), nnx_model()
    rules = jds.custom_jvp(stored_model.double), jds.custom_vjp(stored_model.double)
    rules[0].defjvp(stored_model.double)
    rules[1].defvjp(stored_model.double, stored_model.double)
    things = {
        "frozen": frozen,
        "frozen_treedefs": {name: jax.tree.structure(tree) for name, tree in frozen.items()},
        "state": step(frozen, OPTIMIZER.init(frozen))[1],
        "gradient": (gradient, jax.tree.structure(gradient), jax.tree.leaves(gradient)),
        "runs": runs,
        "later": {name: run(name, *halfway, 2)[0] for name, halfway in runs.items()},
        "halves": halves,
        "rest_treedefs": {name: jax.tree.structure(rest) for name, (_, rest) in halves.items()},
        "vectors": {name: jds.ravel(tree, **how) for name, (tree, how) in taken_apart().items()},
        "split": jds.split(params),
        "nnx_state": {
            jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf)
            for path, leaf in jax.tree.leaves_with_path(step(model, OPTIMIZER.init(model))[1])
        },
        "public": {
            (module.__name__, name): getattr(module, name)
            for module in modules
            for name in module.__all__
            if getattr(module, name) not in modules
        },
        "objects": (
            jds.explain(start(), constraints=WITHIN),
            jds.spec_of(type(A.to_bcoo())),
            jax_diffspec.sparse.plan_product(A.T, A),
            *rules,
        ),
    }
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing, protocol=4))

    (folder / "optimizer.cloudpickle").write_bytes(cloudpickle.dumps(OPTIMIZERS["adam"]))
    (folder / "class.cloudpickle").write_bytes(cloudpickle.dumps(local_instances()))
    with ocp.Checkpointer(ocp.StandardCheckpointHandler(use_ocdbt=False)) as checkpointer:
        saved = {"runs": runs, "gradient": gradient, "rest": halves["constrained"][1]}
        checkpointer.save((folder / "orbax").resolve(), saved)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
