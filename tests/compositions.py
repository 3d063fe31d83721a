"""Random programs that stack this library's features, JAX's control flow and derivatives.

Each program is written twice, as a function from a model and a vector `x` to a vector. Ours takes
the model as a tree of declared classes. The oracle takes it as a dict of bare arrays, runs Python
loops for all control flow, and takes each derivative with `jax.jvp`.

To try more programs than the tests do: `python tests/compositions.py FIRST_SEED COUNT`.
"""

import dataclasses
import functools
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_diffspec as jds
from jax_diffspec import constraints as c
from jax_diffspec.sparse import SparseMatrix, eigsh

X = np.array([0.4, -0.7, 0.2])
MIX = np.array([0.9, -0.6, 0.8])
PATTERN = np.array([[0, 0], [0, 2], [1, 1], [2, 0], [2, 2]])
BARE = {
    "weights": np.array([0.5, -1.1, 0.8]),
    "sizes": np.array([0.7, 1.2, 0.4]),
    "entries": np.array([2.0, 0.3, 4.0, 0.5, 7.0]),
    "turns": np.exp(1j * np.array([0.3, 1.0, -2.0])),
}


@jds.register_tangent_space(
    zero=lambda point: jnp.zeros(()),
    retract=lambda point, angle: Turn(point.z * jnp.exp(1j * angle)),
    local=lambda start, end: jnp.angle(end.z / start.z),
    batch_shape=lambda point: jnp.shape(point.z),
)
@dataclasses.dataclass(frozen=True)
class Turn:
    z: Any


@jds.register
@dataclasses.dataclass(frozen=True)
class Model:
    weights: Any
    sizes: Any
    entries: Any
    turns: Any
    gain: Any = jds.field("constant")


def our_model(frozen):
    bare = jax.tree.map(jnp.asarray, BARE)
    matrix = SparseMatrix(bare["entries"], PATTERN, (3, 3))
    model = Model(bare["weights"], bare["sizes"], matrix, Turn(bare["turns"]), jnp.array(1.5))
    return jds.freeze(model, list(frozen))


def dense(bare):
    return jnp.zeros((3, 3)).at[PATTERN[:, 0], PATTERN[:, 1]].set(bare["entries"])


class Pair(NamedTuple):
    ours: Callable
    oracle: Callable


# The features. Each is a pair of functions of a model and `x`.


def on_the_host(function, x):
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(function, like, x, vmap_method="expand_dims") + 0 * x


@jds.custom_jvp
def host_sine(x):
    return on_the_host(np.sin, x)


@host_sine.defjvp
def _(primals, tangents):
    return host_sine(*primals), host_sine(primals[0] + np.pi / 2) * tangents[0]


@jds.custom_jvp
def divide(sizes, x):
    """Linear in `x`, and opaque in `sizes`. Its rule calls it on tangents, as a solver's does."""
    return x * jax.lax.stop_gradient(1 / sizes)


@divide.defjvp
def _(primals, tangents):
    (sizes, x), (sizes_change, x_change) = primals, tangents
    quotient = divide(sizes, x)
    return quotient, divide(sizes, x_change - sizes_change * quotient)


@jds.custom_vjp
def ramp(weights, x):
    """It makes a constant, and its residuals are its own arguments."""
    return jax.lax.stop_gradient(jnp.arange(1.0, 4) * jnp.sin(weights) * x / 3)


def ramp_backward(arguments, cotangent):
    weights, x = arguments
    scaled = jnp.arange(1.0, 4) * cotangent / 3
    return scaled * jnp.cos(weights) * x, scaled * jnp.sin(weights)


ramp.defvjp(lambda weights, x: (ramp(weights, x), (weights, x)), ramp_backward)


@jds.custom_vjp
def guarded(sizes, x):
    """A loop computes the guard once, outside, unless `sizes` changes in it."""
    return jax.lax.stop_gradient(x / jnp.where(sizes > 0, sizes, 1))


def guarded_forward(sizes, x):
    quotient = guarded(sizes, x)
    return quotient, (sizes, quotient)


def guarded_backward(saved, cotangent):
    sizes, quotient = saved
    return -cotangent * quotient / sizes, cotangent / sizes


guarded.defvjp(guarded_forward, guarded_backward)


@jds.custom_jvp
def solve(matrix, x):
    return jnp.linalg.solve(matrix, x)


@solve.defjvp
def _(primals, tangents):
    solution = solve(*primals)
    return solution, solve(primals[0], tangents[1] - tangents[0] @ solution)


@jds.custom_jvp
def turned(point, angles):
    return Turn(jax.lax.stop_gradient(point.z * jnp.exp(2j * angles)))


