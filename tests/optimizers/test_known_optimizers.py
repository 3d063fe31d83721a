"""Each optimizer of optax is safe for `transfer_state` after a long run, or is refused."""

import functools
import inspect
import typing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest
from support import Frozen, identical, lenient

import jax_diffspec as jds
from jax_diffspec._optax.known_optimizers import KNOWN
from jax_diffspec._optax.transformations import transformations_in

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ADAM = optax.adam(0.01)

SAFE = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan adaptive_grad_clip
    add_decayed_weights add_noise ademamix amsgrad apply_every apply_if_finite centralize chain clip
    clip_by_block_rms clip_by_global_norm cocob conditionally_mask conditionally_transform
    differentially_private_aggregate dpsgd ema freeze fromage identity inject_hyperparams
    inject_stateful_hyperparams keep_params_nonnegative lamb lars lbfgs lion lookahead masked momo
    momo_adam multi_transform MultiSteps muon nadam nadamw named_chain noisy_sgd normalize
    normalize_by_update_norm novograd optimistic_adam optimistic_adam_v2 optimistic_gradient_descent
    partition polyak_sgd radam reduce_on_plateau rmsprop rprop sam scale scale_by_adadelta
    scale_by_adam scale_by_adamax scale_by_adan scale_by_ademamix scale_by_amsgrad
    scale_by_backtracking_linesearch scale_by_belief scale_by_cocob
    scale_by_lbfgs scale_by_learning_rate scale_by_lion scale_by_muon scale_by_novograd
    scale_by_optimistic_gradient scale_by_param_block_norm scale_by_param_block_rms scale_by_polyak
    scale_by_radam scale_by_rms scale_by_rprop scale_by_rss scale_by_schedule scale_by_sign
    scale_by_simplified_ademamix scale_by_sm3 scale_by_stddev scale_by_trust_ratio scale_by_yogi
    scale_by_zoom_linesearch schedule_free schedule_free_adamw schedule_free_sgd selective_transform
    set_to_zero sgd sign_sgd signum simplified_ademamix sm3 sophia stateless stateless_with_tree_map
    measure_with_ema trace with_extra_args_support yogi zero_nans"""
REFUSED = """acprop adopt dadapt_adamw dog dowg flatten galore hutchinson_estimator_diag_hessian
    madgrad mechanize monitor prodigy scale_by_acprop scale_by_adopt
    scale_by_distance_over_gradients scale_by_galore scale_by_madgrad snapshot
    scale_by_factored_rms split_real_and_imaginary"""
NO_OPTIMIZERS = """apply_updates bias_correction global_norm incremental_update init_empty_state
    matrix_inverse_pth_root microbatch multi_normal nnls per_example_global_norm_clip
    per_example_layer_norm_clip periodic_update power_iteration safe_increment safe_int32_increment
    safe_norm safe_root_mean_squares scale_gradient schedule_free_eval_params skip_large_updates
    skip_not_finite tree_map_params update_infinity_moment update_moment
    update_moment_per_elem_norm value_and_grad_from_state"""


def everywhere(value):
    return lambda tree: jax.tree.map(lambda _: value, tree)


if not hasattr(optax, "measure_with_ema"):
    pytest.skip("these lists are for the functions of a recent optax", allow_module_level=True)

# The arguments of each function that needs more than a learning rate.
ARGUMENTS = {
    "adaptive_grad_clip": [1.0],
    "add_decayed_weights": [optax.constant_schedule(0.01)],
    "add_noise": [0.01, 0.55, 0],
    "apply_if_finite": [ADAM, 3],
    "chain": [optax.clip(1.0), ADAM],
    "clip": [1.0],
    "clip_by_block_rms": [1.0],
    "clip_by_global_norm": [1.0],
    "conditionally_mask": [ADAM, lambda step: step % 2 == 0],
    "conditionally_transform": [ADAM, lambda step: step >= 0],
    "differentially_private_aggregate": [1.0, 0.1, 0],
    "dpsgd": [0.01, 1.0, 0.1, 0],
    "ema": [0.9],
    "flatten": [ADAM],
    "freeze": [False],
    "lookahead": [ADAM, 5, 0.5],
    "masked": [ADAM, everywhere(True)],
    "measure_with_ema": [lambda updates: updates, 0.9],
    "mechanize": [ADAM],
    "monitor": [{"norm": optax.measure_with_ema(optax.tree.norm, 0.9)}],
    "multi_transform": [{"all": ADAM}, everywhere("all")],
    "MultiSteps": [ADAM, 3],
    "named_chain": [("adam", ADAM)],
    "noisy_sgd": [0.01, 0.01, 0.55, 0],
    "partition": [{"all": ADAM}, everywhere("all")],
    "sam": [ADAM, optax.chain(optax.contrib.normalize(), optax.sgd(0.01))],
    "scale": [1.0],
    "scale_by_backtracking_linesearch": [10],
    "scale_by_schedule": [optax.constant_schedule(1.0)],
    "scale_by_zoom_linesearch": [10],
    "schedule_free": [optax.sgd(0.01), 0.01],
    "snapshot": ["norm", optax.tree.norm],
    "split_real_and_imaginary": [ADAM],
    "stateless": [lambda updates, _: updates],
    "stateless_with_tree_map": [lambda update, _: update],
    "trace": [0.9],
    "with_extra_args_support": [optax.scale_by_adam()],
}
# These go downhill as they are, though they take no learning rate.
WHOLE = """apply_if_finite chain conditionally_mask conditionally_transform lookahead masked
    multi_transform MultiSteps named_chain partition polyak_sgd sam"""


def make(name):
    function = getattr(optax.contrib, name, None) or getattr(optax, name)
    if name.startswith("inject_"):
        return function(optax.adamw)(optax.constant_schedule(0.01), weight_decay=1e-3)
    if name == "selective_transform":
        return function(ADAM, freeze_mask=False)
    if name == "scale_by_muon":
        axes = everywhere(optax.contrib.MuonDimensionNumbers())
        return optax.chain(function(weight_dimension_numbers=axes), optax.scale(-0.01))
    if name == "lbfgs":
        return function()
    has_a_rate = "learning_rate" in inspect.signature(function).parameters
    if name in ARGUMENTS:
        made = function(*ARGUMENTS[name])
    else:
        made = function(learning_rate=0.01) if has_a_rate else function()
    if name.endswith("linesearch"):
        return optax.chain(optax.sgd(0.01), made)
    return made if has_a_rate or name in WHOLE.split() else optax.chain(made, optax.scale(-0.01))


def test_every_function_of_optax_is_listed():
    found = {"MultiSteps"}
    for module in (optax, optax.contrib):
        for name, thing in vars(module).items():
            is_a_type = inspect.isclass(thing) or typing.get_origin(thing)
            if not callable(thing) or is_a_type or name.startswith("_"):
                continue
            home = getattr(thing, "func", thing).__module__
            if "inject" in name or not home.startswith(("optax.losses", "optax.schedules")):
                found.add(name)
    assert found == set(f"{SAFE} {REFUSED} {NO_OPTIMIZERS}".split())


def test_all_that_is_taken_is_in_the_sweep():
    tested = {part.name for name in SAFE.split() for part in transformations_in(make(name))}
    assert not KNOWN - tested


def unfreezing(inner):
    optimizer = jds.wrap_optimizer(inner)
    new = {x: Frozen(jnp.ones((2, 2)), (), ()) for x in ("old", "new")}
    old = {"old": new["old"]}  # `galore` fails on the `None` that stands for a frozen buffer
    return functools.partial(jds.transfer_state, optimizer), optimizer.init(old), old, new


@pytest.mark.parametrize("name", REFUSED.split())
def test_the_others_are_refused_unless_nothing_changes(name):
    transfer, state, old, new = unfreezing(make(name))
    with pytest.raises(ValueError, match=r"to 'new.w': \w+ is not known.*optimizer.init"):
        jax.jit(transfer)(state, old, new)
    identical(transfer(state, old, old), state)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: optax.chain(optax.clip(1.0), inner),
        lambda inner: optax.named_chain(("inner", inner)),
        lambda inner: optax.MultiSteps(optax.apply_if_finite(inner, 2), 2),
        lambda inner: optax.partition({"all": inner}, everywhere("all")),
        lambda inner: optax.inject_hyperparams(lambda x: optax.chain(inner, optax.scale(x)))(1.0),
        lambda inner: optax.contrib.sam(ADAM, inner),
    ],
)
def test_one_that_has_the_state_of_a_safe_one_is_found_inside_wrappers(wrap):
    transfer, *arguments = unfreezing(wrap(optax.contrib.acprop(0.01)))
    with pytest.raises(ValueError, match="scale_by_acprop is not known"):
        transfer(*arguments)


class Velocity(NamedTuple):
    of: Any


def test_an_optimizer_of_the_users_is_refused_if_it_has_a_state():
    def heavy_ball(updates, state, params=None):
        return updates, state

    adam = optax.scale_by_adam()
    disguised = functools.wraps(adam.update)(lambda *arguments: adam.update(*arguments))
    for init, update in [(Velocity, heavy_ball), (adam.init, heavy_ball), (adam.init, disguised)]:
        transfer, *arguments = unfreezing(optax.GradientTransformation(init, update))
        with pytest.raises(ValueError, match="is not known"):
            transfer(*arguments)

    stateless = optax.GradientTransformation(lambda _: (), heavy_ball)
    transfer, *arguments = unfreezing(optax.chain(stateless, ADAM))
    assert "new" in transfer(*arguments)[1][0].mu


def test_freezing_is_refused_too_since_a_learned_step_size_sums_over_all_buffers():
    optimizer, params = jds.wrap_optimizer(optax.contrib.prodigy()), {"a": 1.0, "b": 2.0}
    with pytest.raises(ValueError, match="prodigy is not known"):
        jds.transfer_state(optimizer, optimizer.init(params), params, jds.freeze(params, "b"))


@pytest.mark.slow
@pytest.mark.parametrize("name", SAFE.split())
def test_after_a_long_run_the_first_steps_are_like_a_fresh_ones(name):
    optimizer = jds.wrap_optimizer(make(name))
    offsets = jnp.array([[3.0, -2], [5, 0.5]])

    def loss(params):
        """One buffer has far to go on a gentle slope, and the other is on a steep one."""
        return 1e-3 * jnp.sum((params["old"].w - 300 + offsets) ** 2) + 10 * jnp.sum(
            (params["new"].w - offsets) ** 2
        )

    def fast(params):
        return params.fast if name == "lookahead" else params

    def step(carry, _):
        params, state = carry
        value, gradient = jds.value_and_grad(loss)(fast(params))
        extra = {"value": value, "grad": gradient, "value_fn": loss}
        extra |= {"obj_fn": loss} if name == "sophia" else {}
        if name in ("dpsgd", "differentially_private_aggregate"):
            gradient = jax.tree.map(lambda x: x[None], gradient)
        updates, state = optimizer.update(gradient, state, params, **extra)
        moved = jds.apply_updates(params, updates)
        return (moved, state), jnp.abs(fast(moved)["new"].w - fast(params)["new"].w).max()

    @jax.jit
    def run(params, state):
        return jax.lax.scan(step, (params, state), length=2000)

    old = jds.freeze({x: Frozen(jnp.ones((2, 2)), (), ()) for x in ("old", "new")}, "new")
    if name == "lookahead":
        old = optax.LookaheadParams.init_synced(old)
    with lenient():
        (old, state), _ = run(old, optimizer.init(old))
        new = jds.unfreeze(old)
        _, steps = run(new, jds.transfer_state(optimizer, state, old, new))
        _, fresh_steps = run(new, optimizer.init(new))
    # A fresh one gets longer, since some have a warm-up of their own.
    assert steps[:50].max() <= 10 * fresh_steps[:200].max()
