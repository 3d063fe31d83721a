"""A JVP rule that lasts through `scan`.

When JAX takes a gradient of a `scan`, it drops each `custom_jvp` rule in the body, and keeps the
function. Our functions only return what the host found, so a second derivative would then be zero,
in silence. JAX never drops a primitive, so here the rule is a parameter of one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._layout import vary_together

T = TypeVar("T")
Arrays = Sequence[jax.Array]
FlatRule = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]

# Its operands are `count` results, which it returns, and then the arguments that they depend on.
_attach_p = Primitive("sparse_result_with_rule")
_attach_p.multiple_results = True


def attach(result: T, rule: Callable[[Any, Any], tuple[T, T]], *args: Any) -> T:
    """`result`, as a function of `args`. The rule is written as for `jax.custom_jvp`."""
    results, result_form = jax.tree.flatten(result)
    leaves, form = jax.tree.flatten(args)

    def flat_rule(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        value, change = rule(jax.tree.unflatten(form, primals), jax.tree.unflatten(form, tangents))
        return jax.tree.leaves(value), jax.tree.leaves(change)

    operands = vary_together(*results, *leaves)
    attached: T = jax.tree.unflatten(
        result_form, _attach_p.bind(*operands, rule=flat_rule, count=len(results))
    )
    return attached


def _results(*operands: Any, rule: FlatRule, count: int) -> list[Any]:
    return list(operands[:count])


def _jvp(primals: Arrays, tangents: Any, *, rule: FlatRule, count: int) -> tuple[Arrays, Arrays]:
    filled = []
    for primal, tangent in zip(primals[count:], tangents[count:], strict=True):
        filled.append(jnp.zeros_like(primal) if isinstance(tangent, ad.Zero) else tangent)
    return rule(list(primals[count:]), filled)


def _vmap(
    operands: Arrays, axes: Sequence[int | None], *, rule: FlatRule, count: int
) -> tuple[Arrays, list[int]]:
    # This gives each result a leading batch axis, as the batched rule does.
    results = jax.vmap(lambda *arrays: arrays[:count], tuple(axes))(*operands)
    of_the_args = list(axes[count:])
    batched_rule = jax.vmap(rule, (of_the_args, of_the_args))
    return _attach_p.bind(*results, *operands[count:], rule=batched_rule, count=count), [0] * count


_attach_p.def_impl(_results)
_attach_p.def_abstract_eval(_results)
mlir.register_lowering(_attach_p, mlir.lower_fun(_results, multiple_results=True))
ad.primitive_jvps[_attach_p] = _jvp
batching.primitive_batchers[_attach_p] = _vmap
