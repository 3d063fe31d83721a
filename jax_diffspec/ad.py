"""The public transforms: JAX's own, applied to the tangent buffers alone.

Each function here states its options and hands over. `_ad/call.py` does the work of `grad` and of
the Jacobians, and `_ad/linear.py` that of `jvp`, `vjp` and `linearize`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp

from ._ad import linear
from ._ad.call import FLOATS, JAX_TYPES, NUMBERS, Argnums, Mode, transform_of
from ._declare.types import DType, PyTree, Selector
from ._rows.gradient import transform_by_rows

P = ParamSpec("P")
T = TypeVar("T")
Aux = TypeVar("Aux")


@overload
def grad(
    fun: Callable[P, tuple[PyTree, Aux]],
    argnums: Argnums = 0,
    *,
    has_aux: Literal[True],
    holomorphic: bool = False,
    allow_int: bool = False,
    keep_structure: bool = False,
    wrt: Selector | None = None,
    rows: Selector | None = None,
) -> Callable[P, tuple[PyTree, Aux]]: ...
@overload
def grad(
    fun: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Hashable] = (),
    *,
    keep_structure: bool = False,
    wrt: Selector | None = None,
    rows: Selector | None = None,
    **options: Any,
) -> Callable[P, PyTree]: ...
def grad(
    fun: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Hashable] = (),
    *,
    keep_structure: bool = False,
    wrt: Selector | None = None,
    rows: Selector | None = None,
    **options: Any,
) -> Callable[P, PyTree]:
    """`jax.grad`, with respect to tangent buffers only.

    Args:
        fun: a function with a scalar result.
        argnums: the argument, or arguments, to differentiate.
        has_aux: whether `fun` returns `(output, aux)`. The aux may hold anything.
        holomorphic: as in JAX.
        allow_int: as in JAX. Integers beside floats need no such option.
        reduce_axes: as in JAX.
        keep_structure: whether the gradient holds the primal's structure buffers, so that a
            sparse one can be used as a matrix. Step with `apply_updates` then.
        wrt: narrows the call to some tangent buffers: one path or several, such as
            `"layers.*.weight"`, or a prefix tree of bools.
        rows: chooses tables, as `wrt` does, whose derivatives are to be `Rows`. The function may
            only look them up along their first axis.
        options: passed on to JAX.

    Returns:
        A function with the arguments of `fun` that gives the gradient, or `(gradient, aux)`. The
        gradient has the argument's classes, with `NoTangent` for all but the tangent buffers.

    Examples:
        >>> g = jds.grad(lambda p: p["w"] ** p["power"])({"w": 3.0, "power": 2})
        >>> print(g["w"], g["power"])
        6.0 NoTangent
    """
    mode = Mode(inputs=JAX_TYPES if allow_int else FLOATS)
    options |= {"holomorphic": holomorphic, "allow_int": allow_int, "reduce_axes": reduce_axes}
    if rows is not None:
        return transform_by_rows(
            rows, jax.grad, mode, fun, argnums, has_aux, keep_structure, wrt, options
        )
    return transform_of(jax.grad, mode, fun, argnums, has_aux, keep_structure, wrt, options)


@overload
def value_and_grad(
    fun: Callable[P, tuple[PyTree, Aux]],
    argnums: Argnums = 0,
    *,
    has_aux: Literal[True],
    holomorphic: bool = False,
    allow_int: bool = False,
    keep_structure: bool = False,
    wrt: Selector | None = None,
    rows: Selector | None = None,
) -> Callable[P, tuple[tuple[jax.Array, Aux], PyTree]]: ...
@overload
def value_and_grad(
    fun: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Hashable] = (),
    *,
    keep_structure: bool = False,
    wrt: Selector | None = None,
    rows: Selector | None = None,
    **options: Any,
) -> Callable[P, tuple[PyTree, PyTree]]: ...
def value_and_grad(
    fun: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Hashable] = (),
    *,
    keep_structure: bool = False,
    wrt: Selector | None = None,
    rows: Selector | None = None,
    **options: Any,
) -> Callable[P, tuple[PyTree, PyTree]]:
    """`jax.value_and_grad`, with respect to tangent buffers only.

    Args:
        fun: a function with a scalar result.
        argnums: as for `grad`.
        has_aux: as for `grad`.
        holomorphic: as in JAX.
        allow_int: as in JAX.
        reduce_axes: as in JAX.
        keep_structure: as for `grad`.
        wrt: as for `grad`.
        rows: as for `grad`.
        options: passed on to JAX.

    Returns:
        A function that gives `(value, gradient)`, or `((value, aux), gradient)`.

    Examples:
        >>> value, g = jds.value_and_grad(lambda p: p["w"] ** p["power"])({"w": 3.0, "power": 2})
        >>> print(value, g["w"])
        9.0 6.0
    """
    mode = Mode(inputs=JAX_TYPES if allow_int else FLOATS)
    options |= {"holomorphic": holomorphic, "allow_int": allow_int, "reduce_axes": reduce_axes}
    if rows is not None:
        return transform_by_rows(
            rows, jax.value_and_grad, mode, fun, argnums, has_aux, keep_structure, wrt, options
        )
    return transform_of(
        jax.value_and_grad, mode, fun, argnums, has_aux, keep_structure, wrt, options
    )


def jacfwd(
    fun: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    keep_structure: bool = False,
    wrt: Selector | None = None,
    **options: Any,
) -> Callable[P, PyTree]:
    """`jax.jacfwd`: the Jacobian in forward mode, with respect to tangent buffers only.

    Args:
        fun: a function from trees to a tree.
        argnums: as for `grad`.
        has_aux: as for `grad`.
        holomorphic: as in JAX.
        keep_structure: as for `grad`.
        wrt: as for `grad`.
        options: passed on to JAX.

    Returns:
        A function that gives the Jacobian, with the output's tree outside and the input's inside.
        Each input block has the output's axes leading, as if stacked by `vmap`.

    Examples:
        >>> J = jds.jacfwd(lambda p: {"y": p["w"] * jnp.arange(p["n"])})({"w": 2.0, "n": 3})
        >>> print(J["y"]["w"], J["y"]["n"])
        [0. 1. 2.] NoTangent
    """
    mode = Mode(inputs=FLOATS, outputs=NUMBERS, filler_dtype=_filler_dtype(holomorphic))
    options |= {"holomorphic": holomorphic}
    return transform_of(jax.jacfwd, mode, fun, argnums, has_aux, keep_structure, wrt, options)


def jacrev(
    fun: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    keep_structure: bool = False,
    wrt: Selector | None = None,
    **options: Any,
) -> Callable[P, PyTree]:
    """`jax.jacrev`: the Jacobian in reverse mode. `jacobian` is another name for it.

    Args:
        fun: a function from trees to a tree.
        argnums: as for `grad`.
        has_aux: as for `grad`.
        holomorphic: as in JAX.
        allow_int: as in JAX.
        keep_structure: as for `grad`.
        wrt: as for `grad`.
        options: passed on to JAX.

    Returns:
        A function that gives the Jacobian, in the form that `jacfwd` gives.

    Examples:
        >>> print(jds.jacrev(lambda p: p["w"] * jnp.arange(p["n"]))({"w": 2.0, "n": 3})["w"])
        [0. 1. 2.]
    """
    inputs = JAX_TYPES if allow_int else FLOATS
    mode = Mode(inputs=inputs, outputs=FLOATS, filler_dtype=_filler_dtype(holomorphic))
    options |= {"holomorphic": holomorphic, "allow_int": allow_int}
    return transform_of(jax.jacrev, mode, fun, argnums, has_aux, keep_structure, wrt, options)


jacobian = jacrev


def hessian(
    fun: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    keep_structure: bool = False,
    wrt: Selector | None = None,
    **options: Any,
) -> Callable[P, PyTree]:
    """`jax.hessian`, with respect to tangent buffers only.

    Args:
        fun: a function from trees to a tree.
        argnums: as for `grad`.
        has_aux: as for `grad`.
        holomorphic: as in JAX.
        keep_structure: as for `grad`.
        wrt: as for `grad`.
        options: passed on to JAX.

    Returns:
        A function that gives the Hessian, in which the input's tree is nested in itself. For a
        sparse matrix, `H.data.data` is `(nse, nse)`.

    Examples:
        >>> print(jds.hessian(lambda p: p["w"] ** p["power"])({"w": 2.0, "power": 3})["w"]["w"])
        12.0
    """
    mode = Mode(inputs=FLOATS, outputs=FLOATS, order=2, filler_dtype=_filler_dtype(holomorphic))
    options |= {"holomorphic": holomorphic}
    return transform_of(jax.hessian, mode, fun, argnums, has_aux, keep_structure, wrt, options)


@overload
def jvp(
    fun: Callable[..., T],
    primals: Sequence[PyTree],
    tangents: Sequence[PyTree],
    has_aux: Literal[False] = False,
    *,
    keep_structure: bool = False,
    **options: Any,
) -> tuple[T, PyTree]: ...
@overload
def jvp(
    fun: Callable[..., tuple[T, Aux]],
    primals: Sequence[PyTree],
    tangents: Sequence[PyTree],
    has_aux: Literal[True],
    *,
    keep_structure: bool = False,
    **options: Any,
) -> tuple[T, PyTree, Aux]: ...
def jvp(
    fun: Callable[..., PyTree],
    primals: Sequence[PyTree],
    tangents: Sequence[PyTree],
    has_aux: bool = False,
    *,
    keep_structure: bool = False,
    **options: Any,
) -> tuple[PyTree, ...]:
    """`jax.jvp`, along tangent buffers only.

    Args:
        fun: a function from trees to a tree.
        primals: its arguments.
        tangents: one for each, in the form of a gradient. `NoTangent` in a tangent's place means
            zero. Structure may be `NoTangent`, `None`, `float0` or the primal's buffer, and
            constants are not read. An array for a frozen buffer is an error, unless the tangent
            has that mark too.
        has_aux: whether `fun` returns `(output, aux)`.
        keep_structure: as for `grad`.
        options: passed on to JAX.

    Returns:
        The output and its tangent, and the aux if there is one.

    Examples:
        >>> p = {"w": 3.0, "power": 2}
        >>> print(*jds.jvp(lambda p: p["w"] ** p["power"], (p,), ({"w": 1.0, "power": None},)))
        9.0 6.0
    """
    are_sequences = isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)
    if not callable(fun) or not are_sequences:
        return jax.jvp(fun, primals, tangents)  # raises JAX's own error
    return linear.jvp(fun, primals, tangents, has_aux, keep_structure, options)


@overload
def vjp(
    fun: Callable[..., T],
    *primals: PyTree,
    has_aux: Literal[False] = False,
    keep_structure: bool = False,
    **options: Any,
) -> tuple[T, Callable[..., PyTree]]: ...
@overload
def vjp(
    fun: Callable[..., tuple[T, Aux]],
    *primals: PyTree,
    has_aux: Literal[True],
    keep_structure: bool = False,
    **options: Any,
) -> tuple[T, Callable[..., PyTree], Aux]: ...
def vjp(
    fun: Callable[..., PyTree],
    *primals: PyTree,
    has_aux: bool = False,
    keep_structure: bool = False,
    **options: Any,
) -> tuple[PyTree, ...]:
    """`jax.vjp`, with respect to tangent buffers only.

    Args:
        fun: a function from trees to a tree.
        primals: its arguments.
        has_aux: whether `fun` returns `(output, aux)`.
        keep_structure: as for `grad`.
        options: passed on to JAX.

    Returns:
        The output, the pullback, and the aux if there is one. The pullback is a pytree. It takes a
        cotangent in any form that `jvp` takes a tangent, and gives one for each primal.

    Examples:
        >>> y, pullback = jds.vjp(lambda p: p["f"](p["w"]), {"f": jnp.square, "w": 3.0})
        >>> print(y, pullback(1.0)[0]["w"])
        9.0 6.0
    """
    return linear.linearized(jax.vjp, fun, primals, has_aux, keep_structure, options)


@overload
def linearize(
    fun: Callable[..., T],
    *primals: PyTree,
    has_aux: Literal[False] = False,
    keep_structure: bool = False,
    **options: Any,
) -> tuple[T, Callable[..., PyTree]]: ...
@overload
def linearize(
    fun: Callable[..., tuple[T, Aux]],
    *primals: PyTree,
    has_aux: Literal[True],
    keep_structure: bool = False,
    **options: Any,
) -> tuple[T, Callable[..., PyTree], Aux]: ...
def linearize(
    fun: Callable[..., PyTree],
    *primals: PyTree,
    has_aux: bool = False,
    keep_structure: bool = False,
    **options: Any,
) -> tuple[PyTree, ...]:
    """`jax.linearize`, along tangent buffers only.

    Args:
        fun: a function from trees to a tree.
        primals: its arguments.
        has_aux: whether `fun` returns `(output, aux)`.
        keep_structure: as for `grad`.
        options: passed on to JAX.

    Returns:
        The output, a linear function of tangents as `jvp` takes them, and the aux if there is one.

    Examples:
        >>> y, slope = jds.linearize(lambda p: p["f"](p["w"]), {"f": jnp.square, "w": 3.0})
        >>> print(slope({"f": None, "w": 0.5}))
        3.0
    """
    return linear.linearized(jax.linearize, fun, primals, has_aux, keep_structure, options)


def _filler_dtype(holomorphic: bool) -> DType:
    """A dtype that JAX's Jacobians accept, for the empty array of a tree with no buffer."""
    dtype: DType = jnp.complex64 if holomorphic else jnp.float32
    return dtype
