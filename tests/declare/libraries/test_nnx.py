import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from support import DENSE, Frozen, close, lenient, neighbour, sparse_loss, trees_close

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

pytestmark = [pytest.mark.every_jax, pytest.mark.nnx]

nnx = neighbour("flax.nnx")

TOKENS = np.array([0, 2, 1, 2, 0, 1])


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(3, 3, rngs=rngs)
        self.head.kernel = self.embed.embedding
        self.again = self.head

    def __call__(self):
        return self.again(self.head(self.dropout(self.norm(self.embed(TOKENS)))))


class Counter(nnx.Module):
    def __init__(self):
        self.w, self.calls = nnx.Param(jnp.array(3.0)), nnx.BatchStat(jnp.array(0.0))

    def __call__(self):
        self.calls[...] += self.w[...]
        return self.w[...] ** 2


def loss(model):
    return jnp.mean(jnp.sin(model()))


def numbers(model):
    return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))


def adamw():
    return optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, weight_decay=0.5))


class NNXTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(lenient())

    @parameterized.parameters(lambda f: f, nnx.jit)
    @pytest.mark.slow
    def test_a_loop_gives_nnxs_own_numbers(self, compile):
        optimizer = jds.wrap_optimizer(adamw())

        @compile
        def step(model, state):
            updates, state = optimizer.update(jds.grad(loss)(model), state, model)
            return jds.apply_updates(model, updates), state

        @nnx.jit
        def their_step(model, optimizer):
            optimizer.update(model, nnx.grad(loss)(model))

        ours, theirs = Model(), Model()
        state, their_optimizer = optimizer.init(ours), nnx.Optimizer(theirs, adamw(), wrt=nnx.Param)
        for _ in range(3):
            ours, state = step(ours, state)
            their_step(theirs, their_optimizer)
        trees_close(numbers(ours), numbers(theirs), 1e-4)
        self.assertIs(ours.head.kernel, ours.embed.embedding)
        self.assertIs(ours.head, ours.again)

    @parameterized.parameters(
        jds.grad,
        jds.value_and_grad,
        jds.jacfwd,
        jds.jacrev,
        jds.hessian,
        jds.nondifferentiable,
        lambda f: jds.grad(lambda m: jds.grad(f)(m).w[...]),
        lambda f: lambda m: jds.vjp(f, m),
        lambda f: lambda m: jds.linearize(f, m),
        lambda f: lambda m: jds.jvp(f, (m,), (jds.zero_tangent(m),)),
        lambda f: lambda m: jds.grad(lambda x, m: x * f(m))(1.0, m),
        lambda f: lambda m: jds.grad(lambda x, m: x * f(m))(1.0, m=m),
    )
    def test_a_change_is_kept_once(self, transform):
        model = Counter()
        transform(lambda m: m())(model)
        self.assertEqual(model.calls[...], 3.0)

    def test_the_model_as_aux(self):
        gradient = jds.grad(lambda m: (m(), m), has_aux=True)
        for run in (jax.jit(gradient), gradient):
            g, after = run(Counter())
            self.assertEqual((g.w[...], after.calls[...]), (6.0, 3.0))
        self.assertEqual(after(), 9.0)  # it can be changed again

    def test_changed_attributes_are_kept_as_nnx_keeps_them(self):
        def changes(model):
            model.eval()
            model.count, model.seen = (
                model.count + 1,
                nnx.Intermediate(2 * model.head.bias[...] + 1),
            )
            return loss(model)

        ours, theirs = Model(), Model()
        ours.count = theirs.count = 0
        close(jds.grad(changes)(ours).again.bias[...], nnx.grad(changes)(theirs).again.bias[...])
        self.assertEqual((ours.count, ours.dropout.deterministic), (1, True))
        trees_close(numbers(ours), numbers(theirs))
        self.assertIs(ours.head.kernel, ours.embed.embedding)

    def test_remat_inside_and_a_model_that_jit_closes_over(self):
        model, x = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.ones((3, 2))
        close(jds.grad(nnx.remat(lambda m: m(x).sum()))(model).bias[...], [3, 3])
        close(jax.jit(lambda: jds.grad(lambda m: m(x).sum())(model))().bias[...], [3, 3])

    def test_a_bare_array_does_not_train(self):
        model = Counter()
        model.positions = jnp.arange(5.0)
        g = jds.grad(lambda m: m.w[...] * m.positions.sum())(model)
        self.assertEqual((g.w[...], g.positions), (10, jds.NoTangent))

    def test_what_cannot_be_kept_is_refused(self):
        model = Counter()
        custom = jds.custom_jvp(lambda m: m())
        custom.defjvp(lambda primals, _: (custom(*primals), 1.0))
        both = {"a": model.w, "box": Frozen(1.0, None, model.w)}
        for pattern, run in [
            ("different trace level", jax.jit(lambda: jds.grad(Counter.__call__)(model))),
            ("custom function <lambda> changed", lambda: jds.grad(custom)(model)),
            ("0 and 1 share a Param", lambda: jds.grad(lambda a, b: a() * b.w[...])(model, model)),
            ("'box.c' is the same Param.*nnx.clone", lambda: jds.explain(both)),
        ]:
            with self.assertRaisesRegex(Exception, pattern):
                run()
            self.assertEqual(model.calls[...], 0.0)

    def test_which_variables_train(self):
        class Mine(nnx.Variable): ...

        class Stat(nnx.BatchStat): ...

        params = [nnx.Param, nnx.LoRAParam]
        free = [*params, nnx.Variable, Mine, nnx.Perturbation]
        held = [nnx.BatchStat, nnx.Cache, nnx.Intermediate, nnx.RngCount, nnx.OptState, Stat]
        tree = {cls.__name__: cls(jnp.ones(())) for cls in free + held}
        for wrt, classes in ((None, params), (nnx.Variable, free)):
            paths = [f"{cls.__name__}.value" for cls in classes]
            self.assertCountEqual(jds.split(tree, wrt=wrt)[0], paths)

    def test_freezing_keeps_sharing(self):
        frozen = jds.freeze(Model(), "again.kernel", "norm")
        self.assertEqual(list(jds.split(nnx.clone(frozen))[0]), ["again.bias.value"])
        self.assertIs(frozen.head.kernel, frozen.embed.embedding)

    @parameterized.parameters(lambda f: f, nnx.jit)
    def test_nnxs_optimizer_with_a_sparse_parameter(self, compile):
        class Sparse(nnx.Module):
            def __init__(self):
                self.A = nnx.Param(SparseMatrix.fromdense(DENSE))

        def state_loss(state):
            return sparse_loss(nnx.to_pure_dict(state)["A"])

        @compile
        def step(model, optimizer):
            optimizer.update(model, jds.grad(state_loss)(nnx.state(model, nnx.Param)))

        if not hasattr(nnx, "List"):
            self.skipTest("before Flax 0.12, nnx.Optimizer takes only an array in a Variable")
        model, A = Sparse(), SparseMatrix.fromdense(DENSE)
        optimizer = nnx.Optimizer(model, jds.wrap_optimizer(adamw()), wrt=nnx.Param)
        data, state = A.data, adamw().init(A.data)
        for _ in range(3):
            step(model, optimizer)
            g = jax.grad(lambda data: sparse_loss(A.with_data(data)))(data)
            updates, state = adamw().update(g, state, data)
            data += updates
        trees_close(jax.tree.leaves(model), [data, A.indices])
        close(optimizer.step[...], 3)

    def test_lookahead_needs_two_models(self):
        optimizer = jds.wrap_optimizer(optax.lookahead(optax.sgd(0.1), 2, 0.5))
        with self.assertRaisesRegex(ValueError, "share NNX Variables.*nnx.clone"):
            optimizer.init(optax.LookaheadParams.init_synced(Counter()))
