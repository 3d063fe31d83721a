"""Fine-tuning with Flax NNX, against the same job in plain Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import close, lenient, neighbour, orbax, trees_close

import jax_diffspec as jds

pytestmark = pytest.mark.nnx

nnx = neighbour("flax.nnx")
if not hasattr(nnx, "List"):
    pytest.skip("nnx.List came with Flax 0.12", allow_module_level=True)

TOKENS = np.array([0, 2, 1, 2, 0, 1])


@pytest.fixture(autouse=True)
def _lenient():
    with lenient():
        yield


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(3, 3, rngs=rngs)
        self.layers = nnx.List(
            [
                nnx.Linear(3, 3, rngs=rngs),
                jnp.tanh,
                nnx.BatchNorm(3, use_bias=False, rngs=rngs),
                nnx.Dropout(0.3, rngs=rngs),
            ]
        )
        self.head = nnx.Linear(3, 3, rngs=rngs)
        self.head.kernel = self.embed.embedding

    def __call__(self):
        x = self.embed(TOKENS)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def with_adapter(model):
    model.layers[0] = nnx.LoRA(3, 2, 3, base_module=model.layers[0], rngs=nnx.Rngs(1))
    return model


def loss(model):
    return jnp.mean(jnp.sin(model()))


def numbers(model):
    return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))


def adamw():
    return optax.adamw(0.1, eps=1e-3, weight_decay=0.5)


def clipped(gradient):
    return jax.tree.map(lambda g: g / optax.tree.norm(gradient) / 10, gradient)


def by_flax(model, wrt):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, clipped(nnx.grad(loss, argnums=nnx.DiffState(0, wrt))(model)))

    optimizer = nnx.Optimizer(model, adamw(), wrt=wrt)
    for _ in range(3):
        step(model, optimizer)
    return model


def by_our_loop(model, wrt):
    optimizer = jds.wrap_optimizer(adamw(), wrt)

    @nnx.jit
    def step(model, state):
        updates, state = optimizer.update(clipped(jds.grad(loss, wrt=wrt)(model)), state, model)
        return jds.apply_updates(model, updates), state

    state = optimizer.init(model)
    for _ in range(3):
        model, state = step(model, state)
    return model


def by_nnxs_optimizer(model, wrt):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, clipped(jds.grad(loss, wrt=wrt)(model)))

    optimizer = nnx.Optimizer(model, jds.wrap_optimizer(adamw(), wrt), wrt=nnx.Param)
    for _ in range(3):
        step(model, optimizer)
    return model


@pytest.mark.parametrize("train", [by_our_loop, by_nnxs_optimizer])
@pytest.mark.parametrize("job", ["all", "frozen base", "filter"])
@pytest.mark.slow
def test_the_numbers_are_those_of_plain_flax(train, job):
    base = jds.freeze(Model()) if job == "frozen base" else Model()
    ours = train(with_adapter(base), nnx.LoRAParam if job == "filter" else None)
    theirs = by_flax(with_adapter(Model()), nnx.Param if job == "all" else nnx.LoRAParam)
    trees_close(numbers(ours), numbers(theirs), 1e-4)
    assert ours.head.kernel is ours.embed.embedding


@pytest.mark.parametrize(
    "selector",
    [
        nnx.LoRAParam,
        nnx.OfType(nnx.LoRAParam),
        nnx.Not(nnx.LoRAParam),
        nnx.All(nnx.Param, nnx.PathContains(0)),
        nnx.Any(nnx.PathContains("head"), nnx.PathContains("scale")),
        nnx.Not(nnx.PathContains("embed")),
        (nnx.WithTag("slow"), nnx.LoRAParam),
    ],
)
def test_a_filter_chooses_what_it_does_in_flax(selector):
    model = with_adapter(Model())
    model.head.bias = nnx.Param(jnp.zeros(3), tag="slow")
    state = nnx.to_flat_state(nnx.state(model, nnx.All(nnx.Param, selector)))
    expected = {".".join(map(str, (*path, "value"))) for path, _ in state}

    assert set(jds.split(model, wrt=selector)[0]) == expected
    assert set(jds.split(jds.unfreeze(jds.freeze(model), selector))[0]) == expected
    assert set(jds.split(model)[0]) - set(jds.split(jds.freeze(model, selector))[0]) == expected
    assert sum(jax.tree.leaves(jds.mask(model, selector))) == len(expected)


def test_a_filter_chooses_tables():
    model = nnx.Embed(5, 2, rngs=nnx.Rngs(0))
    gradient = jds.grad(lambda m: m(jnp.array([3])).sum(), rows=nnx.Param)(model)
    assert gradient.embedding.get_value().indices.tolist() == [3]


def test_a_diff_state_is_told_of_wrt():
    with pytest.raises(TypeError, match="argnums=0, wrt=LoRAParam"):
        jds.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))


@pytest.mark.parametrize("selector", ["head.kernel", lambda path, _: path.startswith("head.k")])
def test_any_path_names_a_shared_variable(selector):
    assert list(jds.split(Model(), wrt=selector)[0]) == ["embed.embedding.value"]
    assert "embed.embedding.value" not in jds.split(jds.freeze(Model(), selector))[0]
    assert "embed.embedding.value" not in jds.split(Model(), wrt="!head")[0]


def test_a_gradient_holds_a_shared_variable_once():
    model = Model()
    gradient = jds.grad(loss)(model)
    close(optax.tree.norm(gradient), optax.tree.norm(nnx.grad(loss)(Model())))
    with pytest.raises(ValueError, match="shared NNX Variable"):
        jax.tree.map(lambda p, g: p - g, model, gradient)

    optimizer = jds.wrap_optimizer(optax.sgd(0.1))
    by_place = jax.tree.map(lambda x: x.copy(), model)
    with pytest.raises(ValueError, match=r"one shared Variable.*jax_diffspec\.grad"):
        optimizer.update(by_place, optimizer.init(model), model)


@pytest.mark.filterwarnings("ignore:Using .Module.sow:DeprecationWarning")
def test_a_model_that_sows_steps():
    class Sowing(nnx.Linear):
        def __call__(self):
            self.sow(nnx.Intermediate, "seen", self.bias[...] + 1)
            return self.bias[...]

    model, optimizer = Sowing(1, 1, rngs=nnx.Rngs(0)), jds.wrap_optimizer(optax.sgd(0.1, 0.5))
    first = state = optimizer.init(model)
    for _ in range(2):
        updates, state = optimizer.update(jds.grad(lambda m: m().sum())(model), state, model)
        model = jds.apply_updates(model, updates)
    close(model.bias[...], [-0.25])
    close(np.ravel(model.seen.get_value()), [1, 0.9])
    assert jax.tree.structure(state) == jax.tree.structure(first)


@pytest.mark.parametrize("frozen", [[], ["layers.0"]])
def test_the_state_for_a_list_of_layers_restores_from_orbax(frozen, tmp_path):
    model, optimizer = jds.freeze(Model(), frozen), jds.wrap_optimizer(optax.adam(0.1))
    _, state = optimizer.update(jds.grad(loss)(model), optimizer.init(model), model)
    with orbax() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        trees_close(checkpointer.restore(tmp_path / "state", optimizer.init(model)), state)


def test_nnxs_optimizer_drops_no_gradient_in_silence():
    model = jds.freeze(Model(), "layers.0")
    optimizer = nnx.Optimizer(model, jds.wrap_optimizer(optax.sgd(1.0)), wrt=nnx.Param)
    free = jds.unfreeze(model)
    with pytest.raises(ValueError, match=r"layers\.0\.bias.*transfer_state.*wrt="):
        optimizer.update(free, jds.grad(loss)(free))

    optimizer = nnx.Optimizer(free, jds.wrap_optimizer(optax.sgd(1.0), "!layers.0"), wrt=nnx.Param)
    optimizer.update(free, nnx.grad(loss)(free))
    trees_close(numbers(free.layers[0]), numbers(Model().layers[0]), 0)
    assert free.head.bias[...].any()


@pytest.mark.parametrize(
    "copy",
    [
        jds.unfreeze,
        jds.freeze,
        jds.stop_constants,
        lambda model: jds.tree.map(lambda x: x.astype(float), model, frozen=True),
    ],
)
def test_a_copy_inside_the_loss_changes_the_models_own_state(copy):
    ours, theirs = Model(), Model()
    nnx.jit(jds.grad(lambda model: loss(copy(model))))(ours)
    loss(theirs)
    trees_close(numbers(ours), numbers(theirs))


@pytest.mark.parametrize(
    "copy", [jds.stop_constants, lambda model: jds.freeze(model, "head"), jds.unfreeze]
)
def test_a_copy_shares_a_variable_of_the_users_own_class(copy):
    class Count(nnx.Variable):
        pass

    def count(model):
        model = copy(model)
        model.calls[...] += 1
        model.seconds[...] += 0.5

    model = Model()
    model.calls, model.seconds = Count(jnp.array(0)), Count(jnp.array(0.0))
    nnx.jit(count)(model)
    assert (model.calls[...], model.seconds[...]) == (1, 0.5)


def test_marks_that_nnxs_optimizer_has_not_seen():
    optimizer = nnx.Optimizer(Model(), jds.wrap_optimizer(adamw()), wrt=nnx.Param)
    model = jds.freeze(Model(), "layers.0")
    with pytest.raises(ValueError, match="wrt=") as caught:
        optimizer.update(model, jds.grad(loss)(model))
    assert "freeze" not in str(caught.value)


@pytest.mark.parametrize("layer", [2, 3], ids=["BatchNorm", "Dropout"])
def test_a_change_that_combine_would_lose_is_refused(layer):
    def gradient(model, prepare=lambda model: model):
        free, rest = jds.partition(model)
        run = jax.grad(lambda free: prepare(jds.combine(free, rest))(jnp.ones((2, 3))).sum())
        return jax.jit(run)(free)

    model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), Model().layers[layer])
    with pytest.raises(ValueError, match=r"would be lost.*nnx\.jit.*eval.*nnx\.clone"):
        gradient(model)
    assert jax.tree.leaves(gradient(model, nnx.clone))
    jax.jit(jds.combine)(*jds.partition(model))(jnp.ones((2, 3)))  # outside, it may change again
    model.eval()
    close(gradient(model).layers[0].bias[...], [2, 2, 2], 1e-3)


def test_an_average_follows_running_statistics():
    model = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
    average = nnx.clone(model)
    model(jnp.full((2, 1), 4.0))
    with pytest.raises(ValueError, match=r"'mean.value' is a running statistic.*frozen=True"):
        jds.tree.map(jnp.add, average, model)
    close(jds.tree.map(lambda a, b: (a + b) / 2, average, model, frozen=True).mean[...], [2])


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.head = nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)
        self.head.kernel = self.embed.kernel
        self.mean = nnx.BatchStat(jnp.ones(2))


@pytest.mark.parametrize(
    "options",
    [{"wrt": "head"}, {"wrt": "!head"}, {"constraints": {"head.*": jds.constraints.only(0)}}],
    ids=str,
)
def test_nnxs_optimizer_is_refused_where_it_hides_a_second_path(options):
    with pytest.raises(ValueError, match=r"'embed\.kernel\.value' would train otherwise"):
        nnx.Optimizer(Tied(), jds.wrap_optimizer(optax.sgd(1.0), **options), wrt=nnx.Param)


def test_nnxs_optimizer_is_refused_where_it_hides_an_unfrozen_constant():
    model, wrapped = jds.unfreeze(Tied(), "mean"), jds.wrap_optimizer(optax.sgd(1.0))
    with pytest.raises(ValueError, match=r"'mean\.value' is to train.*Widen"):
        nnx.Optimizer(model, wrapped, wrt=nnx.Param)
    optimizer = nnx.Optimizer(model, wrapped, wrt=(nnx.Param, nnx.BatchStat))
    optimizer.update(model, jds.grad(lambda model: model.mean[...].sum())(model))
    close(model.mean[...], [0, 0])


def test_the_filter_of_nnxs_optimizer_is_widened_between_stages():
    def gradient(model):
        return jds.grad(lambda model: sum(map(jnp.sum, jax.tree.leaves(model))))(model)

    model = nnx.LoRALinear(2, 2, lora_rank=1, rngs=nnx.Rngs(0))
    start = jax.tree.map(np.array, model)
    optimizer = nnx.Optimizer(model, jds.wrap_optimizer(optax.trace(0.5)), wrt=nnx.LoRAParam)
    optimizer.update(model, gradient(model))
    wider = jds.wrap_optimizer(optax.trace(0.5), wrt=nnx.Param)
    with pytest.raises(ValueError, match=r"is to train.*optimizer\.wrt"):
        jds.transfer_state(wider, optimizer, model, model)
    optimizer.wrt = nnx.Param
    jds.transfer_state(wider, optimizer, model, model).update(model, gradient(model))
    close(model.kernel[...], start.kernel[...] + 1)
    close(model.lora.lora_a[...], start.lora.lora_a[...] + 2.5)


def test_a_gradient_for_another_variable_needs_the_optimizers_wrt():
    model = nnx.List([nnx.Param(1.0), nnx.Variable(2.0)])
    gradient = jds.grad(lambda both: both[0][...] * both[1][...], wrt=nnx.Variable)(model)
    optimizer = jds.wrap_optimizer(optax.sgd(1.0))
    with pytest.raises(ValueError, match="trains only Params by default"):
        optimizer.update(gradient, optimizer.init(model), model)


def test_a_mask_by_a_variables_class_is_refused_where_the_variables_are_taken_out():
    def step(selector):
        model = nnx.LoRALinear(2, 2, lora_rank=1, rngs=nnx.Rngs(0))
        masked = optax.masked(optax.set_to_zero(), lambda p: jds.mask(p, selector))
        optimizer = nnx.Optimizer(model, jds.wrap_optimizer(masked), wrt=nnx.Param)
        optimizer.update(model, jds.grad(lambda model: model.bias[...].sum())(model))
        return model.bias[...]

    with pytest.raises(ValueError, match=r"asks for Variables.*by paths"):
        step(nnx.Not(nnx.LoRAParam))
    close(step(nnx.Not(nnx.PathContains("bias"))), [1, 1])


def test_a_rate_that_was_set_by_hand_in_an_nnx_optimizer_is_kept():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    sgd = jds.wrap_optimizer(optax.inject_hyperparams(optax.sgd)(0.5))
    optimizer = nnx.Optimizer(model, sgd, wrt=nnx.Param)
    optimizer.opt_state.hyperparams["learning_rate"][...] = jnp.array(0.25)
    optimizer = jds.transfer_state(sgd, optimizer, model, model)
    optimizer.update(model, jds.grad(lambda model: model.bias[...].sum())(model))
    assert model.bias[...].tolist() == [-0.25]
