"""`transfer_state` does not reset a hyperparameter that was set by hand in the state."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from support import close

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax

NEW = {"a": jnp.ones(1), "b": jnp.ones(1)}
OLD = jds.freeze(NEW, "b")


def sgd(rate):
    return jds.wrap_optimizer(optax.inject_hyperparams(optax.sgd)(rate))


def state_of(optimizer, by_hand=None, params=OLD):
    state = optimizer.update(jds.zero_tangent(params), optimizer.init(params), params)[1]
    if by_hand is not None:
        state.hyperparams["learning_rate"] = by_hand
    return state


def rate_of_the_next_step(optimizer, state):
    return -optimizer.update(NEW, state, NEW)[0]["b"][0]


def transfer(run, optimizer, state, made_by):
    refit = functools.partial(jds.transfer_state, optimizer, made_by=made_by)
    return run(refit)(state, OLD, NEW)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("before", "by_hand", "after", "is_named", "expected"),
    [
        (0.1, 0.01, 0.1, True, 0.01),
        (1, 0.5, 1, True, 0.5),
        (0.1, None, 0.5, True, 0.5),
        (0.1, 0.5, 0.5, True, 0.5),
        (0.1, 0.5, 0.5, False, 0.5),
        (0.1, None, 0.1, False, 0.1),
        (lambda count: 0.3, None, 0.1, False, 0.1),
        (0.1, None, lambda count: 0.3, False, 0.3),
    ],
)
def test_the_rate_of_the_next_step(run, before, by_hand, after, is_named, expected):
    old, new = sgd(before), sgd(after)
    state = transfer(run, new, state_of(old, by_hand), old if is_named else None)
    close(rate_of_the_next_step(new, state), expected)


@pytest.mark.parametrize(
    ("after", "made_by", "cure"), [(0.1, None, "made_by="), (0.5, sgd(0.1), "Set it in the state")]
)
def test_an_unclear_rate_is_refused(after, made_by, cure):
    new, state = sgd(after), state_of(sgd(0.1), 0.01)
    with pytest.raises(ValueError, match=f"'hyperparams.learning_rate' is 0.01.*{cure}"):
        jds.transfer_state(new, state, OLD, NEW, made_by=made_by)
    assert jnp.isnan(rate_of_the_next_step(new, transfer(jax.jit, new, state, made_by)))


def test_a_rate_that_was_only_rounded_is_no_change():
    optimizer, coarse = sgd(0.1), jax.tree.map(lambda x: x.astype(jnp.bfloat16), OLD)
    state = jds.transfer_state(optimizer, state_of(optimizer, params=coarse), coarse, NEW)
    close(rate_of_the_next_step(optimizer, state), 0.1)


def test_an_integer_is_refused_where_it_would_have_to_become_nan():
    optimizer = sgd(1)
    state = state_of(optimizer, 2)
    with pytest.raises(TypeError, match=r"learning_rate' is a traced integer.*outside jit"):
        transfer(jax.jit, optimizer, state, None)
    state = jds.transfer_state(optimizer, state, OLD, NEW, made_by=optimizer)
    assert rate_of_the_next_step(optimizer, state) == 2
