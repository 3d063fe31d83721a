"""Looking inside an optimizer for the transformations that it is made of.

A state does not show them: `acprop` has the class of `adabelief`'s, and `adopt` that of `adam`'s.
But each is a pair of closures, whose names tell which function of optax made them, and whose cells
hold the transformations inside. One that is not recognised is never opened.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

# For each function that wraps other transformations, the variables that hold those.
_INSIDE = {
    "apply_if_finite": ["inner"],
    "conditionally_mask": ["inner"],
    "conditionally_transform": ["inner"],
    "lookahead": ["fast_optimizer"],
    "masked": ["inner"],
    "sam": ["optimizer", "adv_optimizer"],
    "schedule_free": ["base_optimizer"],
    "with_extra_args_support": ["tx"],
}
WRAPPERS = frozenset(
    [*_INSIDE, "MultiSteps", "chain", "inject_hyperparams", "named_chain", "partition"]
)


class Transformation(NamedTuple):
    init: Callable[..., Any]
    update: Callable[..., Any]

    @property
    def name(self) -> str:
        """The name of the function or the class in which `update` was written."""
        # The code is read, since `functools.wraps` gives a function the name of another.
        code = getattr(self.update, "__code__", None)
        return str(code.co_qualname).partition(".")[0] if code else repr(self.update)

    @property
    def is_from_optax(self) -> bool:
        namespace = getattr(self.update, "__globals__", {})
        return str(namespace.get("__name__")).startswith("optax.")

    @property
    def variables(self) -> dict[str, Any]:
        """What its two functions close over, by name."""
        return _closure(self.init) | _closure(self.update)


def transformations_in(optimizer: Any) -> Iterator[Transformation]:
    """The optimizer itself, and all that optax's wrappers hold inside it."""
    transformation = Transformation(optimizer.init, optimizer.update)
    yield transformation
    if transformation.is_from_optax and transformation.name in WRAPPERS:
        for inner in _directly_inside(transformation):
            yield from transformations_in(inner)


def _directly_inside(wrapper: Transformation) -> list[Any]:
    variables = wrapper.variables
    match wrapper.name:
        case "chain":
            return list(map(Transformation, variables["init_fns"], variables["update_fns"]))
        case "named_chain":
            return [inner for _, inner in variables["transforms"]]
        case "partition":
            return list(variables["transforms"].values())
        case "MultiSteps":
            return [wrapper.update.__self__._opt]  # type: ignore[attr-defined]
        case "inject_hyperparams":
            # It makes its optimizer anew at each step, with an array for each number or schedule.
            numbers = variables["numeric_hps"] | dict.fromkeys(variables["sched_hps"], 1.0)
            arrays = {name: jnp.asarray(number) for name, number in numbers.items()}
            return [variables["inner_factory"](**variables["other_hps"], **arrays)]
    return [variables[name] for name in _INSIDE[wrapper.name]]


def _closure(function: Callable[..., Any]) -> dict[str, Any]:
    cells = getattr(function, "__closure__", None)
    if not cells:
        return {}
    contents = [cell.cell_contents for cell in cells]
    return dict(zip(function.__code__.co_freevars, contents, strict=True))
