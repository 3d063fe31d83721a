"""A library declares a constant, and its user calibrates it in one instance."""

import dataclasses
import pickle
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from support import Frozen, Positive, close, x64

import jax_diffspec as jds
from jax_diffspec.fit import least_squares

pytestmark = pytest.mark.every_jax

TIMES = np.linspace(0, 1, 9)
SIGNAL = np.exp(-TIMES / 0.7) * np.cos(2.3 * TIMES) + 0.01 * np.sin(40 * TIMES)


@jds.register
@dataclasses.dataclass(frozen=True)
class Spin:
    t2: Any
    gamma: Any = jds.field("constant", default=2.0)


def signal(spin):
    """The library's code. It makes its `in_axes` and its other branch from the instance."""

    def at(spin, time):
        still = dataclasses.replace(spin, gamma=0 * spin.gamma)
        spin = jax.lax.cond(time > 0, lambda: spin, lambda: still)
        return jnp.exp(-time / spin.t2) * jnp.cos(spin.gamma * time)

    return jax.vmap(at, (jax.tree.map(lambda _: None, spin), 0))(spin, TIMES)


def by_hand(values):
    return jnp.exp(-TIMES / values[0]) * jnp.cos(values[1] * TIMES) - SIGNAL


def calibrated():
    return jds.unfreeze({"spin": Spin(1.0), "other": Spin(1.0)}, "spin.gamma")


def trained(tree):
    return list(jds.split(tree)[0])


def test_under_jit_and_after_a_pickle():
    plain = optax.adam(0.1)
    optimizer = jds.wrap_optimizer(plain)

    @jax.jit
    def step(params, state):
        gradient = jds.grad(lambda p: jnp.sum((signal(p["spin"]) - SIGNAL) ** 2))(params)
        updates, state = optimizer.update(gradient, state, params)
        return jds.apply_updates(params, updates), state

    ours = calibrated(), optimizer.init(calibrated())
    values = jnp.array([1.0, 2.0])
    state = plain.init(values)
    for _ in range(3):
        ours = pickle.loads(pickle.dumps(step(*ours)))
        updates, state = plain.update(jax.grad(lambda v: jnp.sum(by_hand(v) ** 2))(values), state)
        values += updates
    close([ours[0]["spin"].t2, ours[0]["spin"].gamma], values)
    assert ours[0]["other"].gamma == 2


def test_in_a_fit():
    with x64():
        fit = least_squares(lambda spin: signal(spin) - SIGNAL, calibrated()["spin"])
        expected = scipy.optimize.least_squares(by_hand, [1.0, 2.0], xtol=1e-12).x
    close([fit.params.t2, fit.params.gamma], expected, 1e-4)


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        (["**.gamma"], ["a.gamma", "b.gamma"]),
        (["*.gamma", "!b"], ["a.gamma"]),
        (["a"], ["a.t2"]),
        (["a.*"], ["a.t2"]),
        ([Spin], ["a.t2", "b.t2"]),
        ([], ["a.t2", "b.t2"]),
    ],
    ids=str,
)
def test_only_a_path_that_ends_with_its_name_chooses_it(selectors, expected):
    frozen = jds.freeze({"a": Spin(1.0), "b": Spin(1.0)})
    assert trained(jds.unfreeze(frozen, *selectors)) == expected


def test_freeze_makes_it_constant_again():
    spin = calibrated()["spin"]
    assert type(spin).__name__ == "Spin[unfrozen gamma]"
    assert trained(jds.freeze(spin, "t2")) == ["gamma"]
    assert trained(jds.unfreeze(spin)) == ["t2", "gamma"]
    assert type(jds.freeze(spin, "gamma")) is Spin
    assert type(jds.unfreeze(jds.freeze(spin))) is Spin


def test_a_constant_of_any_kind_of_class_and_content():
    assert trained(jds.unfreeze(eqx.nn.Dropout(0.5), "p")) == ["p"]
    nested = jds.unfreeze(Frozen(1.0, 0, [Positive(2.0), 3.0, 4]), "c")
    assert trained(nested) == ["w", "c.0", "c.1"]
    assert trained(jds.freeze(nested, "c.1")) == ["w", "c.0"]


def test_structure_never_trains():
    with pytest.raises(ValueError, match="'index' is structure"):
        jds.unfreeze(Frozen(1.0, 2.0, 3.0), "index")


def test_a_rule_of_the_library_does_not_drop_its_derivative():
    rate = jds.custom_jvp(lambda spin: spin.gamma * spin.t2)
    rate.defjvp(lambda primals, tangents: (rate(*primals), primals[0].gamma * tangents[0].t2))
    with pytest.raises(ValueError, match="at 'gamma' was unfrozen, but a custom rule"):
        jds.grad(rate)(calibrated()["spin"])


def test_an_average_maps_it():
    spin = calibrated()["spin"]
    assert jds.tree.map(jnp.add, spin, spin, frozen=True).gamma == 4
