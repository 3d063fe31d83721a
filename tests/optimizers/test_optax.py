"""Each optimizer that optax exports, wrapped, against the same one on the bare buffers."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from optax import contrib
from support import DENSE, Pair, close, lenient, sparse_loss, trees_close

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

SGD = optax.sgd(0.01, momentum=0.5)
REQUIRED = {
    **dict.fromkeys(["learning_rate", "noise_multiplier", "slow_step_size"], 0.01),
    **dict.fromkeys(
        ["optimizer", "adv_optimizer", "base_optimizer", "fast_optimizer", "inner"], SGD
    ),
    "l2_norm_clip": 1.0,
    "sync_period": 2,
    "key": 0,
}


def exported():
    """Those in `contrib`, the aliases and `lookahead`, but not parts such as `scale_by_*`."""
    for name, make in (vars(optax) | vars(contrib)).items():
        home = getattr(make, "__module__", "") or ""
        is_optimizer = home.endswith(("alias", "lookahead")) or home.startswith("optax.contrib")
        if inspect.isfunction(make) and is_optimizer and not name.startswith(("_", "scale_by")):
            signature = inspect.signature(make)
            if "GradientTransformation" in str(signature.return_annotation):
                given = signature.parameters.items()
                names = [
                    x for x, y in given if y.default is y.empty or x in ("learning_rate", "key")
                ]
                yield name, lambda make=make, names=names: make(**{x: REQUIRED[x] for x in names})


OPTIMIZERS = dict(exported())
OPTIMIZERS["opaque_sam"] = lambda: contrib.sam(SGD, SGD, opaque_mode=True)
OPTIMIZERS.pop("optimistic_adam", None)  # deprecated for its second version
PER_EXAMPLE = ("dpsgd", "differentially_private_aggregate")


@jds.register_tangent_space(zero=lambda p: jnp.zeros_like(p.x), retract=lambda p, t: Flat(p.x + t))
@dataclasses.dataclass(frozen=True)
class Flat:
    x: jax.Array


def train(name, optimizer, params, loss, lib, apply, steps=3):
    optimizer = optax.with_extra_args_support(optimizer)
    params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params

    @jax.jit
    def step(params, state):
        value, g = lib.value_and_grad(loss)(getattr(params, "fast", params))
        extra = {"value": value}
        if name in PER_EXAMPLE:
            g = jax.vmap(lib.grad(lambda p, s: s * loss(p)), (None, 0))(params, jnp.arange(4.0))
        elif name.endswith("sam"):
            extra = {"grad_fn": lambda p, _: lib.grad(loss)(p)}
        elif name == "lbfgs":
            extra |= {"grad": g, "value_fn": loss}
        elif name == "sophia":
            extra = {"obj_fn": loss}
        updates, state = optimizer.update(g, state, params, **extra)
        return apply(params, updates), state

    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params


class OptaxTest(parameterized.TestCase):
    def test_the_search_finds_them(self):
        self.assertContainsSubset(
            ["adamw", "lbfgs", "lookahead", "muon", "dpsgd", "sam"], OPTIMIZERS
        )

    @parameterized.parameters(*OPTIMIZERS)
    @pytest.mark.slow
    def test_equals_optax_on_the_bare_buffers(self, name):
        A, W = SparseMatrix.fromdense(DENSE), jnp.asarray(DENSE) + 1

        def build(bare):
            params = {"A": A.with_data(bare["A"]), "W": bare["W"]}
            # `galore` takes no tree with `None` in it, wrapped or not.
            return params if name == "galore" else jds.freeze(params | {"c": W}, "c")

        def loss(p):
            return sparse_loss(p["A"]) / 100 + jnp.sum(p.get("c", W) * p["W"] ** 2) / 100

        bare, make = {"A": A.data, "W": W}, OPTIMIZERS[name]
        with lenient():
            ours = train(
                name, jds.wrap_optimizer(make()), build(bare), loss, jds, jds.apply_updates
            )
            theirs = train(name, make(), bare, lambda x: loss(build(x)), jax, optax.apply_updates)
        expected = type(theirs)(*map(build, theirs)) if name == "lookahead" else build(theirs)
        trees_close(ours, expected, 1e-4)

    @parameterized.parameters(*OPTIMIZERS)
    @pytest.mark.slow
    @pytest.mark.sweep
    def test_on_a_flat_tangent_space_it_is_the_same_or_refused(self, name):
        def loss(x):
            return jnp.sum(jnp.arange(1.0, 4) * (x - 1) ** 2) / 10

        start, make = jnp.zeros(3), OPTIMIZERS[name]
        self.enterContext(lenient())
        wrapped = name, jds.wrap_optimizer(make()), Flat(start), lambda p: loss(p.x), jds
        if name in ("lookahead", "momo", "momo_adam"):
            with self.assertRaisesRegex(TypeError, "tangent space.*partition"):
                train(*wrapped, jds.apply_updates)
            return
        ours = train(*wrapped, jds.apply_updates, 9)
        if name not in ("lamb", "lars"):  # these scale by the parameter's norm
            theirs = train(name, make(), start, loss, jax, optax.apply_updates, 9)
            np.testing.assert_allclose(ours.x, theirs, rtol=1e-3)

    def test_examples_need_an_optimizer_that_merges_them(self):
        params, examples = Pair(jnp.ones(2), 1.0), Pair(jnp.ones((3, 2)), jnp.ones(3))
        private = jds.wrap_optimizer(contrib.dpsgd(1.0, 100.0, 0.0, 0, momentum=0.5))
        adam = jds.wrap_optimizer(optax.adam(1.0))
        with lenient():
            for given in (params, None):
                close(private.update(examples, private.init(params), given)[0].a, [-1, -1])
                with self.assertRaisesRegex(ValueError, r"a' has shape \(3, 2\).*broadcast"):
                    adam.update(examples, adam.init(params), given)
