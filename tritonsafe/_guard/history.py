"""Each call site's memory of what its `-1` has been."""

from __future__ import annotations

import collections
from typing import Sequence

from tritonsafe._ops.empty_shapes import cancel_zeros

_MAX_EXAMPLES = 16


class History:
    def __init__(self) -> None:
        self._examples: dict[object, tuple[Sequence[int], Sequence[int], int]] = {}
        self._values: set[int] = set()  # two are enough to know that it varies
        self._last: object = None
        self.empties_in_a_row = 0

    def record(self, before: Sequence[int], after: Sequence[int], axis: int) -> None:
        """A tensor was reshaped, with the `-1` at `axis`."""
        if 0 in before:
            return
        self.empties_in_a_row = 0
        if (before, after) == self._last:
            return
        self._last = before, after
        if len(self._values) < 2:
            self._values.add(after[axis])
        if len(self._examples) < _MAX_EXAMPLES:
            self._examples.setdefault((after[axis], *before[1:]), (before, after, axis))

    def resolve(self, before: Sequence[int], shape: Sequence[int]) -> tuple[int, str] | None:
        """The `-1` of an empty tensor and the grounds for it, or None if it cannot be known."""
        like = (before, shape)
        cancelled = cancel_zeros(before, shape, like)
        agreements = [
            cancel_zeros(old, new, like) == new[axis]
            for old, new, axis in list(self._examples.values())
            if (len(old), len(new), axis) == (len(before), len(shape), shape.index(-1))
        ]
        # A rule that explains every example beats a value that has only not varied yet: one
        # Flatten class serves layers of different widths.
        if cancelled is not None and agreements and all(agreements):
            return cancelled, "as on this line's other batches"
        if len(self._values) == 1:
            return next(iter(self._values)), "as on this line's other batches"
        if cancelled is not None and not agreements:
            return cancelled, "by cancelling the zeros"
        return None

    def __bool__(self) -> bool:
        return bool(self._values)


histories: collections.defaultdict[str | None, History] = collections.defaultdict(History)
