"""Which optimizers can take on other parameters in the middle of a run.

A newcomer's state starts afresh while the step count goes on. Most optimizers bear that. But
`acprop` divides by a moment that only its very first step leaves out, and would jump by 1e14.
`dog` and its like learn one step size from how far all the parameters have moved. No rule tells
these from the others, so this file lists what a test has shown to be safe.
"""

from __future__ import annotations

import itertools
from typing import Any

import jax

from .._declare.types import PyTree
from .transformations import WRAPPERS, Transformation, transformations_in

# The functions of optax and of its contrib that make a transformation with a state.
# `tests/optimizers/test_known_optimizers.py` unfreezes a buffer under each, after a long run.
_SAFE = """
    add_decayed_weights add_noise apply_every differentially_private_aggregate ema momo momo_adam
    reduce_on_plateau scale_by_adadelta scale_by_adam scale_by_adamax scale_by_adan
    scale_by_ademamix scale_by_amsgrad scale_by_backtracking_linesearch scale_by_belief
    scale_by_cocob scale_by_lbfgs scale_by_lion
    scale_by_muon scale_by_novograd scale_by_optimistic_gradient scale_by_radam scale_by_rms
    scale_by_rprop scale_by_rss scale_by_schedule scale_by_simplified_ademamix scale_by_sm3
    scale_by_sophia scale_by_stddev scale_by_yogi scale_by_zoom_linesearch trace zero_nans
"""
KNOWN = WRAPPERS.union(_SAFE.split())
_ADAFACTOR = "scale_by_factored_rms", "clip_by_block_rms"


def refuse_unless_known(optimizer: Any, free_tree: PyTree, path: str | None) -> None:
    """Refuses an optimizer with a part that has a state, and is not known to be safe.

    `free_tree` has the shapes of what it trains, and `path` is that of a buffer which has changed.
    """
    parts = [part for part in transformations_in(optimizer) if _name(part) not in WRAPPERS]
    for part, following in itertools.zip_longest(parts, parts[1:]):
        # Adafactor's moment decays ever more slowly, so a newcomer needs the clip that follows it.
        is_adafactor = (_name(part), _name(following)) == _ADAFACTOR
        if _name(part) in KNOWN or is_adafactor:
            continue
        if _has_a_state(part, free_tree):
            target = "other parameters" if path is None else repr(path)
            raise ValueError(
                f"the state cannot be transferred to {target}: {part.name} is not known to bear a "
                "change of parameters in the middle of a run, and its next step might be far too "
                "large. Call optimizer.init for the new parameters, and start the state afresh."
            )


def _name(part: Transformation | None) -> str | None:
    """The name of a part that optax made."""
    return part.name if part is not None and part.is_from_optax else None


def _has_a_state(part: Transformation, free_tree: PyTree) -> bool:
    return bool(jax.tree.leaves(jax.eval_shape(part.init, free_tree)))