turned.defjvp(lambda primals, tangents: (turned(*primals), tangents[0] + 2 * tangents[1]))


@jds.custom_vjp
def turned_back(angles):
    return Turn(jax.lax.stop_gradient(jnp.exp(-1j * angles)))


turned_back.defvjp(lambda angles: (turned_back(angles), None), lambda _, angles: (-angles,))


def through_ravel(model, x):
    params = {"a": model.sizes, "b": jnp.cumsum(model.sizes)}
    vector, unravel = jds.ravel(params, constraints={"a": c.positive, "b": c.ordered})
    moved = unravel(vector + jnp.tile(jnp.sin(x), 2) / 3)
    return moved["a"] * moved["b"] / 3


def through_ravel_by_hand(bare, x):
    sizes, shift = bare["sizes"], jnp.sin(x) / 3
    gaps = (sizes * jnp.exp(shift)).at[0].set(sizes[0] + shift[0])
    return sizes * jnp.exp(shift) * jnp.cumsum(gaps) / 3


def rotation(angle):
    return jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])


def through_orthogonal(model, x):
    free, rest = jds.partition(rotation(model.weights[0]), constraints={"**": c.orthogonal})
    return jds.combine(free + jnp.outer(x[:2], x[1:]) / 4, rest)[1, 0] * x


def through_orthogonal_by_hand(bare, x):
    m = rotation(bare["weights"][0]) + jnp.outer(x[:2], x[1:]) / 4
    return jnp.sin(jnp.arctan2(m[1, 0] - m[0, 1], m[0, 0] + m[1, 1])) * x


TIES = {"copy*": c.shared(c.positive), "total": c.derived(lambda p: p["copy0"] * p["copy1"])}


def tied(sizes):
    return {"copy0": sizes, "copy1": sizes, "total": sizes * sizes}


def through_ties(model, x):
    vector, unravel = jds.ravel(tied(model.sizes), constraints=TIES)
    return unravel(vector + jnp.sin(x) / 3)["total"]


def unit(vector):
    return vector / (vector @ vector) ** 0.5


# For each kind of step, its constraints, and its parameters as a function of the model's sizes.
STEPS = {
    "positive": ({"**": c.positive}, lambda sizes: sizes),
    "unit": ({"**": c.unit_norm}, unit),
    "tied": (TIES, tied),
}


@functools.cache
def optimizer_and_state(kind):
    """`check` calls this first, so that the state is made outside every trace."""
    constraints, params_from = STEPS[kind]
    optimizer = jds.wrap_optimizer(optax.sgd(0.2), constraints=constraints)
    return optimizer, optimizer.init(params_from(BARE["sizes"]))


def one_step(kind, model, gradient):
    optimizer, state = optimizer_and_state(kind)
    params = STEPS[kind][1](model.sizes)
    return jds.apply_updates(params, optimizer.update(gradient, state, params)[0])


def tied_step(model, x):
    gradient = {"copy0": jnp.sin(x), "copy1": 0 * x, "total": jnp.cos(x)}
    return one_step("tied", model, gradient)["total"]


def tied_step_by_hand(bare, x):
    sizes = bare["sizes"]
    return (sizes * jnp.exp(-0.2 * sizes * (jnp.sin(x) + 2 * sizes * jnp.cos(x)))) ** 2


def unit_step_by_hand(bare, x):
    axis = unit(bare["sizes"])
    return unit(axis - 0.2 * (jnp.sin(x) - axis * (axis @ jnp.sin(x))))


def look_up(table, x):
    return jnp.sin(table[np.array([2, 0, 2])] * x).sum()


def lowest_value(model, x):
    matrix = model.entries + model.entries.T
    return eigsh(matrix * (2 + jnp.sin(x[0])), 1, which="SA")[0][0] * x / 9


def lowest_value_by_hand(bare, x):
    matrix = dense(bare) + dense(bare).T
    return jnp.linalg.eigh(matrix * (2 + jnp.sin(x[0])))[0][0] * x / 9


