"""Writes the files that `test_storage.py` opens, with whichever release is installed.

    python tests/released/write.py tests/released/VERSION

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
from jax.experimental.sparse import BCOO
from stored_model import OPTIMIZER, double, layers, layers_step, loss, start, step

import jax_diffspec as jds
import jax_diffspec.sparse


def main(folder):
    params = start()
    params, state = step(params, OPTIMIZER.init(params))
    gradient = jds.grad(loss)(params)
    modules = jds, jds.tree, jax_diffspec.sparse
    rule = jds.custom_jvp(double)
    rule.defjvp(double)
    with_layers = layers_step(layers(), OPTIMIZER.init(layers()))[1]
    things = {
        "params": params,
        "state": state,
        "gradient": gradient,
        "layers_state": {
            jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf)
            for path, leaf in jax.tree_util.tree_leaves_with_path(with_layers)
        },
        "treedefs": (jax.tree.structure(params), jax.tree.structure(gradient)),
        "public": {name: getattr(m, name) for m in modules for name in m.__all__ if name != "tree"},
        "objects": (jds.explain(params), jds.spec_of(BCOO), jds.spec_of(type(params["A"])), rule),
    }
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing, protocol=4))

    @jds.register(tangent=("a", "b"))
    @dataclasses.dataclass(frozen=True, repr=False)
    class Local:
        a: jax.Array
        b: jax.Array

    local = jds.freeze(Local(jnp.float32(2), jnp.float32(3)), "a")
    (folder / "class.cloudpickle").write_bytes(cloudpickle.dumps(local))
    with ocp.Checkpointer(ocp.StandardCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save((folder / "orbax").resolve(), {"params": params, "state": state})


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
