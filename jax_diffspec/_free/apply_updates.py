"""Moving parameters by an update, and the zero update that a sum of gradients starts from."""

from __future__ import annotations

from typing import Literal, TypeVar

import jax
import jax.numpy as jnp

from .._constraints.checks import kept_inside
from .._declare import errors
from .._declare.leaf_kinds import dtype_of, is_complex, is_tracer
from .._declare.no_tangent import NoTangent
from .._declare.types import AnyLeaf, Buffer, Constraints, PyTree, Selector
from .._jax_tools.varying import zeros_like
from .._tree.read_tangent import read
from .._tree.training import all_tangents, parameters
from .assignment import assign

T = TypeVar("T")


def apply_updates(
    params: T, updates: PyTree, *, constraints: Constraints | Literal[False] | None = None
) -> T:
    """Moves each tangent buffer by its update, or retracts where its class has a tangent space.

    It never projects onto a constraint. An update that breaks a field's is an error, or under `jit`
    gives NaN.

    Args:
        params: the parameters.
        updates: a tree in the form of their gradient.
        constraints: as for `wrap_optimizer`. Give them here too if they override a field's.

    Returns:
        The moved parameters, in their own dtypes. Every other buffer, and any whose update is
        `NoTangent`, is the same object as before.

    Examples:
        >>> params = jds.apply_updates({"steps": 3, "w": 1.0}, {"steps": jds.NoTangent, "w": 0.5})
        >>> print(params["steps"], params["w"])
        3 1.5
    """
    parts = all_tangents(params, "params")
    steps = read(parts, updates, "the update")
    moved: list[Buffer] = []
    for path, buffer, step in zip(parts.paths, parts.buffers, steps, strict=True):
        if step is NoTangent:
            moved.append(NoTangent)
        else:
            moved.append(_added(buffer, step, path))

    constrained, _ = assign(parts, constraints)
    if constrained:
        for number, position in enumerate(parts.chosen):
            if position in constrained and moved[number] is not NoTangent:
                only = constrained[position]
                before = parts.leaves[position]
                moved[number] = kept_inside(only, before, moved[number], parts.place(position))
    new_params: T = parts.moved(moved)
    return new_params


def _added(buffer: Buffer, step: Buffer, path: str) -> Buffer:
    """`buffer + step`, in the dtype of the buffer."""
    if is_complex(step) and not is_complex(buffer):
        raise TypeError(
            f"{errors.place('the update', path)} is complex, but the parameter is real. "
            "Take its real part, or make the parameter complex."
        )
    with jax.numpy_dtype_promotion("standard"):
        return (jnp.asarray(buffer) + step).astype(dtype_of(buffer))


def zero_tangent(
    params: PyTree, *, keep_structure: bool = False, wrt: Selector | None = None
) -> PyTree:
    """A zero derivative, to start a sum of gradients from.

    Args:
        params: the parameters.
        keep_structure: as for `grad`.
        wrt: as for `grad`.

    Returns:
        Zeros, with the treedef of a gradient with respect to `params`. They share no array with
        `params`, so they can be donated.

    Examples:
        >>> jds.zero_tangent({"steps": 3, "w": jnp.ones(2)})
        {'steps': NoTangent, 'w': Array([0., 0.], dtype=float32)}
    """
    parts = parameters(params, "params", wrt)
    zeros = [zeros_like(buffer) for buffer in parts.buffers]
    if keep_structure:
        structure = parts.choosing(parts.plan.structure)
        copies = [_own_copy(buffer) for buffer in structure.buffers]
        parts = parts.with_leaves(structure.with_buffers(copies).leaves)
    return parts.derivative(zeros, keep_structure)


def _own_copy(buffer: AnyLeaf) -> AnyLeaf:
    """A copy of a concrete JAX array, so that donating the copy does not delete the original."""
    if not isinstance(buffer, jax.Array) or is_tracer(buffer):
        return buffer
    with jax.ensure_compile_time_eval():
        return jnp.copy(buffer)
