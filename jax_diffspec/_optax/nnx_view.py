"""Refusing an `nnx.Optimizer` whose view of the model would change what trains.

It hands on only a `State`. That has one path for a shared Variable, no module's class, and nothing
that the optimizer's own filter leaves out.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable

from .._declare.types import PyTree
from .._free.coordinates import Coordinates
from .._tree.parts import Parts, take_apart
from .._tree.plans import Plan
from . import nnx_optimizer
from .record import record_of

FindCoordinates = Callable[[PyTree], Coordinates]


def refuse_a_misleading_state(of_state: Coordinates, find_coordinates: FindCoordinates) -> None:
    """Checks the `State` that `init` got against the model, if an `nnx.Optimizer` is being made."""
    model = _model_of_the_caller()
    if model is None:
        return
    try:
        of_model = find_coordinates(model)
    except (TypeError, ValueError):  # The selectors were written for the `State`.
        return

    plan = of_model.parts.plan
    in_model, in_state = _treatments(of_model), _treatments(of_state)
    seen = _seen_paths(plan, of_state.parts.plan)
    for in_view, first in seen.items():
        if in_model.get(first) != in_state.get(in_view):
            raise ValueError(
                f"{in_view!r} would train otherwise through nnx.Optimizer than in the model, "
                "since that hides the other paths of a shared Variable, and what a module "
                "declares. Name it by this path in wrap_optimizer's wrt= or constraints=."
            )
    for branch in plan.branches:
        for name in branch.thawed:
            positions = of_model.parts.trained(dict(branch.fields)[name])
            _refuse_unseen({plan.leaves[position].path for position in positions}, seen)


def refuse_hidden_buffers(wanted: Parts, state: PyTree, excused: set[str]) -> None:
    """Refuses buffers of a model that are to train, but are missing from its `State`."""
    seen = _seen_paths(wanted.plan, take_apart(state, "the State").plan)
    _refuse_unseen(set(wanted.paths) - excused, seen)


def _refuse_unseen(paths: set[str], seen: dict[str, str]) -> None:
    hidden = paths.difference(seen.values())
    if hidden:
        raise ValueError(
            f"{min(hidden)!r} is to train, but the wrt= of the nnx.Optimizer leaves it out. Widen "
            "that filter; before transfer_state, assign the wider one to optimizer.wrt."
        )


def _model_of_the_caller() -> PyTree:
    """The argument `model` of the `nnx.Optimizer` whose constructor is running, or else `None`."""
    frame = inspect.currentframe()
    while frame is not None:
        is_a_constructor = frame.f_code.co_name == "__init__" and "model" in frame.f_locals
        if is_a_constructor and nnx_optimizer.is_optimizer(frame.f_locals.get("self")):
            return frame.f_locals["model"]
        frame = frame.f_back
    return None


def _seen_paths(model: Plan, state: Plan) -> dict[str, str]:
    """For each path of the `State` that is in the model, the model's first path to that leaf."""
    leaves = model.leaves
    first = {leaf.path: leaves[model.first_position(at)].path for at, leaf in enumerate(leaves)}
    return {leaf.path: first[leaf.path] for leaf in state.leaves if leaf.path in first}


def _treatments(coordinates: Coordinates) -> dict[str, Hashable]:
    """For each buffer that trains, what tells its entries and its set from others."""
    record = record_of(coordinates)
    entries, sets = dict(record.entries), dict(record.sets or ())
    return {path: (entries.get(path), sets.get(path, "")) for path in coordinates.parts.paths}
