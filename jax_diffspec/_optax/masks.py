"""Explaining the failure of an optimizer whose mask or labels were made for other parameters."""

from __future__ import annotations

from typing import Any

import jax

from .._declare.types import PyTree
from .optax_facts import names
from .transformations import transformations_in

AS_A_FUNCTION = "Through nnx.Optimizer, give a function: lambda p: jax_diffspec.mask(p, ...)."
_VARIABLES = {"masked": ("mask", "mask"), "partition": ("param_labels", "tree of labels")}


def refuse_unfit_masks(optimizer: Any, free_tree: PyTree) -> None:
    """Refuses a mask or labels that leave out a buffer of the free tree."""
    for part in transformations_in(optimizer):
        if not part.is_from_optax or part.name not in _VARIABLES:
            continue
        variable, what = _VARIABLES[part.name]
        mask = part.variables[variable]
        if all(map(callable, jax.tree.leaves(mask))) and callable(mask):
            mask = mask(free_tree)
        # One leaf of a mask may stand for a whole subtree.
        covered = {names(path) for path, _ in jax.tree.leaves_with_path(mask)}
        for path, _ in jax.tree.leaves_with_path(free_tree):
            name = names(path)
            if not any(name[:length] in covered for length in range(len(name) + 1)):
                raise ValueError(
                    f"the optimizer's {what} has nothing for {'.'.join(name)!r}, which trains. If "
                    "it was made while that buffer was frozen, make it again with "
                    f"jax_diffspec.mask(params, ...), in a new optimizer. {AS_A_FUNCTION}"
                )
