import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from jax.tree_util import GetAttrKey
from support import (
    DENSE,
    KINDS,
    SPARSE_TYPES,
    Frozen,
    Module,
    Pair,
    Struct,
    Tuple,
    by_name,
    close,
    identical,
    python,
    sample,
    sparse_loss,
    trees_close,
)

import jax_diffspec as jds
from jax_diffspec.constraints import only, positive
from jax_diffspec.sparse import SparseMatrix

OPTIMIZERS = {
    "sgd": lambda: optax.sgd(0.01, momentum=0.9),
    "adam": lambda: optax.adam(0.1),
    "adamw": lambda: optax.adamw(0.1, weight_decay=0.5, mask={"A": True, "b": False}),
    "clip": lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1)),
    "multi_steps": lambda: optax.MultiSteps(optax.adam(0.1), 2),
    "inject": lambda: optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 9)),
    "lbfgs": optax.lbfgs,
}


def train(optimizer, params, loss, value_and_grad, apply, steps=5, **extra):
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def step(params, state):
        value, g = value_and_grad(loss)(params, **extra)
        updates, state = optimizer.update(
            g, state, params, value=value, grad=g, value_fn=loss, **extra
        )
        return apply(params, updates), state

    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


class OptimizerTest(parameterized.TestCase):
    @parameterized.parameters(*OPTIMIZERS)
    @pytest.mark.slow
    def test_equals_optax_on_the_bare_buffers(self, name):
        A, make = SparseMatrix.fromdense(DENSE), OPTIMIZERS[name]

        def loss(p, target):
            return sparse_loss(p["A"], p["b"]) + jnp.sum((p["b"] - target) ** 4)

        def bare_loss(p, target):
            return loss(p | {"A": A.with_data(p["A"])}, target)

        b = jnp.ones(3)
        wrapped = jds.wrap_optimizer(make()), {"A": A, "b": b}, loss, jds.value_and_grad
        ours, state = train(*wrapped, jds.apply_updates, target=2.0)
        bare = make(), {"A": A.data, "b": b}, bare_loss, jax.value_and_grad
        expected, bare_state = train(*bare, optax.apply_updates, target=2.0)
        close(ours["A"].data, expected["A"])
        close(ours["b"], expected["b"])
        self.assertEqual(*([*map(np.shape, jax.tree.leaves(s))] for s in (state, bare_state)))

    @parameterized.product(cls=SPARSE_TYPES, apply=(jds.apply_updates, optax.apply_updates))
    def test_200_steps_of_adamw_touch_nothing_fixed(self, cls, apply):
        params = {
            "A": cls.fromdense(DENSE),
            "pair": jds.freeze(Pair(jnp.float32(1.5), jnp.float32(2)), "a"),
            "box": Frozen(jnp.ones(2), jnp.arange(2), (jnp.float32(1.5), jax.random.key(0))),
            "count": jnp.int32(16777217),
        }

        def fixed(p):
            return jax.tree.leaves(p["A"])[1:], p["pair"].a, p["box"].index, p["box"].c, p["count"]

        def loss(p):
            return sparse_loss(p["A"]) + (p["pair"].a * p["pair"].b * p["box"].c[0]) ** 2

        optimizer = jds.wrap_optimizer(optax.adamw(0.05, weight_decay=0.1))
        trained, state = train(optimizer, params, loss, jds.value_and_grad, apply, steps=200)
        identical(fixed(trained), fixed(params))
        self.assertLess(loss(trained), 1e-3)
        self.assertEqual(sum(leaf.size for leaf in jax.tree.leaves(state[0].mu)), 3 + 1 + 2)

    @parameterized.named_parameters(by_name(KINDS))
    def test_without_params_and_with_wrt(self, cls):
        params = {"x": sample(cls), "y": sample(cls), "n": 1}
        optimizer = jds.wrap_optimizer(optax.adam(0.5), wrt="x")
        for wrt in (None, "x"):
            g = jds.grad(lambda p: jnp.sum(p["x"].w * p["y"].w), wrt=wrt)(params)
            updates, _ = optimizer.update(g, optimizer.init(params))
            moved = jds.apply_updates(params, updates)
            close(moved["x"].w, [0.5, -1.5])
            self.assertIs(moved["y"].w, params["y"].w)

    def test_state_goes_by_the_fields_names(self):
        state = jds.wrap_optimizer(optax.adam(1.0)).init({"layers": [sample(Frozen)], "n": 3})
        identical(state[0].mu, {"layers": [{"w": jnp.zeros(2)}], "n": None})

    def test_misfits_are_refused(self):
        params = Pair(jnp.ones(2), 1.0)
        optimizer = jds.wrap_optimizer(optax.adam(1.0))
        state = optimizer.init(params)
        for given in (params, None):
            with self.assertRaisesRegex(ValueError, r"a' has shape \(1,\)"):
                optimizer.update(Pair(jnp.ones(1), 1.0), state, given)
            with self.assertRaisesRegex(ValueError, r"b' has shape \(3,\)"):
                optimizer.update(Pair(jnp.ones(2), jnp.ones(3)), state, given)
        with self.assertRaisesRegex(ValueError, "NoTangent at 'b'.*same wrt="):
            optimizer.update(Pair(jnp.ones(2), jds.NoTangent), state, params)

    @parameterized.parameters(Frozen, Module, Tuple, Struct)
    def test_a_mask_sees_the_models_own_paths(self, cls):
        def not_w(tree):
            return jax.tree.map_with_path(lambda path, _: path[-1] != GetAttrKey("w"), tree)

        params = {"x": sample(cls), "y": jnp.ones(2), "z": jnp.ones(2)}
        labels = jax.tree.map(str, jds.mask(params, "z"))
        decay = optax.add_decayed_weights(1.0, mask=not_w)
        inner = optax.partition({"False": decay, "True": optax.trace(0.5)}, lambda _: labels)
        optimizer = jds.wrap_optimizer(inner)
        state = optimizer.init(params)
        updates, after = jax.jit(optimizer.update)(jds.zero_tangent(params), state, params)
        close(jax.tree.leaves(updates), [[0, 0], [1, 1], [0, 0]])
        identical(after, state)

    def test_a_mask_of_plain_dicts_is_told_the_cure(self):
        optimizer = jds.wrap_optimizer(optax.adamw(0.1, mask={"w": True}))
        with pytest.raises(ValueError, match=r"use jax_diffspec\.mask"):
            optimizer.init(sample(Frozen))
        free, _ = jds.partition(sample(Frozen))
        self.assertEqual(optax.adamw(0.1, mask=jds.mask(free, "w")).init(free)[0].count, 0)

    @parameterized.parameters(lambda x: x, optax.MultiSteps.gradient_transformation)
    def test_extra_arguments_reach_multisteps(self, convert):
        optimizer = jds.wrap_optimizer(convert(optax.MultiSteps(optax.polyak_sgd(), 1)))
        x = jnp.ones(1)
        close(optimizer.update(x, optimizer.init(x), x, value=jnp.float32(0.5))[0], [-0.5])

    @parameterized.parameters([None], [positive], [only(0)], [only(0, positive)])
    def test_tree_map_params(self, constraint):
        params = {"x": Frozen(jnp.ones(2), 0, 1.0), "b": jnp.ones(1)}
        optimizer = jds.wrap_optimizer(optax.adam(0.1), "x", constraints={"x.w": constraint})
        state = optimizer.init(params)
        labelled = optax.tree_map_params(optimizer, lambda _: "param", state)
        count, *others = jax.tree.leaves(labelled)
        self.assertEqual((count, set(others)), (0, {"param"}))

    @parameterized.parameters([positive], [only(0)])
    def test_one_optimizer_serves_two_trees(self, constraint):
        optimizer = jds.wrap_optimizer(optax.adam(0.1), constraints={"w": constraint})
        params = {"w": jnp.ones(2), "b": 1.0}
        state = optimizer.init(params)
        optimizer.init(jds.freeze(params, "w"))
        same = optax.tree_map_params(optimizer, lambda x: x, state)
        trees_close(optimizer.update(params, same, params), optimizer.update(params, state, params))

    def test_an_average_of_gradients_may_leave_buffers_out(self):
        params = {"a": jnp.ones(()), "b": jnp.ones(())}
        optimizer = jds.wrap_optimizer(optax.chain(optax.ema(0.9), optax.sgd(0.1)), "a")
        updates, _ = optimizer.update(params, optimizer.init(params), params)
        close(jax.tree.leaves(jds.apply_updates(params, updates)), [0.9, 1])

    def test_a_state_for_other_parameters_points_to_transfer_state(self):
        optimizer, params = jds.wrap_optimizer(optax.adam(0.1)), {"a": 1.0, "b": 2.0}
        with self.assertRaisesRegex(ValueError, "differs at '0.mu.b'.*transfer_state"):
            optimizer.update(params, optimizer.init(jds.freeze(params, "b")), params)

    def test_optax_is_optional(self):
        code = (
            "import sys; sys.modules['optax'] = None; import jax_diffspec as j; j.wrap_optimizer(0)"
        )
        self.assertIn("pip install optax", python("-c", code).stderr)
