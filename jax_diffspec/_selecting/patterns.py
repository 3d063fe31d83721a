"""Matching patterns such as `layers.*.weight` and `**.lora_*` against the paths of leaves."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator


@dataclasses.dataclass(eq=False, slots=True)
class PathTree:
    """Paths, by their steps. A plain pattern costs only its own length."""

    steps: dict[str, PathTree] = dataclasses.field(default_factory=dict)
    numbers: list[int] = dataclasses.field(default_factory=list)  # of the paths at or below here

    @classmethod
    def of(cls, paths: Iterable[str]) -> PathTree:
        root = cls()
        for number, path in enumerate(paths):
            node = root
            node.numbers.append(number)
            for step in _split(path):
                node = node.steps.get(step) or node.steps.setdefault(step, cls())
                node.numbers.append(number)
        return root

    def match(self, pattern: str) -> set[int]:
        """The numbers of the paths that start with this pattern."""
        nodes = {self}
        for step in _split(pattern):
            nodes = {found for node in nodes for found in node._follow(step)}
        return {number for node in nodes for number in node.numbers}

    def _follow(self, step: str) -> Iterator[PathTree]:
        if step in self.steps and step != "*":  # a key that looks like a pattern means itself
            yield self.steps[step]
        elif step == "**":
            pending = [self]
            while pending:
                node = pending.pop()
                pending.extend(node.steps.values())
                yield node
        elif "*" in step:
            pattern = re.compile(".*".join(map(re.escape, step.split("*"))), re.DOTALL)
            yield from (node for name, node in self.steps.items() if pattern.fullmatch(name))


def _split(path: str) -> list[str]:
    return path.split(".") if path else []
