"""The user's function as a compiled map between real vectors, with its Jacobian."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ._data import Data
from ._programs import Program
from ._types import Unravel

# The Jacobian is built in blocks, for each of which no array has more entries than this.
_BLOCK_ENTRIES = 2**21

VectorFunction = Callable[[Any], Any]
Mode = Callable[[VectorFunction, jax.Array], VectorFunction]


class _Blocks(NamedTuple):
    """A program that gives `size` rows of the Jacobian, or of its transpose."""

    program: Program
    size: int
    is_transposed: bool


class Model:
    """`function(unravel(vector), *args)` as one vector, with two places for each complex number.

    Attributes:
        form: the tree that the function gives, with a shape and a dtype for each array.
        dtype: that of the vector.
        size: the length of the result.
        coarsest: the least precise dtype of all the floats that depend on the vector.
        eps: its relative rounding error.
        widest: the number of entries in the largest of those arrays.
        may_loop: whether its time depends on its input, as that of an adaptive ODE solver does.
        has_waves: whether it takes a sine or a cosine.
    """

    rows_at_once = 1

    def __init__(
        self, function: Callable[..., Any], unravel: Unravel, vector: Any, data: Data | None = None
    ) -> None:
        self._function = function
        self.unravel = unravel
        self._data = data or Data(())
        self.dtype = vector.dtype
        self._blocks: _Blocks | None = None
        with self._data.explaining_errors():
            self._value = Program(self._flat, np.asarray(vector), self._data.arrays)

        jaxpr = self._value.jaxpr
        moving = list(_moving_floats(jaxpr, {id(jaxpr.invars[0])}))
        self.size: int = jaxpr.outvars[0].aval.size
        self.coarsest = max((array.dtype for array in moving), key=_eps)
        self.eps = _eps(self.coarsest)
        primitives = {step.primitive.name for step in _steps(jaxpr)}
        self.may_loop = "while" in primitives
        self.has_waves = not primitives.isdisjoint(("sin", "cos"))
        self.widest = max(1, *(array.size for array in moving))
        self._slopes = np.empty((len(vector), self.size))

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        return np.array(self._value(vector.astype(self.dtype), self._data.arrays), float)

    def doubtful_integers(self) -> list[int]:
        """The positions of the arguments whose integers might overflow in a product."""
        arrays: dict[int, Any] = dict(self._data.lists)  # NumPy's products are not in the trace
        if any(map(_multiplies_integers, _steps(self._value.jaxpr))):
            arrays |= self._data.arrays
        return [n for n, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.signedinteger)]

    def with_floats_for_integers(self, vector: np.ndarray) -> Iterator[tuple[str, Model]]:
        """For each of those arguments, its place, and the model in which it holds floats."""
        for position in self.doubtful_integers():
            data = self._data.with_floats_at(position)
            try:
                model = Model(self._function, self.unravel, vector.astype(self.dtype), data)
            except (TypeError, ValueError, IndexError):  # they must be integers, as indices must
                continue
            yield data.places[position], model

    def rounded(self, vector: np.ndarray) -> np.ndarray:
        """The vector as the function sees it."""
        return vector.astype(self.dtype).astype(float)

    def slopes(self, vector: np.ndarray) -> np.ndarray:
        """The transposed Jacobian: a row for each entry. The next call overwrites it."""
        point = vector.astype(self.dtype)
        if self._blocks is None:
            self._blocks = self._choose_blocks(point)
        program, size, is_transposed = self._blocks

        slopes = self._slopes
        target = slopes if is_transposed else slopes.T
        for first in range(0, len(target), size):
            rows = np.asarray(program(np.int32(first), point, self._data.arrays))
            target[first : first + size] = rows[: len(target) - first]
        return slopes

    def results(self, numbers: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """This and the next two make it the `Source` of a stack of one fit."""
        return np.stack([self(vector) for vector in vectors])

    def results_and_slopes(
        self, numbers: np.ndarray, vectors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return self(vectors[0])[None], self.slopes(vectors[0])[None]

    def idle_directions(self, problem: Any, numbers: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return np.stack([self.unravel.linearize(vector).idle for vector in vectors])

    def in_its_form(self, results: np.ndarray) -> Any:
        """A vector with a number for each result, as the function's tree."""
        leaves, treedef = jax.tree.flatten(self.form)
        return jax.tree.unflatten(treedef, split_like(results, leaves))

    def name_of(self, row: int) -> str:
        """Words for one of the results, such as "the residual at 'sky[3]'"."""
        marker = np.arange(self.size) == row
        marked = jax.tree.leaves_with_path(self.in_its_form(marker.astype(float)))
        path, array = next((path, array) for path, array in marked if array.any())
        index = np.argwhere(array)[0].tolist()
        name = jax.tree_util.keystr(path, simple=True, separator=".") + str(index or "")
        return f"the residual at {name!r}" if name else "the residual"

    def _flat(self, vector: jax.Array, arrays: dict[int, jax.Array]) -> jax.Array:
        result = self._function(self.unravel(vector), *self._data.arguments(arrays))
        result = jax.tree.map(jnp.asarray, result)
        self.form = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), result)
        return as_one_vector(result, vector.dtype)

    def _choose_blocks(self, point: np.ndarray) -> _Blocks:
        """The cheapest way to differentiate that the function allows."""
        if len(point) <= self.size:
            # A `custom_vjp` has no forward mode, and a loop in its backward rule has no transpose.
            for mode in (forward_mode, transposed_reverse_mode):
                with contextlib.suppress(Exception):
                    return self._blocks_by(mode, point)
        try:
            return self._blocks_by(reverse_mode, point)
        except ValueError:  # a `while_loop` has no reverse mode
            return self._blocks_by(forward_mode, point)

    def _blocks_by(self, mode: Mode, point: np.ndarray) -> _Blocks:
        is_transposed = mode is not reverse_mode
        rows = len(point) if is_transposed else self.size
        count = math.ceil(rows * self.widest / _BLOCK_ENTRIES)
        size = math.ceil(rows / count) if rows else 1

        def block(first: jax.Array, vector: jax.Array, arrays: dict[int, jax.Array]) -> jax.Array:
            linear = mode(lambda vector: self._flat(vector, arrays), vector)
            basis = jax.nn.one_hot(first + jnp.arange(size, dtype="int32"), rows, dtype=self.dtype)
            rows_of_the_block: jax.Array = jax.vmap(linear)(basis)
            return rows_of_the_block

        arguments = np.int32(0), point, self._data.arrays
        program = Program(block, *arguments)
        program.compile(*arguments)
        return _Blocks(program, size, is_transposed)


