"""The interface through which tangent spaces and other libraries say what is special in a node."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from .specs import Spec, TangentSpace


class StandIn(Protocol):
    """A tree that is differentiated in the place of a node, whose own leaves are then constant."""

    why_tangent: str  # what `explain` says of its leaves
    why_constant: str  # and of the node's own

    def zero(self, node: Any, place: Callable[[], str]) -> Any:
        """The tree at which the node stays as it is. `place()` names the node in an error."""

    def refusal(self, zero: Any, place: str) -> Exception:
        """The error for a tree that has no float, or that needs a stand-in itself."""

    def perturb(self, node: Any, tangent: Any, path: str) -> Any:
        """The node, as a differentiable function of the tree."""

    def retract(self, node: Any, tangent: Any, path: str) -> Any:
        """The node after an update."""


class NodeKind:
    """Answers for some classes. The defaults leave a class as it is."""

    def spec(self, cls: type) -> Spec | None:
        """The declaration that a class comes with."""
        return None

    def form_type(self, cls: type) -> Any:
        """A subclass of `OwnForm`, for a class that must be rebuilt in its own way."""
        return None

    def keeps_identity(self, cls: type) -> bool:
        """Whether one instance in two places is one thing, which must be built only once."""
        return False

    def holds_python_numbers_fixed(self, cls: type) -> bool:
        return False

    def stand_in(self, cls: type, spec: Spec | TangentSpace) -> StandIn | None:
        return None


NODE_KINDS: list[NodeKind] = []  # the package fills it when it is imported


def ask(question: Callable[[NodeKind], Any]) -> Any:
    """The answer of the first kind that has one, or `None`."""
    return next(filter(None, map(question, NODE_KINDS)), None)
