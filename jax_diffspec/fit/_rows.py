"""Trees of arrays in which each array has a row for each fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


def rows_of(tree: T, rows: Any) -> T:
    """These rows of each array."""
    chosen: T = jax.tree.map(lambda array: array[rows], tree)
    return chosen


def with_rows(tree: T, rows: np.ndarray, others: T) -> T:
    """A copy with `others` in these rows."""

    def replaced(array: np.ndarray, new: np.ndarray) -> np.ndarray:
        array = array.copy()
        array[rows] = new
        return array

    merged: T = jax.tree.map(replaced, tree, others)
    return merged


def joined(trees: Sequence[T]) -> T:
    """The rows of one tree after those of another."""
    if len(trees) == 1:
        return trees[0]
    whole: T = jax.tree.map(lambda *pieces: np.concatenate(pieces), *trees)
    return whole


def dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The dot products along the last axis."""
    products: np.ndarray = np.einsum("...i,...i->...", left, right)
    return products


def lengths(vectors: np.ndarray) -> np.ndarray:
    """The norms along the last axis."""
    norms: np.ndarray = np.sqrt(dots(vectors, vectors))
    return norms


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each matrix times its own vector."""
    products: np.ndarray = (matrices @ vectors[..., None])[..., 0]
    return products
