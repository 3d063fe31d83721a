"""A tangent that is given for a frozen buffer is not dropped in silence."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import DENSE, Pair, Positive, close

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

pytestmark = pytest.mark.every_jax

TREES = {
    "dict": ({"base": {"w": jnp.ones(2)}, "head": jnp.ones(2)}, "base"),
    "list": ([jnp.ones(2), jnp.ones(2)], "0"),
    "class": (Pair(2.0, 3.0), "b"),
    "module": (eqx.nn.Linear(2, 2, key=jax.random.key(0)), "weight"),
    "matrix": ({"A": SparseMatrix.fromdense(DENSE), "x": 1.0}, "A"),
    "point": ({"scale": Positive(2.0), "x": 1.0}, "scale"),
}


def total(tree):
    return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(tree) if jnp.result_type(leaf).kind == "f")


def by_jvp(primal, tangent):
    return jds.jvp(total, (primal,), (tangent,))[1]


def by_linearize(primal, tangent):
    return jds.linearize(total, primal)[1](tangent)


@pytest.mark.parametrize("slope", [by_jvp, by_linearize, jax.jit(by_jvp)])
@pytest.mark.parametrize("name", TREES)
def test_it_is_refused_and_each_cure_works(name, slope):
    tree, path = TREES[name]
    frozen = jds.freeze(tree, path)
    everywhere = jds.grad(total)(tree)
    with pytest.raises(ValueError, match=f"tangent 0 at '{path}.*is frozen.*unfreeze"):
        slope(frozen, everywhere)
    close(slope(jds.unfreeze(frozen), everywhere), jds.tree.vdot(everywhere, everywhere))
    elsewhere = jds.grad(total, wrt=f"!{path}")(tree)
    close(slope(frozen, elsewhere), jds.tree.vdot(elsewhere, elsewhere))


def test_a_tangent_that_was_mapped_from_the_primal_moves_what_trains():
    frozen = jds.freeze(*TREES["dict"])
    close(by_jvp(frozen, jax.tree.map(jnp.ones_like, frozen)), 2)


def test_jaxs_float0_is_added_with_tree_map():
    params = {"w": jnp.ones(2), "counts": jnp.array([1, 2])}
    (piece,) = jds.vjp(lambda p: p["w"] * p["counts"], params)[1](jnp.ones(2))
    with pytest.raises(ValueError, match=r"float0 instead, add with jax_diffspec\.tree\.map"):
        jax.tree.map(jnp.add, jds.zero_tangent(params), piece)
    close(jds.tree.map(jnp.add, jds.zero_tangent(params), piece)["w"], [1, 2])
