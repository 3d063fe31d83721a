"""Matching patterns such as `layers.*.weight` and `**.lora_*` against the paths of leaves."""

from __future__ import annotations

import bisect
import collections
import re
from collections.abc import Iterable


class PathIndex:
    """Paths, by the steps in them. A pattern is tried only on those that have its rarest step."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = [f"{path}." if path else "" for path in paths]  # a dot ends each step
        self.having: dict[str, list[int]] = collections.defaultdict(list)
        for number, path in enumerate(self.paths):
            for step in set(path.split(".")[:-1]):
                self.having[step].append(number)
        self.steps = sorted(self.having)

    def match(self, pattern: str) -> set[int]:
        """The numbers of the paths that start with this pattern."""
        steps = pattern.split(".") if pattern else []
        expression = re.compile("".join(map(self._expression, steps)))
        plain = [self.having.get(step, []) for step in steps if self._is_plain(step)]
        candidates = sorted(plain, key=len)[0] if plain else self._starting_like(steps)
        return {number for number in candidates if expression.match(self.paths[number])}

    def _is_plain(self, step: str) -> bool:
        """A key that looks like a pattern means itself."""
        return "*" not in step or (step != "*" and step in self.having)

    def _expression(self, step: str) -> str:
        if self._is_plain(step):
            return re.escape(f"{step}.")
        if step == "**":
            return r"(?:[^.]*\.)*?"
        return "[^.]*".join(map(re.escape, f"{step}.".split("*")))

    def _starting_like(self, steps: list[str]) -> Iterable[int]:
        prefix = max((step.partition("*")[0] for step in steps), key=len, default="")
        if not prefix:
            return range(len(self.paths))
        first, last = (bisect.bisect_left(self.steps, x) for x in (prefix, f"{prefix}\U0010ffff"))
        return (number for step in self.steps[first:last] for number in self.having[step])
