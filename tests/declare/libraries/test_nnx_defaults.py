"""After one changed import, the same buffers train as under `nnx.grad`."""

import random

import jax
import jax.numpy as jnp
import optax
import pytest
from support import close, lenient, neighbour, trees_close

import jax_diffspec as jds

pytestmark = [pytest.mark.every_jax, pytest.mark.nnx]

nnx = neighbour("flax.nnx")


@pytest.fixture(autouse=True)
def _lenient():
    with lenient():
        yield


class Table(nnx.Variable):
    pass


class Block(nnx.Module):
    """A transformer block, whose output layer is tied to its embedding."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(4, 4, rngs=rngs)
        self.positions = Table(jnp.sin(jnp.arange(12.0)).reshape(3, 4))
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(4, 4, rngs=rngs)
        self.head.kernel = self.embed.embedding
        self.temperature = 2.0

    def loss(self):
        x = self.norm(self.embed(jnp.array([0, 3, 1])) + self.positions[...])
        x += self.dropout(self.attention(x))
        return -jax.nn.log_softmax(self.head(x) / self.temperature)[:, 0].mean()


def numbers(model):
    return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngState)))


@pytest.mark.parametrize("wrt", [None, (nnx.Param, Table)], ids=["default", "with the table"])
@pytest.mark.slow
def test_a_transformer_block_trains_as_in_nnx(wrt):
    plain = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9))
    wrapped = jds.wrap_optimizer(plain, wrt)

    @nnx.jit
    def our_step(model, state):
        updates, state = wrapped.update(jds.grad(Block.loss, wrt=wrt)(model), state, model)
        return jds.apply_updates(model, updates), state

    @nnx.jit
    def their_step(model, optimizer):
        slope = nnx.grad(Block.loss, argnums=nnx.DiffState(0, wrt or nnx.Param))
        optimizer.update(model, slope(model))

    ours, theirs = Block(), Block()
    state, optimizer = wrapped.init(ours), nnx.Optimizer(theirs, plain, wrt=wrt or nnx.Param)
    for _ in range(2):
        ours, state = our_step(ours, state)
        their_step(theirs, optimizer)
    trees_close(numbers(ours), numbers(theirs), 1e-4)
    assert (ours.positions[...] == Block().positions[...]).all() == (wrt is None)


class Holder(nnx.Module):
    def __init__(self, first, second):
        self.first, self.second = first, second


def random_part(rng, depth, made):
    if made and rng.random() < 0.15:
        return rng.choice(made)
    if depth and rng.random() < 0.7:
        return Holder(random_part(rng, depth - 1, made), random_part(rng, depth - 1, made))
    kinds = [nnx.Param, nnx.LoRAParam, nnx.Variable, Table, nnx.BatchStat, nnx.Perturbation]
    made.append(rng.choice(kinds)(jnp.full(2, rng.random())))
    return rng.choice([made[-1], made[-1], made[-1], 0.5, "name"])


def sum_of_squares(model):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(nnx.state(model)))


@pytest.mark.parametrize("seed", range(20))
def test_random_modules(seed):
    model = Holder(nnx.Param(jnp.ones(1)), random_part(random.Random(seed), 3, made=[]))
    ours, theirs = (grad(sum_of_squares)(model) for grad in (jds.grad, nnx.grad))
    trees_close(jax.tree.leaves(ours), jax.tree.leaves(theirs))


def encoder():
    return Holder(Holder(nnx.Param(jnp.ones(2)), Table(jnp.ones(2))), nnx.Param(jnp.ones(2)))


@pytest.mark.parametrize(
    ("wrt", "trains"),
    [
        (Table, True),
        ("first.second", True),
        ("**.second.value", True),
        (lambda path, _: True, True),
        (jax.tree.map(lambda _: True, encoder()), True),
        (True, False),
        ("first", False),
        ("first.*", False),
        ("!second", False),
        (Holder, False),
    ],
    ids=range(10),
)
def test_wrt_chooses_another_variable_only_if_it_means_it(wrt, trains):
    assert ("first.second.value" in jds.split(encoder(), wrt=wrt)[0]) == trains


def test_a_declaration_or_unfreeze_chooses_another_variable():
    @jds.register
    class Learned(nnx.Variable):
        pass

    assert list(jds.split(Holder(Learned(1.0), Table(1.0)))[0]) == ["first.value"]
    model = jds.unfreeze(encoder(), "first.second")
    close(jds.grad(sum_of_squares)(model).first.second[...], [2, 2])
    assert len(jds.split(jds.freeze(model, "first.second"), wrt=nnx.Variable)[0]) == 2


def test_a_given_tangent_moves_another_variable():
    tangent = jds.grad(sum_of_squares, wrt=Table)(encoder())
    close(jds.jvp(sum_of_squares, (encoder(),), (tangent,))[1], 8)
    close(jds.tree.norm(tangent) ** 2, 8)


def test_a_state_of_nothing_but_other_variables_is_refused():
    tables = nnx.state(encoder(), Table)
    with pytest.raises(TypeError, match=r"no Param.*wrt=nnx\.Variable"):
        jds.grad(sum_of_squares)(tables)
    close(jax.tree.leaves(jds.grad(sum_of_squares, wrt=nnx.Variable)(tables)), [[2, 2]])


def test_a_module_that_is_no_pytree_is_refused_at_any_depth():
    class Opaque(nnx.Module, pytree=False):
        def __init__(self):
            self.layers = [[nnx.Linear(1, 1, rngs=nnx.Rngs(0))]]

    for model in (Opaque(), [Holder(nnx.Param(1.0), Holder(1.0, Opaque()))]):
        with pytest.raises(TypeError, match=r"is no pytree.*Drop pytree=False"):
            jds.grad(sum_of_squares)(model)


def test_an_old_flax_is_refused(monkeypatch):
    class Unseen(nnx.Module):
        pass

    monkeypatch.setattr("flax.__version__", "0.10.7")
    with pytest.raises(TypeError, match=r"Flax 0\.10\.7.*'flax>=0\.11\.2'"):
        jds.split(Unseen())
