"""What works on plain arrays under JAX's debugging settings works on ours."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support import Frozen, Positive, close, sample, sample_loss, trees_close

import jax_diffspec as jds
from jax_diffspec.constraints import derived, only, positive, shared

SETTINGS = {
    "disable_jit": jax.disable_jit,
    "enable_checks": lambda: jax.enable_checks(True),
    "strict dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "debug_nans": lambda: jax.debug_nans(True),
}
WITHIN = {
    "pair": shared(positive),
    "total": derived(lambda p: p["pair"][0] + p["pair"][1]),
    "box.w": only(0),
}


def start():
    one = jnp.ones(())
    params = {"box": sample(Frozen), "pair": [one, one], "total": 2 * one, "held": jnp.ones(2)}
    return jds.freeze(params | {"point": Positive(one)}, "held")


def loss(params):
    return sample_loss(params["box"]) * params["total"] * params["point"].value


def train(params):
    optimizer = jds.wrap_optimizer(optax.sgd(0.001, 0.5), constraints=WITHIN)
    updates, _ = optimizer.update(jds.grad(loss)(params), optimizer.init(params), params)
    moved = jds.apply_updates(params, updates)
    vector, unravel = jds.ravel(moved, constraints=WITHIN)
    return unravel(vector), jds.combine(*jds.partition(moved)), jds.tree.norm(moved)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.slow
def test_a_step_gives_the_same_numbers(setting):
    expected = train(start())
    with SETTINGS[setting]():
        trees_close(train(start()), expected)


def test_the_core_moves_no_array_between_host_and_device():
    params = jds.freeze({"box": sample(Frozen), "held": jnp.ones(2), "n": jnp.arange(2)}, "held")
    function, optimizer = (
        jax.jit(lambda p: sample_loss(p["box"])),
        jds.wrap_optimizer(optax.identity()),
    )
    constrained = start()
    with jax.transfer_guard("disallow"):
        _, pull_back = jds.vjp(function, params)
        (gradient,) = pull_back(function(params))
        updates, _ = optimizer.update(gradient, optimizer.init(params), params)
        moved = jds.combine(*jds.partition(jds.apply_updates(params, updates)))
        trained = jax.jit(train)(constrained)
    close(moved["box"].w, params["box"].w + gradient["box"].w)
    trees_close(trained, train(constrained))


def test_debug_print_shows_a_gradient(capsys):
    jax.jit(lambda params: jax.debug.print("{}", jds.grad(loss)(params)))(start())
    jax.effects_barrier()
    assert "'held': NoTangent" in capsys.readouterr().out
