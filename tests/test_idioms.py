"""Ordinary JAX code that reads every leaf of a gradient, against the same on the bare array."""

import dataclasses
import operator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
import pytest
from absl.testing import parameterized
from jax.experimental import sparse
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P
from support import DENSE, by_name, close, identical, lenient, mesh, sparse_loss, trees_close

import jax_diffspec as jds
from jax_diffspec import NoTangent
from jax_diffspec.sparse import SparseMatrix

pytestmark = pytest.mark.every_jax

ROWS, COLUMNS = [60, 80, 85], [75, 70, 60]
DATA = np.array([1.0, -2, 3], "float32")
EXAMPLES = np.arange(12, dtype="float32").reshape(4, 3) / 7


@jds.register
@dataclasses.dataclass(frozen=True)
class Record:
    data: Any
    indices: Any = jds.field("structure")


class Module(eqx.Module):
    data: Any
    indices: Any = jds.field("structure")


@jds.register(structure="indices")
class Tuple(NamedTuple):
    data: Any
    indices: Any


def make(cls):
    if hasattr(cls, "fromdense"):
        return cls.fromdense(jnp.zeros((90, 90)).at[ROWS, COLUMNS].set(DATA))
    return cls(jnp.array(DATA), jnp.array(ROWS))


def loss(params, x):
    return jnp.sum(jnp.sin(jax.tree.leaves(params)[0] * x))


def clipped(grad, params):
    clip = optax.clip_by_global_norm(0.1)
    return clip.update(grad(params, EXAMPLES[1]), clip.init(params))[0]


def clipped_for_each_example(grad, params):
    each = jax.vmap(lambda x: jax.tree.leaves(grad(params, x)))(EXAMPLES)
    return optax.per_example_global_norm_clip(each, 0.1)[0]


def reduced_by(collective):
    def idiom(grad, params):
        def on_each_device(x):
            return jax.tree.leaves(collective(grad(params, x[0]), "d"))

        specs = {"mesh": mesh(), "in_specs": P("d"), "out_specs": P(), "check_vma": False}
        return jax.jit(jax.shard_map(on_each_device, **specs))(EXAMPLES)

    return idiom


def mean_of_examples(grad, params):
    return jax.tree.map(lambda g: g.mean(0), jax.vmap(grad, (None, 0))(params, EXAMPLES))


def microbatches(grad, params):
    def add(total, x):
        return jax.tree.map(jnp.add, total, grad(params, x)), None

    return jax.lax.scan(add, jds.zero_tangent(params), EXAMPLES)[0]


def step_by_hand(grad, params):
    return jax.tree.map(lambda p, g: p - 0.5 * g, params, grad(params, EXAMPLES[1]))


