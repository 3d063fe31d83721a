"""The lines of a printed fit."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds

from ._types import Unravel

_STRONG = 0.8  # the least correlation that is shown
_MAX_LISTED = 10


class Row(NamedTuple):
    name: str
    value: float
    error: float | None  # none for what was held fixed
    note: str


def fitted_rows(entries: Any, covariance: np.ndarray, notes: dict[str, str]) -> list[Row]:
    columns = zip(entries.names, entries.values, np.sqrt(covariance.diagonal()), strict=True)
    return [Row(name, value, error, notes.get(name, "")) for name, value, error in columns]


def bounds_notes(unravel: Unravel, vector: np.ndarray, entries: Any) -> dict[str, str]:
    """For each entry of the vector, by name, its bounds and whether it is at one."""
    values = dict(zip(entries.names, entries.values, strict=True))
    notes = {}
    for name, coordinate, low, high in zip(unravel.names, vector, *unravel.bounds, strict=True):
        # The bound of a gap between ordered entries is not one of the value that is shown.
        words = [_bounds(low, high)] if values.get(name) == coordinate else []
        if coordinate in (low, high):
            words.append("at the bound")
        notes[name] = ", ".join(words)
    return notes


def what_is_fixed(explanation: jds.Explanation, params: Any) -> tuple[list[Row], list[str]]:
    """A row for each scalar that was held fixed, and a line that names the fixed arrays."""
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(params)
    }
    rows, arrays = [], []
    for row in explanation:
        if row.role != "constant" or row.dtype is None or not jnp.issubdtype(row.dtype, jnp.number):
            continue
        if row.shape == () and row.path in leaves:
            rows += rows_of(row.path, np.asarray(leaves[row.path]), None, "fixed")
        else:
            arrays.append(row.path)
    if len(arrays) > _MAX_LISTED:
        arrays[_MAX_LISTED:] = [f"and {len(arrays) - _MAX_LISTED:,} more"]
    return rows, [f"fixed arrays: {', '.join(arrays)}"] if arrays else []


def rows_of(path: str, values: np.ndarray, errors: np.ndarray | None, note: str) -> list[Row]:
    """A row for each real number in a buffer."""
    parts: Any = {".real": np.real, ".imag": np.imag} if np.iscomplexobj(values) else {"": np.real}
    rows = []
    for index in np.ndindex(values.shape):
        for ending, part in parts.items():
            error = None if errors is None else part(errors[index])
            rows.append(Row(f"{path}{list(index) or ''}{ending}", part(values[index]), error, note))
    return rows


def table(rows: list[Row]) -> list[str]:
    cells = [("name", "value", "error", "note"), *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rule = "  ".join("-" * width for width in widths)
    lines = [
        f"{name:{widths[0]}}  {value:>{widths[1]}}  {error:>{widths[2]}}  {note}".rstrip()
        for name, value, error, note in cells
    ]
    return [lines[0], rule, *lines[1:]]


def correlations(names: list[str], covariance: np.ndarray) -> list[str]:
    errors = np.sqrt(covariance.diagonal())
    units = np.where(errors > 0, errors, 1)
    matrix = np.triu(covariance, 1) / units[:, None] / units[None, :]
    pairs = sorted(np.argwhere(abs(matrix) >= _STRONG), key=lambda pair: -abs(matrix[tuple(pair)]))
    lines = [f"  {matrix[i, j]:+.3f}  {names[i]}, {names[j]}" for i, j in pairs[:_MAX_LISTED]]
    if len(pairs) > _MAX_LISTED:
        lines.append(f"  and {len(pairs) - _MAX_LISTED:,} more")
    return ["strong correlations:", *lines] if lines else []


def _bounds(low: float, high: float) -> str:
    if np.isfinite(low) and np.isfinite(high):
        return f"from {low:g} to {high:g}"
    if np.isfinite(low):
        return f">= {low:g}"
    return f"<= {high:g}" if np.isfinite(high) else ""


def _cells(row: Row) -> tuple[str, str, str, str]:
    """The error has two digits, and the value is shown to the same place."""
    if row.error is None:
        return row.name, f"{row.value:.7g}", "", row.note
    if not math.isfinite(row.error):
        note = ", ".join(filter(None, [row.note, "not determined"]))
        return row.name, f"{row.value:.6g}", f"{row.error}", note
    if not row.error or not row.value:
        return row.name, f"{row.value:.6g}", _digits(row.error, 2), row.note
    digits = (
        math.floor(math.log10(abs(row.value)))
        - math.floor(math.log10(float(f"{row.error:.2g}")))
        + 2
    )
    return row.name, _digits(row.value, min(max(digits, 1), 12)), _digits(row.error, 2), row.note


def _digits(number: float, count: int) -> str:
    if 10**count <= abs(number) < 1e6:
        return f"{number:.0f}"
    return f"{number:#.{count}g}".replace(".e", "e").removesuffix(".")
