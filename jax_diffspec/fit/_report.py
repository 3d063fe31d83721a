"""The lines of a printed fit."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

_STRONG, _MAX_PAIRS = 0.8, 10


class Row(NamedTuple):
    name: str
    value: float
    error: float
    note: str


def fitted_rows(entries: Any, covariance: np.ndarray, unravel: Any, at_bound: Any) -> list[Row]:
    notes = dict(zip(unravel.names, map(_bounds, *unravel.bounds, at_bound), strict=True))
    columns = zip(entries.names, entries.values, np.sqrt(covariance.diagonal()), strict=True)
    return [Row(name, value, error, notes.get(name, "")) for name, value, error in columns]


def tied_rows(path: str, values: np.ndarray, errors: Any, note: str) -> list[Row]:
    parts: Any = {".real": np.real, ".imag": np.imag} if np.iscomplexobj(values) else {"": np.real}
    return [
        Row(f"{path}{list(index) or ''}{end}", part(values[index]), part(errors[index]), note)
        for index in np.ndindex(values.shape)
        for end, part in parts.items()
    ]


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
    lines = [f"  {matrix[i, j]:+.3f}  {names[i]}, {names[j]}" for i, j in pairs[:_MAX_PAIRS]]
    if len(pairs) > _MAX_PAIRS:
        lines.append(f"  and {len(pairs) - _MAX_PAIRS:,} more")
    return ["strong correlations:", *lines] if lines else []


def _bounds(low: float, high: float, is_at_one: bool) -> str:
    if np.isfinite(low) and np.isfinite(high):
        text = f"from {low:g} to {high:g}"
    else:
        text = f">= {low:g}" if np.isfinite(low) else f"<= {high:g}" if np.isfinite(high) else ""
    return f"{text}, at the bound" if is_at_one else text


def _cells(row: Row) -> tuple[str, str, str, str]:
    """The error has two digits, and the value is shown to the same place."""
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
