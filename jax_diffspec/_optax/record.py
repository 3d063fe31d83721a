"""What a state records of the coordinates that it was made in.

A record sits in a treedef, which `jit` compares at each call and `pickle` stores. So it is compared
by short texts, and holds no object of the user's.
"""

from __future__ import annotations

import hashlib
from typing import Any

import jax
import numpy as np

from .._constraints import numpyro
from .._constraints.base import Constraint, options_of
from .._constraints.bounds import Between
from .._constraints.matrices import SquareOrthogonal
from .._declare.leaf_kinds import Kind, is_tracer, kind_of, shape_of
from .._free.coordinates import Coordinates
from .stamps import Stamp


def record_of(coordinates: Coordinates, held: tuple[str, ...] | None = None) -> Stamp:
    """The stamp of a state in these coordinates. `held` is `Stamp.held`."""
    paths = coordinates.parts.paths
    sets = []
    details = {}
    for number, only in coordinates.constrained.items():
        bounds = None
        if only.constraint is not None:
            digest = digest_of(only.constraint)
            sets.append((paths[number], digest))
            if digest is not None and type(only.constraint) is Between:
                bounds = only.constraint
        # This shares the optimizer's own mask and bounds, and copies neither.
        details[paths[number]] = only.within(bounds)
    return Stamp(entries_of(coordinates), groups_of(coordinates), held, True, tuple(sets), details)


def entries_of(coordinates: Coordinates) -> tuple[tuple[str, str], ...]:
    """For each `only`, the buffer's path and a checksum of the entries."""
    paths = coordinates.parts.paths
    entries = []
    for number, only in coordinates.constrained.items():
        if only.picks_entries:
            checksum = only.checksum(shape_of(coordinates.buffer(number)))
            entries.append((paths[number], checksum))
    return tuple(entries)


def groups_of(coordinates: Coordinates) -> tuple[tuple[str, ...], ...]:
    """For each `shared`, the paths of its buffers."""
    leaves = coordinates.parts.plan.leaves
    groups: dict[int, list[str]] = {}
    for position, first in coordinates.ties.copies:
        group = groups.setdefault(first, [leaves[first].path])
        group.append(leaves[position].path)
    return tuple(map(tuple, groups.values()))


def digest_of(constraint: Constraint) -> str | None:
    """A text that is equal for equal sets, in any process.

    It is `None` if an attribute of the set is traced, or is no plain data, as a function is not.
    """
    text = _text(constraint)
    return None if text is None else _digest(text.encode())


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return repr(value)
    if isinstance(value, SquareOrthogonal):
        return "square orthogonal"  # its determinant comes from the buffer's value
    if isinstance(value, Constraint) or numpyro.is_theirs(value):
        return _text([type(value).__module__, type(value).__qualname__, options_of(value)])
    if isinstance(value, dict):
        return _text(sorted(value.items(), key=lambda item: repr(item[0])))
    if isinstance(value, list | tuple):
        texts = [_text(item) for item in value]
        return None if None in texts else repr(texts)
    if is_tracer(value) or kind_of(value) not in (Kind.FLOAT, Kind.INTEGER):
        return None
    array = np.asarray(jax.device_get(value))
    return f"{array.dtype}{array.shape}{_digest(array.tobytes())}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
