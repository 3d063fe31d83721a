"""The form of a tree that was taken apart: its nodes, and the role of each leaf."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator

from .._classes.specs import Spec, TangentSpace
from .forms import Level
from .leaves import Kind


class Role(enum.Enum):
    TANGENT = "tangent"
    STRUCTURE = "structure"
    CONSTANT = "constant"


@dataclasses.dataclass(slots=True, eq=False)
class Leaf:
    path: str
    span: range  # the positions, in the list of leaves, of the leaves under a node
    role: Role
    why: str
    kind: Kind
    refusal: str | None = None  # raised unless `wrt` leaves the leaf out


@dataclasses.dataclass(slots=True, eq=False)
class Branch:
    path: str
    span: range
    role: Role  # tangent where the node's own declaration, or its leaves' types, decide
    level: Level
    children: list[Node]
    spec: Spec | None


@dataclasses.dataclass(slots=True, eq=False)
class Chart:
    """An instance of a class with a tangent space, and the zero tangent that stands in for it."""

    path: str
    span: range
    space: TangentSpace
    point: Branch
    tangent: Leaf | Branch


Node = Leaf | Branch | Chart


@dataclasses.dataclass(eq=False)
class Skeleton:
    """It holds no buffer, so it can outlive the trace in which it was made."""

    label: str  # what errors call the tree
    root: Node
    slots: list[Leaf]
    charts: list[Chart]
    plain: bool  # no registered class and no NoTangent: JAX's rules may apply

    def positions(self, role: Role = Role.TANGENT, under: Node | None = None) -> list[int]:
        return [i for i in (under or self.root).span if self.slots[i].role is role]

    def nodes(self) -> Iterator[Node]:
        """Every node, parents first."""
        pending = [self.root]
        while pending:
            node = pending.pop()
            yield node
            if isinstance(node, Branch):
                pending.extend(reversed(node.children))
            elif isinstance(node, Chart):
                pending += [node.tangent, node.point]
