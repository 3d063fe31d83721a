"""Gradients by rows, against jax.grad."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import PartitionSpec
from support import Frozen, leaves_close, neighbour

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax

TABLE = np.random.default_rng(0).normal(size=(7, 3)).astype("f")
IDS = {
    "repeated": np.array([5, 1, 5, 5, 0]),
    "negative": np.array([-1, 6, -7, -2, 2]),
    "out_of_range": np.array([7, 100, -8, 3, 2**31 - 1]),
    "none": np.zeros(0, int),
    "one": np.array(4),
    "one_out_of_range": np.array(9),
    "three_axes": np.arange(12).reshape(2, 3, 2) % 5,
    "narrow": np.array([200, 3, 3], np.uint8),
}


def each(lookup, ids):
    return jax.vmap(lookup)(ids.ravel())


LOOKUPS = {
    "index": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, axis=0, fill_value=0),
    "clip": lambda table, ids: jnp.take(table, ids, axis=0, mode="clip"),
    "wrap": lambda table, ids: jnp.take(table, ids, axis=0, mode="wrap"),
    "vmap": lambda table, ids: each(lambda i: table[i], ids),
    "jit": jax.jit(lambda table, ids: jax.jit(lambda x: x[ids])(table)),
    "checkpoint": jax.checkpoint(lambda table, ids: jnp.tanh(table[ids])),
    "some_columns": lambda table, ids: table[ids, 1:],
    "windows": lambda x, ids: each(lambda i: jax.lax.dynamic_slice_in_dim(x, i, 2), ids),
    "linen": lambda x, ids: nn.Embed(7, 3).apply({"params": {"embedding": x}}, ids),
    "equinox": lambda table, ids: each(eqx.nn.Embedding(weight=table), ids),
}


def score(x):
    """It weighs each place differently. Flax gives NaN for an id that is out of range."""
    x = jnp.where(jnp.isnan(x), 0, x).ravel()
    return jnp.sum(jnp.sin(x) * jnp.arange(1, x.size + 1))


class LookupsTest(parameterized.TestCase):
    def check(self, loss, *args, count=None, compile=lambda f: f):
        def both(*args):
            rows = jds.grad(loss, rows=True)(*args)
            return rows, rows.todense(), jax.grad(loss)(*args)

        rows, ours, dense = compile(both)(jnp.asarray(TABLE), *args)
        leaves_close(ours, dense)
        indices, values = np.asarray(rows.indices), np.asarray(rows.values)
        read = indices[indices < 7].tolist()
        self.assertEqual(indices.tolist(), sorted(set(read)) + [7] * (len(indices) - len(read)))
        self.assertFalse(values[len(read) :].any())
        self.assertEqual(
            (rows.shape, len(indices)), ((7, 3), len(indices) if count is None else count)
        )
        return rows

    @parameterized.parameters(*LOOKUPS)
    @pytest.mark.slow
    def test_each_lookup_with_each_kind_of_id(self, name):
        for kind, ids in IDS.items():
            with self.subTest(kind):
                count = ids.size * (2 if name == "windows" else 1)
                self.check(
                    lambda x, i: score(LOOKUPS[name](x, i)), ids, count=count, compile=jax.jit
                )

    @parameterized.parameters(
        (lambda x: x[3], 1),
        (lambda x: x[-1], 1),
        (lambda x: x[1:6:2], 3),
        (lambda x: x[2, 1], 1),
        (lambda x: x[jnp.array(2)], 1),
        (lambda x: x[np.array([1, 1, 4]), np.array([0, 2, 2])], 3),
        (lambda x: x[np.array([1, 2])] * x[np.array([2, 6])], 4),
        (lambda x: jnp.take_along_axis(x, np.array([[1, 5, 1]]), 0), 3),
        (lambda x: x[np.array([1, 4])] * jax.lax.stop_gradient(x).sum(), 2),
        (lambda x: x.astype(jnp.bfloat16)[np.array([1, 4])].astype("f"), 2),
        (lambda x: x[2] if x[0, 0] > 0 else x[3], 1),
        (lambda x: jnp.ones(2), 0),
    )
    @pytest.mark.slow
    def test_eagerly(self, lookup, count):
        self.check(lambda x: score(lookup(x)), count=count)

    @pytest.mark.slow
    def test_two_tables_a_vector_and_dense_weights(self):
        ids = IDS["repeated"]
        params = Frozen({"a": TABLE, "b": 2 * TABLE, "bias": TABLE[:, 0], "w": TABLE}, ids, 2.0)
        params = jax.tree.map(jnp.asarray, params)

        def loss(w, ids, scale):
            out = (w["a"][ids] * w["b"][ids - 1]) @ w["w"].T + w["bias"][ids, None]
            return scale * score(out)

        def with_aux(_, p, scale):
            return loss(p.w, p.index, scale), "aux"

        by_rows = jds.value_and_grad(with_aux, (2, 1), has_aux=True, rows=["w.a", "w.b*"])
        (value, aux), (of_scale, g) = by_rows(None, params, 2.0)
        expected, (dense, _) = jax.value_and_grad(loss, (0, 2))(params.w, ids, 2.0)
        leaves_close((value, of_scale), (expected, expected / 2))
        self.assertEqual((aux, g.index, g.c), ("aux", jds.NoTangent, jds.NoTangent))
        leaves_close({x: y if x == "w" else y.todense() for x, y in g.w.items()}, dense)

    @pytest.mark.slow
    def test_nnx_keeps_what_the_loss_changes(self):
        nnx = neighbour("flax.nnx")
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Embed(7, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
        twin = nnx.clone(model)
        g = nnx.jit(jds.grad(lambda m: score(m(IDS["negative"])), rows="**.embedding"))(model)
        dense = nnx.grad(lambda m: score(m(IDS["negative"])))(twin)
        (rows,) = jax.tree.leaves(g.layers[0], lambda node: isinstance(node, jds.Rows))
        leaves_close(rows.todense(), dense["layers"][0]["embedding"][...], tol=1e-4)
        leaves_close(model.layers[1].mean[...], twin.layers[1].mean[...])

    @pytest.mark.slow
    def test_complex_values_and_other_transforms_around_it(self):
        ids, table = IDS["three_axes"][0], jnp.asarray(TABLE)

        def loss(table, ids):
            return jnp.sum(jnp.abs(table[ids]) ** 3)

        ours, theirs = jds.grad(loss, rows=True), jax.grad(loss)
        leaves_close(ours(table * (1 + 2j), ids).todense(), theirs(table * (1 + 2j), ids))
        leaves_close(
            *(jax.vmap(f, (None, 0))(table, ids) for f in (lambda *x: ours(*x).todense(), theirs))
        )
        leaves_close(
            jax.vmap(ours, (None, 0))(table, ids).todense(), jax.vmap(theirs, (None, 0))(table, ids)
        )
        second = jax.grad(lambda x: jds.tree.norm(ours(x, ids)))(table)
        leaves_close(second, jax.grad(lambda x: jnp.linalg.norm(theirs(x, ids)))(table))

    def test_a_checkpoint_still_keeps_the_compiler_from_saving_arrays(self):
        loss = jax.checkpoint(lambda table: score(table[IDS["repeated"]]))
        text = jax.jit(jds.grad(loss, rows=True)).lower(TABLE).as_text()
        self.assertIn("optimization_barrier", text)

    def test_nothing_has_the_size_of_the_table(self):
        table = jax.ShapeDtypeStruct((10**9, 64), "float32")
        gradient = jds.grad(lambda x: score(jnp.take(x, IDS["repeated"], 0)), rows=True)
        memory = jax.jit(gradient).lower(table).compile().memory_analysis()
        self.assertLess(memory.temp_size_in_bytes + memory.output_size_in_bytes, 100_000)


def in_a_scan(table):
    return jax.lax.scan(lambda total, i: (total + table[i], None), jnp.zeros(3), IDS["repeated"])[0]


class RefusalsTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda x: x[IDS["repeated"]] @ x.T, "used as a whole.*test_lookups.py"),
        (lambda x: x[IDS["repeated"]] + jnp.sum(x**2), "used as a whole"),
        (lambda x: x[IDS["repeated"]] + jnp.sum(x), "used as a whole"),
        (lambda x: (2 * x)[IDS["repeated"]], "used as a whole"),
        (lambda x: x.at[0].set(0)[IDS["repeated"]], "used as a whole"),
        (lambda x: x[:, np.array([0, 2])], "another axis.*that axis first"),
        (lambda x: x[:, 1], "another axis"),
        (lambda x: x[:, jnp.array(1)], "another axis"),
        (lambda x: jax.vmap(lambda i: x[:, i])(np.array([0, 2])), "another axis"),
        (in_a_scan, "inside 'scan'.*Look the rows up before"),
    )
    def test_another_use(self, use, message):
        gradient = jds.grad(lambda p: score(use(p["embed"])), rows="embed")
        for run in (gradient, jax.jit(gradient)):
            with self.assertRaisesRegex(ValueError, f"'embed'.*{message}.*out of rows="):
                run({"embed": jnp.asarray(TABLE)})

    @parameterized.parameters(
        ({"rows": "frozen"}, "'frozen' is constant .frozen"),
        ({"rows": "ids"}, "'ids' is constant"),
        ({"rows": "rate"}, "'rate' is chosen by rows=, but has shape ..\\..*Leave it out"),
        ({"rows": "tabel"}, "matches nothing.*table"),
        ({"rows": "table", "wrt": "rate"}, "no buffer that is differentiated.*wrt="),
    )
    def test_what_is_no_table(self, options, message):
        params = {"table": TABLE, "frozen": TABLE, "ids": IDS["repeated"], "rate": 1.0}
        with self.assertRaisesRegex(ValueError, message):
            jds.grad(lambda p: p["rate"], **options)(jds.freeze(params, "frozen"))

    def test_jaxs_own_checks_hold(self):
        for loss, options, message in [
            (lambda x: x[0], {}, "scalar-output"),
            (lambda x: 1j * x[0, 0], {}, "holomorphic"),
            (lambda x: x[0, 0], {"argnums": 1}, "argnums"),
        ]:
            with self.assertRaisesRegex(TypeError, message):
                jds.grad(loss, rows=True, **options)(jnp.asarray(TABLE))

    def test_entries_of_long_rows(self):
        grids, ids = jax.ShapeDtypeStruct((16, 2**19, 2), "float32"), np.arange(4096)
        with self.assertRaisesRegex(ValueError, "larger than the table.*one row for each lookup"):
            jax.eval_shape(jds.grad(lambda x: x[ids % 16, ids].sum(), rows=True), grids)

    def test_shard_map(self):
        mesh, gradient = (
            jax.make_mesh((4,), ("i",), devices=jax.devices("cpu")),
            jds.grad(lambda x, i: x[i].sum(), rows=True),
        )
        mesh = jax.sharding.Mesh(mesh.devices, ("i",))
        specs = {"in_specs": (PartitionSpec(), PartitionSpec("i")), "out_specs": PartitionSpec()}
        with self.assertRaisesRegex(ValueError, "summed over devices.*under jit"):
            jax.jit(jax.shard_map(gradient, mesh=mesh, **specs))(TABLE, np.arange(4))
