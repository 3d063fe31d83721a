"""Plans are cached, so these try to make one serve a tree that it does not fit."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized
from support import Pair, Unnamed

import jax_diffspec as jds
from jax_diffspec import NoTangent

pytestmark = pytest.mark.every_jax


class CacheTest(parameterized.TestCase):
    def test_static_values_that_compare_equal_stay_apart(self):
        for name in (1, True, 1.0):
            self.assertIs(jds.grad(lambda p: p.a)(Pair(1.0, 2.0, name)).name, name)

    def test_leaves_of_another_kind_get_another_role(self):
        for leaf, expected in [(jnp.float32(2), 3.0), (jnp.int32(2), NoTangent), (2.0, 3.0)]:
            self.assertEqual(jds.grad(lambda p: p[0] * p[1])([3.0, leaf])[1], expected)

    def test_a_field_that_was_none_in_the_first_instance(self):
        for c, paths in [(None, ["w", "index"]), (2.0, ["c", "w", "index"])]:
            self.assertEqual([row.path for row in jds.explain(Unnamed(1.0, 0, c))], paths)

    def test_no_static_value_is_kept_alive(self):
        array = jnp.ones(2)
        trees = Pair(1.0, 2.0, lambda held=array: held), jax.tree_util.Partial(array.dot, 1.0)
        jds.grad(lambda trees: trees[0].a)(trees)
        watched = weakref.ref(array)
        del array, trees
        gc.collect()
        self.assertIsNone(watched())
