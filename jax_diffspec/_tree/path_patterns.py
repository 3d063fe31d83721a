"""Matching patterns such as `layers.*.weight` and `**.lora_*` against the paths of leaves.

A *step* is the text between two dots. In a pattern, `*` stands for any text within one step, and
the step `**` for any number of steps.
"""

from __future__ import annotations

import bisect
import collections
import re
from collections.abc import Iterable

_LAST_CHARACTER = "\U0010ffff"


class PathIndex:
    """Numbered paths, indexed by their steps so that a pattern need not be tried on them all."""

    def __init__(self, paths: Iterable[str]) -> None:
        # A dot ends each step, the last one too, so that a pattern matches only whole steps.
        self.paths = [f"{path}." if path else "" for path in paths]
        self.having: dict[str, list[int]] = collections.defaultdict(list)  # The paths with a step.
        for number, path in enumerate(self.paths):
            *steps, _ = path.split(".")
            for step in set(steps):
                self.having[step].append(number)
        self.steps = sorted(self.having)

    def match(self, pattern: str) -> set[int]:
        """The numbers of the paths that start with this pattern."""
        steps = pattern.split(".") if pattern else []
        expression = re.compile("".join(map(self._expression, steps)))
        candidates = self._candidates(steps)
        return {number for number in candidates if expression.match(self.paths[number])}

    def _is_literal(self, step: str) -> bool:
        """Whether a step means itself. One with a star does if it is a key, but for a lone `*`."""
        if "*" not in step:
            return True
        return step != "*" and step in self.having

    def _expression(self, step: str) -> str:
        """The regular expression for one step of a pattern, with the dot that ends it."""
        if self._is_literal(step):
            return re.escape(f"{step}.")
        if step == "**":
            return r"(?:[^.]*\.)*?"
        between_stars = f"{step}.".split("*")
        return "[^.]*".join(map(re.escape, between_stars))

    def _candidates(self, steps: list[str]) -> Iterable[int]:
        """The numbers of a few paths, among which are all that match these steps."""
        literal_steps = [step for step in steps if self._is_literal(step)]
        if literal_steps:
            paths_with_each = [self.having.get(step, []) for step in literal_steps]
            return min(paths_with_each, key=len)
        prefixes = [step.partition("*")[0] for step in steps]
        longest_prefix = max(prefixes, key=len, default="")
        if longest_prefix:
            return self._with_a_step_that_starts(longest_prefix)
        return range(len(self.paths))

    def _with_a_step_that_starts(self, prefix: str) -> list[int]:
        start = bisect.bisect_left(self.steps, prefix)
        stop = bisect.bisect_left(self.steps, prefix + _LAST_CHARACTER)
        numbers = []
        for step in self.steps[start:stop]:
            numbers += self.having[step]
        return numbers


def names(pattern: str, path: str) -> bool:
    """Whether a pattern means just this node: it matches the whole path, and ends with its name.

    A pattern that matches a node above it does not, nor one with a wildcard for its last step.
    """
    above, _, name = path.rpartition(".")
    pattern_above, _, last_step = pattern.rpartition(".")
    if last_step != name:
        return False
    # With a last step that no other can equal, the pattern cannot match a shorter path.
    end = _LAST_CHARACTER
    return bool(PathIndex([_joined(above, end)]).match(_joined(pattern_above, end)))


def _joined(path: str, step: str) -> str:
    return f"{path}.{step}" if path else step