def step_with(optimizer):
    def idiom(grad, params):
        updates, _ = optimizer.update(grad(params, EXAMPLES[1]), optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    return idiom


def donated(grad, params):
    return jax.jit(lambda g: g, donate_argnums=0)(grad(params, EXAMPLES[1]))


IDIOMS = {
    "norm": lambda grad, params: optax.tree.norm(grad(params, EXAMPLES[1])),
    "clipped": clipped,
    "clipped_for_each_example": clipped_for_each_example,
    "psum": reduced_by(jax.lax.psum),
    "pmean": reduced_by(jax.lax.pmean),
    "mean_of_examples": mean_of_examples,
    "microbatches": microbatches,
    "ravel_pytree": lambda grad, params: ravel_pytree(grad(params, EXAMPLES[1]))[0],
    "step_by_hand": step_by_hand,
    "step_with_sgd": step_with(optax.sgd(0.5)),
    "step_with_adam": step_with(optax.adam(0.5)),
    "donated": donated,
}
CLASSES = Record, Module, Tuple, sparse.BCOO, sparse.BCSR, SparseMatrix
CURES = {("step_with_adam", cls): "wrap_optimizer" for cls in CLASSES} | {
    ("mean_of_examples", cls): "keep_structure=True" for cls in (sparse.BCOO, sparse.BCSR)
}


class IdiomsTest(parameterized.TestCase):
    @parameterized.product(name=list(IDIOMS), cls=CLASSES)
    def test_the_dense_answer_or_an_error_with_the_cure(self, name, cls):
        idiom, params = IDIOMS[name], make(cls)
        self.enterContext(lenient())
        if (name, cls) in CURES:
            with self.assertRaisesRegex((TypeError, ValueError, AttributeError), CURES[name, cls]):
                idiom(jds.grad(loss), params)
            return
        values, *indices = jax.tree.leaves(idiom(jds.grad(loss), params))
        close(values, *jax.tree.leaves(idiom(jax.grad(loss), jnp.array(DATA))))
        identical(indices, jax.tree.leaves(make(cls))[1:] if name.startswith("step") else [])
        identical(params, make(cls))

    def test_zeros_like_the_parameters_point_to_zero_tangent(self):
        params = make(Record)
        with self.assertRaisesRegex(TypeError, "zero_tangent"):
            jax.tree.map(jnp.add, jax.tree.map(jnp.zeros_like, params), jds.grad(loss)(params, 1))

    @parameterized.named_parameters(by_name([sparse.BCOO, sparse.BCSR]))
    def test_keep_structure_gives_what_sparse_grad_gives(self, cls):
        A = cls.fromdense(DENSE)
        trees_close(jds.grad(sparse_loss, keep_structure=True)(A), sparse.grad(sparse_loss)(A))

    @parameterized.named_parameters(by_name([sparse.BCOO, sparse.BCSR, SparseMatrix]))
    def test_a_gradient_prints_and_is_no_matrix(self, cls):
        g = jds.grad(sparse_loss)(cls.fromdense(DENSE))
        self.assertStartsWith(repr(g), cls.__name__)
        with self.assertRaisesRegex((TypeError, AttributeError), "keep_structure=True"):
            g.todense()


class SparseArithmeticTest(parameterized.TestCase):
    def test_a_gradient_scales_and_adds(self):
        A = SparseMatrix.fromdense(DENSE)
        g, dense = jds.grad(sparse_loss)(A), jax.grad(sparse_loss)(DENSE) * (DENSE != 0)
        for rate in (0.5, np.float32(0.5), jnp.array(0.5)):
            for moved in (A - rate * g, -g * rate + A, jax.jit(lambda A, g: A - g / 2)(A, g)):
                close(moved.todense(), DENSE - 0.5 * dense)
                identical(moved.indices, A.indices)
        for twice in (g + g, sum([g, g]), 3 * g - g):
            identical(twice, jax.tree.map(lambda x: 2 * x, g))

    def test_a_frozen_matrix_stays_frozen(self):
        F = jds.freeze(SparseMatrix.fromdense(DENSE))
        g = jds.grad(sparse_loss)(F)
        identical((F - 0.5 * g, sum([g, -g]) / 2), (F, g))

    def test_what_needs_the_pattern_is_refused(self):
        A = SparseMatrix.fromdense(DENSE)
        g, x = jds.grad(sparse_loss)(A), jnp.ones(3)
        uses = [abs, SparseMatrix.sum, SparseMatrix.to_scipy, SparseMatrix.sum_duplicates]
        uses += [lambda g: g @ x, lambda g: g * x, lambda g: g.T, lambda g: g[0], lambda g: A * g]
        for use in uses:
            with self.assertRaisesRegex(TypeError, r"keep_structure=True.*A.with_data\(g.data\)"):
                use(g)
        with self.assertRaisesRegex(ValueError, "the matrix that it came from"):
            (A + A) - g


class FrozenTreeTest(parameterized.TestCase):
    def setUp(self):
        tree = {"A": SparseMatrix.fromdense(DENSE), "base": jnp.full(2, 5.0), "head": jnp.ones(2)}
        self.params = jds.freeze(tree, "base")

    def test_plain_adamw_is_told_to_wrap(self):
        adamw, g = optax.adamw(0.1), jds.grad(lambda p: p["base"] @ p["head"])(self.params)
        with self.assertRaisesRegex(ValueError, "wrap_optimizer") as caught:
            adamw.update(g, adamw.init(self.params), self.params)
        self.assertNotIn("zeros", str(caught.exception))

    def test_an_average_a_target_and_a_cast(self):
        params, online = self.params, jds.tree.map(jnp.zeros_like, jds.unfreeze(self.params))
        for first, second in [(params, params), (jds.freeze(params), online)]:
            mean = jds.tree.map(lambda a, b: (a + b) / 2, first, second, frozen=True)
            close(mean["base"], (first["base"] + second["base"]) / 2)
            self.assertEqual(jax.tree.structure(mean), jax.tree.structure(first))
        cast = jds.tree.map(lambda x: x.astype("bfloat16"), params, frozen=True)
        dtypes = [x.dtype.name for x in jax.tree.leaves(cast)]
        self.assertEqual(dtypes, ["bfloat16", "int32", "bfloat16", "bfloat16"])

    def test_a_map_must_say_what_becomes_of_frozen_buffers(self):
        params = self.params
        with self.assertRaisesRegex(ValueError, "'base' is frozen.*frozen=True.*frozen=False"):
            jds.tree.map(operator.add, params, params)
        for moved in (
            jds.tree.map(operator.add, params, params, frozen=False),
            jds.tree.map(operator.add, params, jds.grad(lambda p: p["head"].sum())(params)),
        ):
            close([moved["base"], moved["head"]], [[5, 5], [2, 2]])

    def test_a_wrapped_average_that_would_drop_buffers_is_refused(self):
        ema = jds.wrap_optimizer(optax.ema(0.9))
        for params in (self.params | {"A": None}, jds.unfreeze(self.params)):
            with self.assertRaisesRegex(ValueError, "does not train.*frozen=True"):
                ema.update(params, ema.init(params))
        close(ema.update(DATA, ema.init(DATA))[0], DATA)

    @parameterized.product(
        kind=[eqx.is_array, eqx.is_inexact_array], compile=[lambda f: f, eqx.filter_jit]
    )
    def test_equinoxs_own_loop(self, kind, compile):
        class Model(eqx.Module):
            mlp: eqx.nn.MLP
            scale: paramax.NonTrainable
            graph: Module

        def total(model):
            model = paramax.unwrap(model)
            return model.mlp(model.graph.data * model.scale)

        def step(model, state):
            gradient = eqx.filter_grad(total)(model)
            updates, state = optimizer.update(gradient, state, eqx.filter(model, kind))
            return eqx.apply_updates(model, updates)

        mlp = eqx.nn.MLP(3, "scalar", 4, 1, key=jax.random.key(0))
        model = Model(mlp, paramax.NonTrainable(jnp.array([-0.0, 1, 2])), make(Module))
        model = jds.freeze(model, "mlp.layers.0")
        optimizer = jds.wrap_optimizer(optax.adamw(0.1, weight_decay=1.0))
        state = optimizer.init(eqx.filter(model, kind))
        moved = compile(step)(model, state)
        updates, _ = optimizer.update(jds.grad(total)(model), optimizer.init(model), model)
        self.assertIs(updates.mlp.layers[0].weight, NoTangent)
        trees_close(
            *(eqx.filter(x, eqx.is_array) for x in (moved, jds.apply_updates(model, updates)))
        )
        identical((moved.scale, moved.mlp.layers[0]), (model.scale, model.mlp.layers[0]))