FEATURES = {
    "host rule": Pair(
        lambda m, x: host_sine(m.weights * x * m.gain), lambda b, x: jnp.sin(b["weights"] * x * 1.5)
    ),
    "linear rule": Pair(
        lambda m, x: divide(m.sizes + x * x, x), lambda b, x: x / (b["sizes"] + x * x)
    ),
    "backward rule": Pair(
        lambda m, x: ramp(m.weights + 0 * x, x),
        lambda b, x: jnp.arange(1.0, 4) * jnp.sin(b["weights"]) * x / 3,
    ),
    "guarded backward rule": Pair(lambda m, x: guarded(m.sizes, x), lambda b, x: x / b["sizes"]),
    "solver's rule": Pair(
        lambda m, x: solve(m.entries.todense(), x), lambda b, x: jnp.linalg.solve(dense(b), x)
    ),
    "point in a rule": Pair(
        lambda m, x: turned(m.turns, x).z.imag, lambda b, x: (b["turns"] * jnp.exp(2j * x)).imag
    ),
    "point from a backward rule": Pair(
        lambda m, x: (turned_back(x).z * m.turns.z).imag,
        lambda b, x: (jnp.exp(-1j * x) * b["turns"]).imag,
    ),
    "point as an output": Pair(
        lambda m, x: jds.vjp(lambda y: Turn(m.turns.z * jnp.exp(1j * y * y)), x)[1](x)[0] / 3,
        lambda b, x: 2 * x * x / 3,
    ),
    "ravel": Pair(through_ravel, through_ravel_by_hand),
    "orthogonal": Pair(through_orthogonal, through_orthogonal_by_hand),
    "ties": Pair(through_ties, lambda b, x: (b["sizes"] * jnp.exp(jnp.sin(x) / 3)) ** 2),
    "positive step": Pair(
        lambda m, x: one_step("positive", m, jnp.sin(x)),
        lambda b, x: b["sizes"] * jnp.exp(-0.2 * jnp.sin(x) * b["sizes"]),
    ),
    "unit step": Pair(lambda m, x: one_step("unit", m, jnp.sin(x)), unit_step_by_hand),
    "tied step": Pair(tied_step, tied_step_by_hand),
    "rows": Pair(
        lambda m, x: jds.grad(look_up, rows=True)(m.weights + 0 * x, x).todense(),
        lambda b, x: jax.grad(look_up)(b["weights"], x),
    ),
    "product": Pair(
        lambda m, x: jnp.sin(m.entries @ x / 4), lambda b, x: jnp.sin(dense(b) @ x / 4)
    ),
    "eigenvalue": Pair(lowest_value, lowest_value_by_hand),
}


# The contexts. Each is a pair of functions of such a function, a model and `x`.


def stacked(model):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), model)


def two_of(x):
    return jnp.stack([x, 0.3 - x / 2])


def relax(f, model, x):
    return (x + jnp.tanh(f(model, x))) / 2


def once(f, model, x):
    return f(model, x)


def twice(f, model, x):
    return relax(f, model, relax(f, model, x))


def for_both(f, model, x):
    return sum(f(model, each) for each in two_of(x))


def in_scan(f, model, x):
    return jax.lax.scan(lambda x, _: (relax(f, model, x), None), x, length=2)[0]


def in_carry(f, model, x):
    return jax.lax.fori_loop(0, 2, lambda _, both: (both[0], relax(f, *both)), (model, x))[1]


def in_while(f, model, x):
    def body(carry):
        count, x = carry
        return count + 1, relax(f, model, x)

    return jax.lax.while_loop(lambda carry: carry[0] < 2, body, (0, x))[1]


def on_devices(f, model, x, is_shared):
    def on_one(models, xs):
        own = models if is_shared else jax.tree.map(lambda leaf: leaf[0], models)
        return f(own, xs[0])[None]

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("d",))
    each = jax.sharding.PartitionSpec("d")
    of_the_model = jax.sharding.PartitionSpec() if is_shared else each
    mapped = jax.shard_map(on_one, mesh=mesh, in_specs=(of_the_model, each), out_specs=each)
    return jax.jit(mapped)(model if is_shared else stacked(model), two_of(x)).sum(0)


CONTEXTS = {
    "jit": Pair(lambda f, m, x: jax.jit(f)(m, x), once),
    "checkpoint": Pair(lambda f, m, x: jax.checkpoint(f)(m, x), once),
    "cond": Pair(lambda f, m, x: jax.lax.cond(x[0] > -1e6, f, lambda _, x: x, m, x), once),
    "vmap": Pair(lambda f, m, x: jax.vmap(f, (None, 0))(m, two_of(x)).sum(0), for_both),
    "vmap of models": Pair(lambda f, m, x: jax.vmap(f)(stacked(m), two_of(x)).sum(0), for_both),
    "scan": Pair(in_scan, twice),
    "model in a carry": Pair(in_carry, twice),
    "while": Pair(in_while, twice),
    "shared on devices": Pair(functools.partial(on_devices, is_shared=True), for_both),
    "own on devices": Pair(functools.partial(on_devices, is_shared=False), for_both),
}


# The derivatives. Each is taken along a direction, which has an array for `x` and for each field.


def as_tangent(direction, model):
    def along(path, zero):
        return zero + direction[path[0].name]

    return jax.tree.map_with_path(along, jds.zero_tangent(model))


