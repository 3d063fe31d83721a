import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized
from jax.experimental import sparse
from support import DENSE, Frozen, Pair, Unnamed, close, sample, sparse_loss

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax


def model():
    return {"layers": [Pair(1.0, 2.0), Pair(3.0, 4.0)], "head": Frozen(5.0, 0, 6.0)}


def loss(m):
    return sum(leaf**2 / 2 for leaf in jax.tree.leaves(m))


class WrtTest(parameterized.TestCase):
    @parameterized.parameters(
        ("layers.0.a", [1]),
        ("layers.*.b", [2, 4]),
        ("layers", [1, 2, 3, 4]),
        (["head", "layers.1"], [5, 3, 4]),
        ("*", [5, 1, 2, 3, 4]),
        ((), []),
        ("**.b", [2, 4]),
        ("**.head.**.w", [5]),
        ("l*s.*.a", [1, 3]),
        (["**", "!layers", "layers.1.b"], [5, 4]),
        ("!**.a", [5, 2, 4]),
        ({"!layers.0", "layers"}, [3, 4]),
        (lambda path, leaf: path.startswith("layers") and leaf > 2, [3, 4]),
        (["head", lambda path, leaf: path == "layers.0.b"], [5, 2]),
        (True, [5, 1, 2, 3, 4]),
        ({"layers": [False, Pair(True, False)], "head": True}, [5, 3]),
        ({"layers": False, "head": Frozen(True, True, True)}, [5]),
    )
    @pytest.mark.slow
    def test_narrows(self, wrt, expected):
        for transform in (jds.grad, jds.jacfwd, jds.jacrev):
            g = transform(loss, wrt=wrt)(model())
            self.assertEqual(jax.tree.leaves(g), expected)
        close(jds.ravel(model(), wrt=wrt)[0], expected)

    def test_plain_trees_and_hessians(self):
        H = jds.hessian(lambda p: p["a"] ** 3 * p["b"], wrt="a")({"a": 2.0, "b": 3.0})
        self.assertEqual(H, {"a": {"a": 36.0, "b": jds.NoTangent}, "b": jds.NoTangent})

    def test_a_key_that_looks_like_a_pattern_means_itself(self):
        tree = {"!a": 1.0, "a": 2.0, "a*": 3.0, "**": 4.0}
        for key, value in tree.items():
            close(jds.ravel(tree, wrt=key)[0], [value])

    def test_unnamed_children_go_by_their_fields(self):
        close(jds.grad(sparse_loss, wrt="data")(sparse.BCOO.fromdense(DENSE)).data, [10, 30, 24])
        close(jds.grad(lambda x: x.w.sum(), wrt="w")(sample(Unnamed)).w, [1, 1])

    def test_several_arguments(self):
        args = Pair(1.0, 2.0), {"a": 3.0, "c": 4.0}
        for wrt, expected in [("a", [3, 1]), ("c", [4]), ((False, True), [1, 2])]:
            g = jds.grad(lambda *xs: loss(xs), (1, 0), wrt=wrt)(*args)
            self.assertEqual(jax.tree.leaves(g), expected)

    def test_what_is_left_out_is_not_refused(self):
        g = jds.grad(lambda p: p.a * p.b.sum(), wrt="a")(Pair(1.0, jnp.arange(3)))
        self.assertEqual(g.a, 3.0)

    def test_the_result_is_a_tangent_and_an_update(self):
        g = jds.grad(loss, wrt="head")(model())
        close(jds.jvp(loss, (model(),), (g,))[1], 25.0)
        self.assertEqual(jds.apply_updates(model(), g), model() | {"head": Frozen(10.0, 0, 6.0)})

    @parameterized.parameters(
        ("layers.0.aa", "matches nothing.*'layers.0.a'"),
        (["head", "layers.2"], "'layers.2' matches nothing"),
        ("lay", "matches nothing"),
        ("**.lora_*", "matches nothing"),
        (["head", "!lay"], "'lay' matches nothing"),
        ("head.c", "'head.c' is constant.*only narrow"),
        ({"layers": True}, "another form"),
        ({"layers": 1, "head": True}, "'layers' holds 1"),
    )
    def test_refusals(self, wrt, pattern):
        with self.assertRaisesRegex(ValueError, pattern):
            jds.grad(loss, wrt=wrt)(model())
