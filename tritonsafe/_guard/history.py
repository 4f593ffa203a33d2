"""Working out the `-1` of an empty tensor, from a call site's source and its earlier batches.

Cancelling drops the zeros from both shapes and takes what is left, which is right only if the zeros
are the same axis. In order, the `-1` is:

1. What cancelling gives, if the source shows that the zero is the tensor's own axis, as in
   `x.view(len(x), -1)` or `x.view(*x.shape[:2], -1)`. pytest takes an `assert` apart, so this rule
   does not apply inside one.
2. What the line's earlier batches show, if they agree. Where the zeros were the same axis, that
   holds for any width, since one `Flatten` line can serve several layers. Otherwise it holds only
   for a value that the line has had.
3. With no earlier batch, what cancelling gives, unless that is 1, the size is the result of
   arithmetic, or the tensor comes straight from a call such as `repeat` or `cat`.
"""

from __future__ import annotations

import collections
import math
from fractions import Fraction
from typing import Any, NamedTuple, Sequence, Tuple

from tritonsafe._code.shape_sources import ALL_OWN, COMPUTED, JOINED, OWN
from tritonsafe._errors import add_note
from tritonsafe._ops.empty_shapes import cancel_zeros, with_minus_one_as
from tritonsafe._reporting import labels

#: A reshape's place in the source, and what `sources_of_sizes` made of that.
Site = Tuple[str, str]

_MAX_EXAMPLES = 16


class _Example(NamedTuple):
    before: Sequence[int]
    after: Sequence[int]
    #: Where the `-1` was.
    axis: int


class History:
    """What one call site has reshaped: its first few kinds of batch, and its last."""

    def __init__(self) -> None:
        self._examples: dict[object, _Example] = {}
        self.empties_in_a_row = 0

    def record(self, before: Sequence[int], after: Sequence[int], axis: int) -> None:
        self.empties_in_a_row = 0
        if self._examples.get("last") == (before, after, axis):
            return
        example = self._examples["last"] = _Example(before, after, axis)
        if len(self._examples) <= _MAX_EXAMPLES:
            self._examples.setdefault((after[axis], before[1:]), example)

    def resolve(
        self, before: Sequence[int], shape: list[int], sources: str
    ) -> tuple[int | None, str]:
        """The `-1` and the grounds for it, or None and the reason why it cannot be known."""
        cancelled = cancel_zeros(before, shape)
        zeros = [axis for axis, size in enumerate(shape) if size == 0]
        kinds = {sources[axis] for axis in zeros} if len(sources) == len(shape) else {sources}
        if cancelled is not None and kinds <= {OWN, ALL_OWN}:
            return cancelled, "since the zero is the tensor's own axis"
        if examples := self._comparable(before, shape):
            value = _as_in(examples, before, shape)
            if value is None:
                return None, "it has varied on this line, or this tensor is unlike the others"
            return value, "as on this line's other batches"
        # A wrong width fails at the next layer, but a wrong 1 would broadcast in silence.
        if cancelled is None or cancelled == 1 or kinds & {COMPUTED, JOINED}:
            return None, "this line has seen no other such batch yet"
        return cancelled, "by cancelling the zeros"

    def _comparable(self, before: Sequence[int], shape: list[int]) -> list[_Example]:
        """Tensors of different ranks still share their first axis, as at a `Flatten` layer."""
        is_batch_empty = before[0] == 0 and 0 not in before[1:]
        return [
            example
            for example in list(self._examples.values())
            if (len(example.after), example.axis) == (len(shape), shape.index(-1))
            and (len(example.before) == len(before) or (is_batch_empty and example.before))
        ]


def _as_in(examples: list[_Example], before: Sequence[int], shape: list[int]) -> int | None:
    """The `-1`, if the axes that are now empty have always been in one ratio to each other."""

    def on_empty_axes(sizes: Sequence[int], now: Sequence[int]) -> int:
        return math.prod(size for size, current in zip(sizes, now) if current == 0)

    ratios = {
        Fraction(on_empty_axes(example.before, before), on_empty_axes(example.after, shape))
        for example in examples
    }
    if len(ratios) > 1:
        return None
    ratio = ratios.pop()
    value = ratio * math.prod(filter(None, before)) / math.prod(size for size in shape if size > 0)
    # With any other ratio, the examples do not show how the value follows the other axes.
    is_sure = ratio == 1 or any(value == example.after[example.axis] for example in examples)
    return int(value) if is_sure and value.denominator == 1 else None


histories: collections.defaultdict[str, History] = collections.defaultdict(History)


def shape_for_empty(
    site: Site, before: Sequence[int], asked: Sequence[Any], error: Exception, hint: str = ""
) -> tuple[tuple[int, ...], str]:
    """The shape without its `-1`, and a line for the log. If it cannot be known, raises `error`."""
    place, sources = site
    history, before, shape = histories[place], tuple(before), [int(size) for size in asked]
    value, grounds = history.resolve(before, shape, sources)
    if value is None:
        add_note(
            error,
            f"the input, of shape {before}, is empty, probably because this batch has no objects, "
            f"and the -1 cannot be known: {grounds}. Write the size in place of the -1{hint}.",
        )
        raise error
    history.empties_in_a_row += 1
    if history.empties_in_a_row == labels.LONG_RUN:
        labels.warn_of_empty_run()
    detail = f"empty {before} into {tuple(shape)}; took -1 to be {value}, {grounds}"
    return with_minus_one_as(shape, value), detail
