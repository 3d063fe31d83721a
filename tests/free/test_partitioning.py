import pickle

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest
import scipy.linalg
from absl.testing import parameterized
from jax.experimental.ode import odeint
from jax.experimental.sparse import BCOO
from support import (
    DENSE,
    KINDS,
    SAMPLE_GRADIENT,
    Pair,
    Positive,
    by_name,
    close,
    identical,
    lenient,
    sample,
    sample_loss,
)

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix


class PartitionTest(parameterized.TestCase):
    @pytest.mark.every_jax
    @parameterized.named_parameters(by_name(KINDS))
    def test_plain_grad_under_jit_scan_and_vmap(self, cls):
        traces = []

        def make():
            return {
                "x": sample(cls),
                "name": "model",
                "f": jnp.negative,
                "n": 2,
                "nan": float("nan"),
            }

        @jax.jit
        def gradient(free, rest):
            traces.append(1)

            def loss(free):
                p = jds.combine(free, rest)
                return p["f"](sample_loss(p["x"])) * jnp.ones(p["n"]).sum() / -2

            return jax.grad(loss)(free)["x"]["w"]

        for _ in range(2):
            free, rest = jds.partition(make(), wrt="x")
            close(gradient(free, rest), SAMPLE_GRADIENT)
        self.assertLen(traces, 1)
        identical(jds.combine(free, rest)["x"], sample(cls))
        two = jax.tree.map(lambda x: jnp.stack([x, x]), (free, rest))
        close(jax.vmap(gradient)(*two), [SAMPLE_GRADIENT] * 2)
        carried, found = jax.lax.scan(
            lambda rest, free: (
                jds.partition(jds.combine(free, rest), wrt="x")[1],
                gradient(free, rest),
            ),
            rest,
            two[0],
        )
        close(found, [SAMPLE_GRADIENT] * 2)
        self.assertEqual(jds.combine(free, carried)["name"], "model")

    def test_a_new_python_value_is_traced_again(self):
        read = jax.jit(lambda free, rest: str(jds.combine(free, rest)[1]) == "1")
        found = [read(*jds.partition([1.0, x], wrt="0")) for x in (1, True, 1.0, "a", 1)]
        self.assertEqual(found, [True, False, False, False, True])

    def test_free_is_what_the_optimizer_sees(self):
        params = [
            jds.freeze({"a": 1.0, "b": 2.0}, "a"),
            Positive(2.0),
            SparseMatrix.fromdense(DENSE),
        ]
        seen = jds.wrap_optimizer(optax.GradientTransformation(lambda x: x, None)).init(params)
        free, rest = jds.partition(params)
        identical(free, seen)
        close(jax.grad(lambda free: jds.combine(free, rest)[1].value)(free)[1], 2.0)

    def test_mask(self):
        params = {"A": SparseMatrix.fromdense(DENSE), "bias": jnp.ones(2), "held": 1.0}
        wrt = "!held"
        decay = optax.add_decayed_weights(1.0, mask=jds.mask(params, "!bias", wrt=wrt))
        optimizer = jds.wrap_optimizer(decay, wrt)
        updates, _ = optimizer.update(jds.zero_tangent(params), optimizer.init(params), params)
        close(jds.ravel(updates)[0], [2, 1, 3, 0, 0])
        with self.assertRaisesRegex(ValueError, "mask path 'bais' matches nothing"):
            jds.mask(params, "bais")

    def test_misfits(self):
        free, rest = jds.partition(Pair(1.0, 2.0))
        with self.assertRaisesRegex(TypeError, "got a dict as rest.*that order"):
            jds.combine(rest, free)
        with self.assertRaisesRegex(ValueError, r"differs at \['b'\]"):
            jds.combine({"a": 1.0}, rest)


def every_kind():
    kinds = {cls.__name__: sample(cls) for cls in KINDS}
    others = {
        "matrix": SparseMatrix.fromdense(DENSE),
        "bcoo": jds.freeze(BCOO.fromdense(jnp.array(DENSE))),
        "module": jds.freeze(eqx.nn.Linear(2, 2, key=jax.random.key(0)), "bias"),
        "spaces": [Positive(jnp.array([1.0, 2])), Positive(jnp.array([3.0, 4]))],
        "key": jax.random.key(1),
        "half": jnp.ones(2, jnp.bfloat16),
        "name": "model",
        "a.b": jnp.ones(()),
        "a": {"b": jnp.zeros(())},
    }
    return kinds | others