def as_one_vector(tree: Any, dtype: Any) -> jax.Array:
    """All the numbers in a tree of arrays. A complex one takes two places."""
    pieces = [_as_reals(jnp.asarray(array)) for array in jax.tree.leaves(tree)]
    return jnp.concatenate(pieces or [np.zeros(0)], dtype=dtype)


def numbers_in(arrays: Iterable[Any]) -> np.ndarray:
    """As `as_one_vector`, but in NumPy, which compiles nothing."""
    flat = [np.ravel(array) for array in arrays]
    return np.concatenate([array.view(array.real.dtype) for array in flat])


def split_like(vector: np.ndarray, likes: Iterable[Any]) -> list[Any]:
    """An array in the shape of each of these. A complex entry takes two places of the vector.

    The axes of a batch, in front of the vector's own, stay in front.
    """
    arrays = []
    for like in likes:
        is_complex = jnp.issubdtype(like.dtype, jnp.complexfloating)
        piece, vector = np.split(vector, [like.size * (2 if is_complex else 1)], axis=-1)
        if is_complex:
            piece = piece.copy().view(complex)
        arrays.append(piece.reshape((*piece.shape[:-1], *like.shape))[()])
    return arrays


def forward_mode(function: VectorFunction, vector: jax.Array) -> VectorFunction:
    return lambda direction: jax.jvp(function, (vector,), (direction,))[1]


def reverse_mode(function: VectorFunction, vector: jax.Array) -> VectorFunction:
    pullback = jax.vjp(function, vector)[1]
    return lambda weights: pullback(weights)[0]


def transposed_reverse_mode(function: VectorFunction, vector: jax.Array) -> VectorFunction:
    value, pullback = jax.vjp(function, vector)
    return lambda direction: jax.linear_transpose(pullback, value)((direction,))[0]


def _moving_floats(jaxpr: Any, moving: set[int]) -> Iterator[Any]:
    """The type of each array of floats that depends on the inputs whose ids are in `moving`."""
    yield from (variable.aval for variable in jaxpr.invars if id(variable) in moving)
    for equation in jaxpr.eqns:
        if moving.isdisjoint(map(id, equation.invars)):
            continue
        for variable in equation.outvars:
            if jnp.issubdtype(getattr(variable.aval, "dtype", int), jnp.inexact):
                moving.add(id(variable))
                yield variable.aval
        for inner in _inner_jaxprs(tuple(equation.params.values())):
            # A call, a loop and a branch each pass their last operands on to what they run.
            pairs = zip(reversed(inner.invars), reversed(equation.invars), strict=False)
            yield from _moving_floats(inner, {id(new) for new, old in pairs if id(old) in moving})


def _steps(jaxpr: Any) -> Iterator[Any]:
    """Each equation, with those inside calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in _inner_jaxprs(tuple(equation.params.values())):
            yield from _steps(inner)


def _multiplies_integers(equation: Any) -> bool:
    if equation.primitive.name not in ("mul", "square", "integer_pow", "dot_general"):
        return False
    return bool(jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.signedinteger))


def _inner_jaxprs(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if hasattr(value, "eqns"):
            yield getattr(value, "jaxpr", value)
        elif isinstance(value, tuple):
            yield from _inner_jaxprs(value)


def _eps(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def _as_reals(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], -1)
    return array.ravel()