def by_jvp(direction, f, model, x):
    return jds.jvp(f, (model, x), (as_tangent(direction, model), 0 * x + direction["x"]))[1]


def by_linearize(direction, f, model, x):
    return jds.linearize(f, model, x)[1](as_tangent(direction, model), 0 * x + direction["x"])


def by_grad(direction, f, model, x):
    of_model, of_x = jds.grad(lambda m, x: f(m, x) @ MIX, (0, 1))(model, x)
    return MIX * (jds.tree.vdot(of_model, as_tangent(direction, model)) + of_x @ direction["x"])


def by_vjp_of_x(direction, f, model, x):
    return MIX * (jds.vjp(lambda x: f(model, x), x)[1](MIX + 0 * x)[0] @ direction["x"])


def slope(direction, f, bare, x):
    def at(step):
        moved = {name: value + step * direction[name] for name, value in bare.items()}
        moved["turns"] = bare["turns"] * jnp.exp(1j * step * direction["turns"])
        return f(moved, x + step * direction["x"])

    return jax.jvp(at, (0.0,), (1.0,))[1]


def mixed_slope(direction, f, bare, x):
    return MIX * (slope(direction, f, bare, x) @ MIX)


def mixed_slope_of_x(direction, f, bare, x):
    return mixed_slope(dict.fromkeys(bare, 0.0) | {"x": direction["x"]}, f, bare, x)


FORWARD = {"jvp": Pair(by_jvp, slope), "linearize": Pair(by_linearize, slope)}
REVERSE = {"grad": Pair(by_grad, mixed_slope), "vjp of x": Pair(by_vjp_of_x, mixed_slope_of_x)}
DERIVATIVES = FORWARD | REVERSE


class Program(NamedTuple):
    feature: str
    layers: tuple  # contexts and derivatives, the innermost first
    frozen: tuple = ()


def is_defined(program):
    """Whether JAX has the derivatives, and gives them the meaning that the oracle does."""
    layers = program.layers
    if "guarded" in program.feature and "shared on devices" in layers:
        return False  # its rule would have to sum the cotangent of what the devices share
    if "backward" in program.feature and not FORWARD.keys().isdisjoint(layers):
        return False
    if "while" in layers and not REVERSE.keys().isdisjoint(layers[layers.index("while") :]):
        return False
    # There JAX sums the gradient of a shared model over the devices.
    if "shared on devices" in layers and "grad" in layers[: layers.index("shared on devices")]:
        return False
    # JAX itself fails on a `vmap` of a `cond` that differs between devices.
    if all(any(word in layer for layer in layers) for word in ("cond", "vmap", "devices")):
        return False
    return sum("devices" in layer for layer in layers) <= 1


def draw(seed, most_derivatives=3):
    rng = random.Random(seed)
    feature = list(FEATURES)[seed % len(FEATURES)]
    frozen = tuple(name for name in BARE if rng.random() < 0.2)
    while True:
        layers = rng.choices(list(CONTEXTS), k=rng.randint(1, 3))
        layers += rng.choices(list(DERIVATIVES), k=min(rng.choice([1, 2, 2, 3]), most_derivatives))
        if rng.random() < 0.5:
            rng.shuffle(layers)
        program = Program(feature, tuple(layers), frozen)
        if is_defined(program):
            return program


def check(program):
    """Needs float64."""
    for kind in STEPS:
        optimizer_and_state(kind)
    rng = np.random.default_rng(0)
    ours, oracle = FEATURES[program.feature]
    for layer in program.layers:
        direction = {name: rng.normal(size=len(value)) for name, value in BARE.items()}
        direction |= dict.fromkeys(program.frozen, 0.0) | {"x": rng.normal(size=3)}
        arguments = [direction] if layer in DERIVATIVES else []
        pair = (CONTEXTS | DERIVATIVES)[layer]
        ours = functools.partial(pair.ours, *arguments, ours)
        oracle = functools.partial(pair.oracle, *arguments, oracle)
    got = jax.jit(ours)(our_model(program.frozen), X)
    expected = oracle(jax.tree.map(jnp.asarray, BARE), jnp.asarray(X))
    np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-8, err_msg=str(program))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    first, count = map(int, sys.argv[1:])
    failures = 0
    for seed in range(first, first + count):
        try:
            check(draw(seed))
        except Exception as error:
            failures += 1
            print(seed, draw(seed), type(error).__name__, " ".join(str(error).split())[:300])
        if seed % 50 == 49:
            jax.clear_caches()  # a process can hold only so many compiled programs
    print(f"{count - failures} of {count} programs are right")
    sys.exit(failures > 0)
