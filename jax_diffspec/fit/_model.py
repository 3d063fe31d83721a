"""The user's function as a compiled map between real vectors, with its Jacobian."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._fingerprint import fingerprint
from ._inputs import arrays_in

_MAX_PROGRAMS = 32
# The Jacobian is built in blocks, for each of which no array has more entries than this.
_BLOCK_ENTRIES = 2**21

_programs: collections.OrderedDict[Hashable, _Program] = collections.OrderedDict()


class Model:
    """`function(unravel(vector), *args)`, with two places for each complex number.

    Attributes:
        form: the tree that the function gives, with a shape and a dtype for each array.
        eps: the rounding of the coarsest float that depends on the vector.
    """

    def __init__(
        self, function: Callable[..., Any], unravel: Any, vector: Any, args: Sequence[Any] = ()
    ) -> None:
        leaves, treedef = jax.tree.flatten(args)
        arrays = arrays_in(args)

        def flat(vector: jax.Array, arrays: dict[int, jax.Array]) -> jax.Array:
            given = jax.tree.unflatten(treedef, [arrays.get(n, x) for n, x in enumerate(leaves)])
            result = jax.tree.map(jnp.asarray, function(unravel(vector), *given))
            self.form = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), result)
            pieces = [_as_reals(array) for array in jax.tree.leaves(result)]
            return jnp.concatenate(pieces or [np.zeros(0)], dtype=vector.dtype)

        try:
            traced = jax.make_jaxpr(flat)(vector, arrays)
        except jax.errors.TracerArrayConversionError as error:
            error.add_note(
                "A fit differentiates the function. Write jnp.exp for np.exp, and so on."
            )
            raise
        key = fingerprint(traced, function)
        self._program = _programs.pop(key) if key in _programs else _Program(traced.jaxpr)
        _programs[key] = self._program
        if len(_programs) > _MAX_PROGRAMS:
            _programs.popitem(last=False)
        self._arrays = [*arrays.values(), *map(jnp.asarray, traced.consts)]
        self._dtype, self.size, self.eps = vector.dtype, self._program.rows, self._program.eps

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        return np.array(self._program.value(vector.astype(self._dtype), *self._arrays), float)

    def write_jacobian(self, vector: np.ndarray, transposed: np.ndarray) -> None:
        """Fills an array that has a row for each entry of the vector."""
        point = vector.astype(self._dtype)
        block, size, is_by_entry = self._program.blocks(point, *self._arrays)
        target = transposed if is_by_entry else transposed.T
        for first in range(0, len(target), size):
            rows = np.asarray(block(np.int32(first), point, *self._arrays))
            target[first : first + size] = rows[: len(target) - first]

    def in_its_form(self, vector: np.ndarray) -> Any:
        """A vector with a number for each result, as the function's tree."""
        leaves, treedef = jax.tree.flatten(self.form)
        return jax.tree.unflatten(treedef, split_like(vector, leaves))


def split_like(vector: np.ndarray, likes: Iterable[Any]) -> list[Any]:
    """An array in the shape of each of these. A complex entry takes two places of the vector."""
    arrays = []
    for like in likes:
        is_complex = jnp.issubdtype(like.dtype, jnp.complexfloating)
        piece, vector = np.split(vector, [like.size * (2 if is_complex else 1)])
        piece = piece.copy().view(complex) if is_complex else piece
        arrays.append(piece.reshape(like.shape)[()])
    return arrays


class _Program:
    """It holds no data, and so serves each fit with the same trace."""

    def __init__(self, jaxpr: Any) -> None:
        # Newer JAX attaches the values of constants, so they become inputs like the others.
        inputs = [*jaxpr.invars, *jaxpr.constvars]
        names = jaxpr.debug_info._replace(arg_names=("",) * len(inputs))
        jaxpr = jaxpr.replace(constvars=[], invars=inputs, debug_info=names)
        self.evaluate = functools.partial(_evaluate, jaxpr)
        self.value = jax.jit(self.evaluate)
        (self.columns,), (self.rows,) = (x[0].aval.shape for x in (jaxpr.invars, jaxpr.outvars))
        moving = _moving_floats(jaxpr)
        self.eps = max(float(jnp.finfo(array.dtype).eps) for array in moving)
        self.widest = max(1, *(array.size for array in moving))
        self._blocks: tuple[Any, int, bool] | None = None

    def blocks(self, *args: Any) -> tuple[Any, int, bool]:
        """A function for one block, its size, and whether it has a row for each entry."""
        # A `custom_vjp` has no forward mode, and a loop in its backward rule has no transpose.
        for mode in (_forward, _transposed_reverse) if self.columns <= self.rows else ():
            if self._blocks is None:
                with contextlib.suppress(Exception):
                    self._blocks = self._compiled(mode, self.columns, args)
        if self._blocks is None:
            try:
                self._blocks = self._compiled(_reverse, self.rows, args)
            except ValueError:  # a `while_loop` has no reverse mode
                self._blocks = self._compiled(_forward, self.columns, args)
        return self._blocks

    def _compiled(self, mode: Any, count: int, args: Any) -> tuple[Any, int, bool]:
        blocks = math.ceil(count * self.widest / _BLOCK_ENTRIES)
        size = math.ceil(count / blocks) if count else 1

        def block(first: jax.Array, vector: jax.Array, *arrays: Any) -> jax.Array:
            linear = mode(lambda vector: self.evaluate(vector, *arrays), vector)
            basis = jax.nn.one_hot(first + jnp.arange(size), count, dtype=vector.dtype)
            return jax.vmap(linear)(basis)  # type: ignore[no-any-return]

        compiled = jax.jit(block).lower(np.int32(0), *args).compile()
        return compiled, size, mode is not _reverse


def _evaluate(jaxpr: Any, vector: jax.Array, *arrays: jax.Array) -> Any:
    return jax.core.eval_jaxpr(jaxpr, [], vector, *arrays)[0]


def _forward(function: Any, vector: jax.Array) -> Any:
    return lambda direction: jax.jvp(function, (vector,), (direction,))[1]


def _reverse(function: Any, vector: jax.Array) -> Any:
    pullback = jax.vjp(function, vector)[1]
    return lambda weights: pullback(weights)[0]


def _transposed_reverse(function: Any, vector: jax.Array) -> Any:
    value, pullback = jax.vjp(function, vector)
    return lambda direction: jax.linear_transpose(pullback, value)((direction,))[0]


def _moving_floats(jaxpr: Any) -> list[Any]:
    """The type of each array of floats that depends on the vector."""
    moving = {id(jaxpr.invars[0]): jaxpr.invars[0].aval}
    for step in jaxpr.eqns:
        if any(id(variable) in moving for variable in step.invars):
            moving |= {id(variable): variable.aval for variable in step.outvars}
    return [x for x in moving.values() if jnp.issubdtype(getattr(x, "dtype", int), jnp.inexact)]


def _as_reals(array: jax.Array) -> jax.Array:
    return jnp.ravel(jnp.stack([array.real, array.imag], -1) if jnp.iscomplexobj(array) else array)
