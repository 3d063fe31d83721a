"""Writes the files that `test_stored_trees.py` opens, with release 0.2.0 or a later one installed.

    python tests/released/write_trees.py tests/released/VERSION

Use the oldest supported JAX, since a later one can read its pickles.
"""

import pathlib
import pickle
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import stored_model
from stored_trees import DENSE, OPTIMIZER, frozen_trees, held_by_others, partitioned, step

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, plan_product


def main(folder):
    frozen, held = frozen_trees(), held_by_others()
    halves = {name: jds.partition(tree, wrt=wrt) for name, (tree, wrt) in partitioned().items()}
    A = SparseMatrix.fromdense(jnp.array(DENSE))
    held_state = step(held, OPTIMIZER.init(held))[1]
    things = {
        "frozen": frozen,
        "frozen_treedefs": {name: jax.tree.structure(tree) for name, tree in frozen.items()},
        "state": step(frozen, OPTIMIZER.init(frozen))[1],
        "halves": halves,
        "rest_treedefs": {name: jax.tree.structure(rest) for name, (_, rest) in halves.items()},
        "plan": plan_product(A.T, A),
        "held_state": step(held | {"metric": None}, OPTIMIZER.init(held | {"metric": None}))[1],
        "public": {name: getattr(jds, name) for name in jds.__all__ if name != "tree"},
        "explanation": jds.explain(frozen),
    }
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing, protocol=4))

    params = stored_model.start()
    closures = jds.partition(params), jds.split(params), jds.ravel(params), OPTIMIZER
    (folder / "closures.cloudpickle").write_bytes(cloudpickle.dumps(closures))
    with ocp.Checkpointer(ocp.StandardCheckpointHandler(use_ocdbt=False)) as checkpointer:
        saved = {"rest": halves["plain"][1], "held_state": held_state}
        checkpointer.save((folder / "orbax").resolve(), saved)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