@pytest.mark.every_jax
class PicklingTest(parameterized.TestCase):
    @parameterized.parameters(jds.partition, jds.split, jds.ravel)
    def test_a_round_trip(self, take):
        def moved(values, other):
            values = jax.tree.map(lambda x: x + 1, values)
            return jds.combine(values, other) if take is jds.partition else other(values)

        halves = take(every_kind(), wrt="!spaces.1")
        stored = pickle.dumps(halves)
        identical(moved(*pickle.loads(stored)), moved(*halves))
        self.assertNotRegex(stored, rb"Plan|Form|Parts|Flattener")

    def test_rest_is_small_and_needs_no_new_trace(self):
        params = jds.freeze({"w": jnp.ones(100_000), "c": jnp.ones(2)}, "c")
        free, rest = jds.partition(params)
        free["w"].delete()  # as donating it does
        stored = pickle.dumps((rest, jax.tree.structure(rest)))
        self.assertLess(len(stored), 2000)
        again, treedef = pickle.loads(stored)
        self.assertEqual({treedef, jax.tree.structure(again)}, {jax.tree.structure(rest)})

    def test_a_tree_may_hold_such_a_function(self):
        vector, unravel = jds.ravel({"w": jnp.ones(2)})
        close(jds.grad(lambda p: p[1](p[0])["w"].sum())((vector, unravel))[0], [1, 1])


TIMES = np.linspace(0, 2, 8, dtype=np.float32)


class Tissue(eqx.Module):
    scale: jax.Array
    rate: jax.Array


def residual(free, rest):
    tissue = jds.combine(free, rest)
    return tissue.scale * jnp.exp(-tissue.rate * TIMES) - np.exp(-2 * TIMES)


class SolversTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(lenient())
        self.free, self.rest = jds.partition(
            jds.freeze_numpy(Tissue(np.float32(1.2), jnp.ones(())))
        )
        rates = np.linspace(1, 4, 3001)
        errors = np.sum((1.2 * np.exp(-rates[:, None] * TIMES) - np.exp(-2 * TIMES)) ** 2, axis=1)
        self.best = rates[errors.argmin()]

    def test_optimistix(self):
        solver = optimistix.LevenbergMarquardt(1e-5, 1e-5)
        fit = optimistix.least_squares(residual, solver, self.free, args=self.rest).value
        fit = jds.combine(fit, self.rest)
        self.assertEqual(fit.scale, np.float32(1.2))
        close(fit.rate, self.best, 1e-3)

    def test_blackjax(self):
        blackjax = pytest.importorskip("blackjax")
        sampler = blackjax.mala(lambda x: -1e3 * jnp.sum(residual(x, self.rest) ** 2), 1e-3)
        keys = jax.random.split(jax.random.key(0), 500)
        last, _ = jax.lax.scan(lambda x, key: sampler.step(key, x), sampler.init(self.free), keys)
        draw = jds.combine(last.position, self.rest)
        self.assertEqual(draw.scale, np.float32(1.2))
        close(draw.rate, self.best, 0.1)

    @parameterized.parameters("diffrax", "odeint")
    @pytest.mark.slow
    def test_an_ode_with_a_sparse_matrix(self, library):
        dense = np.float32([[-1, 0], [1, -2]])
        free, rest = jds.partition(SparseMatrix.fromdense(dense))

        def final(free):
            def slope(y, free):
                return jds.combine(free, rest) @ y

            if library == "odeint":
                return odeint(lambda y, t, x: slope(y, x), jnp.ones(2), jnp.arange(2.0), free)[
                    1
                ].sum()
            term = diffrax.ODETerm(lambda t, y, x: slope(y, x))
            solution = diffrax.diffeqsolve(
                term, diffrax.Heun(), 0, 1, 0.01, jnp.ones(2), free, max_steps=128
            )
            return solution.ys.sum()

        # The derivative of an exponential is a corner of a larger one.
        expected = scipy.linalg.expm(np.block([[dense.T, np.ones((2, 2))], [0 * dense, dense.T]]))
        expected = expected[:2, 2:]
        close(jax.jit(jax.grad(final))(free)["data"], expected[dense != 0], 1e-3)


def test_a_mask_function_may_name_what_this_stage_has_frozen():
    model = {"norm": eqx.nn.LayerNorm(2), "weight": jnp.ones(2)}
    params = jds.freeze(model, "norm")
    for selectors, decay in [(["!**.bias"], 0.5), (["**.bias"], 0), ([eqx.nn.LayerNorm], 0)]:
        inner = optax.add_decayed_weights(0.5, lambda p, each=selectors: jds.mask(p, *each))
        optimizer = jds.wrap_optimizer(inner)
        updates, _ = optimizer.update(jds.zero_tangent(params), optimizer.init(params), params)
        assert updates["weight"].tolist() == [decay, decay]
    for selector in ("**.bias", eqx.nn.LayerNorm):
        assert jax.tree.leaves(jds.mask(params, selector)) == [False]
    with pytest.raises(ValueError, match="A class chooses"):
        jds.mask(params, eqx.nn.Linear)
    with pytest.raises(ValueError, match="matches nothing"):
        jds.mask(jds.partition(params)[0], "!**.bais")
