"""Train a sparse linear model data-parallel over several processes, with jax.distributed.

With no options it runs as one process. For two, start this once for each N of 0 and 1:

    python distributed.py --coordinator 127.0.0.1:29500 --processes 2 --process N
"""

import argparse
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

BATCH = 64


def loss(A, x, y):
    return jnp.mean((x @ A - y) ** 2)


def train():
    mesh = Mesh(np.array(jax.devices()), ("batch",))

    def place(array, *axes):
        """Every process makes the same array, and keeps the part that its devices hold."""
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    rng = np.random.default_rng(0)
    weights = (rng.normal(size=(12, 6)) * (rng.random((12, 6)) < 0.3)).astype(np.float32)
    truth = SparseMatrix.fromdense(weights)
    optimizer = jds.wrap_optimizer(optax.sgd(0.5, momentum=0.5))
    A = truth.with_data(np.zeros(truth.nse, np.float32))
    A, state = jax.tree.map(place, (A, optimizer.init(A)))

    # The loss is over the whole batch, so JAX sums the tangents across devices, and only those.
    @jax.jit
    def step(A, state, x, y):
        gradient = jds.grad(loss)(A, x, y)
        updates, state = optimizer.update(gradient, state, A)
        return jds.apply_updates(A, updates), state, gradient

    for _ in range(40):
        x = rng.normal(size=(BATCH, 12)).astype(np.float32)
        A, state, gradient = step(A, state, place(x, "batch"), place(x @ weights, "batch"))
        jax.block_until_ready(A)

    assert gradient.data.sharding.is_equivalent_to(A.data.sharding, 1)
    assert np.array_equal(A.indices, truth.indices)
    np.testing.assert_allclose(A.data, truth.data, atol=1e-3)
    print(json.dumps({"processes": jax.process_count(), "data": np.asarray(A.data).tolist()}))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0)
    options = parser.parse_args()
    if options.processes > 1:
        if not options.coordinator:
            parser.error("several processes need --coordinator HOST:PORT")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,
        )
    train()
    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
