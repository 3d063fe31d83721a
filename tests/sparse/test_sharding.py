import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import around_shard_map, close, mesh, using

import jax_diffspec as jds
from jax_diffspec.sparse import (
    SparseMatrix,
    block,
    diags,
    kron,
    sampled_product,
    softmax,
    solve,
    tril,
)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, 4)).astype(np.float32)
PRODUCTS = {
    "left": lambda A, x: x @ A,
    "right": lambda A, x: A @ x.T,
    "vmap": lambda A, x: jax.vmap(lambda row: A @ row)(x),
    "others": lambda A, x: x * (A + 2 * A.T).sum_duplicates().sum(0)[None] * A.diagonal()[None],
    "entrywise": lambda A, x: x @ (abs(A * A.T) ** 0.5),
    "indexed": lambda A, x: x * A[1][None] * A[np.arange(4), np.array([1, 0, 3, 3])][None],
    "assembled": lambda A, x: x @ block([[A, kron(A[:1], A)]]),
    "attention": lambda A, x: (
        softmax(A + sampled_product(x[..., None], x[..., None], A)) @ x[..., None]
    ),
    "reduced": lambda A, x: x * (A.max(0) + A.mean(1) + A.min() + tril(A).trace())[None],
    "mapped": lambda A, x: x @ (diags(A.sum(1)) @ A.map(jnp.log)),
    "heads": lambda A, x: (
        softmax(A.with_data(x[:, :1] * jnp.arange(12.0)[None] * A.max())) @ jnp.arange(4.0)
    ),
    "direct": lambda A, x: solve(A, x.T),
    "gmres": lambda A, x: solve(A, x.T, "gmres"),
    "cg": lambda A, x: solve(A, x.T, "cg", x0=x.T, preconditioner=lambda r: r / 3),
}


def matrix():
    return SparseMatrix.fromdense(3 * np.eye(4) + np.eye(4, k=1) + np.eye(4, k=-1), nse=12)


def loss_of(name):
    return lambda A, x: jnp.sum(jnp.sin(PRODUCTS[name](A, x)))


@functools.cache
def on_one_device(name):
    return jax.jit(jds.grad(loss_of(name), (0, 1)))(matrix(), X)


def same(actual, expected):
    jax.tree.map(lambda a, b: close(np.asarray(a), b, 1e-4), actual, expected)


class ShardingTest(parameterized.TestCase):
    @parameterized.product(name=tuple(PRODUCTS), kind=("Auto", "Explicit"))
    @pytest.mark.slow
    def test_jit(self, name, kind):
        gradient = jax.jit(jds.grad(loss_of(name), (0, 1)))
        A, devices = matrix(), mesh(kind)
        x = jax.device_put(X, NamedSharding(devices, P("d")))
        for spec in (P(), P("d")):
            sharded = jax.device_put(A, NamedSharding(devices, spec))
            with using(devices):
                A_bar, x_bar = gradient(sharded, x)
            same((A_bar, x_bar), on_one_device(name))
            if kind == "Explicit" or (spec == P() and name in ("left", "right", "vmap")):
                self.assertTrue(A_bar.data.sharding.is_equivalent_to(sharded.data.sharding, 1))
                self.assertTrue(x_bar.sharding.is_equivalent_to(x.sharding, 2))

    @parameterized.parameters(*PRODUCTS)
    @pytest.mark.slow
    def test_shard_map(self, name):
        loss, options = loss_of(name), {"mesh": mesh(), "in_specs": (P(), P("d"))}

        def total(A, x):
            return jax.lax.psum(loss(A, x), "d")

        outside = jds.grad(jax.shard_map(total, out_specs=P(), **options), (0, 1))
        inside = jax.shard_map(jds.grad(total, (0, 1)), out_specs=(P(), P("d")), **options)
        expected = on_one_device(name)
        same(jax.jit(inside)(matrix(), X), expected)
        with around_shard_map():
            same(jax.jit(outside)(matrix(), X), expected)

    def test_shard_map_with_many_blocks(self):
        A = SparseMatrix(np.ones(40_000, np.float32) / 1e4, RNG.integers(0, 4, (40_000, 2)), (4, 4))
        x, loss = np.tile(X, (8, 1)), loss_of("left")
        specs = {"mesh": mesh(), "in_specs": (P(), P("d")), "out_specs": P()}
        sharded = jax.shard_map(lambda A, x: jax.lax.psum(loss(A, x), "d"), **specs)
        with around_shard_map():
            same(*(jax.jit(jds.grad(f, (0, 1)))(A, x) for f in (sharded, loss)))

    def test_shard_map_over_the_entries(self):
        def loss(A, x):
            return jnp.sum(jnp.sin(jax.lax.psum(x @ A, "d")))

        sharded = jax.shard_map(loss, mesh=mesh(), in_specs=(P("d"), P()), out_specs=P())
        with around_shard_map():
            same(jax.jit(jds.grad(sharded, (0, 1)))(matrix(), X), on_one_device("left"))

    def test_only_tangents_cross_devices(self):
        devices = mesh()
        A = jax.device_put(matrix(), NamedSharding(devices, P()))
        x = jax.device_put(X, NamedSharding(devices, P("d")))
        text = jax.jit(jds.grad(loss_of("left"))).lower(A, x).compile().as_text()
        moved = re.findall(r"= (\S+?)\[.* all-(?:reduce|gather|to-all)\(", text)
        self.assertEqual(moved, ["f32"])
