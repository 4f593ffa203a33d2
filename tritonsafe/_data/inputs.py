"""Finding the sample that holds NaN, or whose box is faulty.

A worker looks at once. The main process has no time for that, so it keeps a copy of the boxes and
weak references to the rest, and looks only when something has gone wrong.
"""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from tritonsafe._data import boxes, fields
from tritonsafe._data.samples import is_cpu
from tritonsafe._data.weak import Weak
from tritonsafe_kernels.errors import ignoring, reraise_interruption

HAS_NAN = "it holds NaN or infinity"

#: A batch's boxes are not copied if they have more numbers than this.
_MOST_NUMBERS = 80_000

#: So many of a collated batch's parts are looked at.
_MOST_PARTS = 16


class Fault(NamedTuple):
    #: The sample's place in its batch.
    place: int
    #: `HAS_NAN`, or one of those in `boxes`.
    kind: str
    #: The box's row and its four numbers.
    box: str = ""


class BoxFormat:
    """Whether one loader's boxes are corners or sizes, judged by all that have been looked at."""

    def __init__(self) -> None:
        self._total = self._swapped = 0

    def sides(self, table: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """The shorter side of each box in `table`, which is [N, 4]."""
        by_corners = (table[:, 2:] - table[:, :2]).min(1)
        self._total += len(table)
        self._swapped += int((by_corners < 0).sum())
        are_corners = self._swapped <= boxes.MOST_INVERTED * self._total
        return by_corners if are_corners else table[:, 2:].min(1)  # type: ignore[no-any-return]


def _is_readable(value: Any) -> bool:
    """Whether it is an array in the host's memory. Call it within `fields.unobserved`."""
    if issubclass(type(value), Tensor):
        return fields.has_own_memory(value) and is_cpu(value)
    return type(value) is np.ndarray and value.dtype.kind in "fiu"


def _joined(tables: Sequence[Any]) -> Any:
    """A copy of all the samples' boxes, or None."""
    if len(set(map(type, tables))) != 1 or not _is_readable(tables[0]):
        return None
    try:
        is_numpy = type(tables[0]) is np.ndarray
        if not 0 < sum(map(np.size if is_numpy else Tensor.numel, tables)) <= _MOST_NUMBERS:
            return None
        if is_numpy:
            return np.concatenate([x for x in tables if len(x)])
        return None if tables[0].requires_grad else torch.cat(tables)  # type: ignore[arg-type]
    except (RuntimeError, TypeError, ValueError) as error:  # they are not all alike
        reraise_interruption(error)
        return None


def is_finite(value: Any) -> bool:
    """False if it is an array on the host that holds NaN or infinity."""
    with fields.unobserved(), np.errstate(all="ignore"), ignoring(RuntimeError):
        if not _is_readable(value):
            return True
        if type(value) is np.ndarray:
            return value.dtype.kind != "f" or bool(np.isfinite(value).all())
        if value.is_floating_point():  # a sum needs no memory, but it can overflow
            return bool(value.detach().sum().isfinite() or value.isfinite().all())
    return True


def _weak(values: Sequence[Any]) -> list[Weak]:
    try:
        return list(map(Weak, values))
    except TypeError:  # some sample lacks it
        return []


class Inputs:
    """What can be checked of one batch. It keeps none of the user's objects alive.

    Args:
        images: one for each sample, or none.
        tables: each sample's boxes, [N, 4 or more], or none. `counts` has each one's N.
        columns: the four that hold a box.
    """

    def __init__(
        self, images: Sequence[Any], tables: Sequence[Any], counts: Sequence[Any], columns: slice
    ) -> None:
        self._images, self._boxes = _weak(images), _joined(tables)
        self._counts, self._columns = counts, columns
        self._stacked: list[Weak] = []
        self._size = 0

    def add_collated(self, batch: Any, size: int) -> None:
        """Its tensors that have a row for each of the `size` samples are checked too."""
        parts = batch if type(batch) in (list, tuple) else [batch]
        parts = list(batch.values()) if type(batch) is dict else parts
        self._stacked = [Weak(x) for x in parts[:_MOST_PARTS] if type(x) is Tensor]
        self._size = size

    def _of_boxes(self, box_format: BoxFormat) -> Iterator[Fault]:
        table = self._boxes
        if table is None or table.ndim != 2 or table.shape[1] < 4:
            return
        with fields.unobserved():
            table = table.detach().double().numpy() if type(table) is not np.ndarray else table
        table = table[:, self._columns].astype(float)
        with np.errstate(all="ignore"):
            sides, are_finite = box_format.sides(table), np.isfinite(table).all(1)
            is_padding = ~table.any(1)
            kinds = {
                boxes.NOT_FINITE: ~are_finite,
                boxes.NO_AREA: are_finite & (sides == 0) & ~is_padding,
                boxes.INVERTED: are_finite & (sides < 0),
            }
        ends = np.cumsum(self._counts)
        for kind, is_faulty in kinds.items():
            for row in np.flatnonzero(is_faulty)[:1]:
                place = int(np.searchsorted(ends, row, "right"))
                numbers = ", ".join(f"{x:g}" for x in table[row])
                yield Fault(
                    place, kind, f"row {row - ends[place] + self._counts[place]}: {numbers}"
                )

    def _with_nan(self) -> Iterator[int]:
        """The places of the samples that hold NaN."""
        with fields.unobserved():
            alive: list[Any] = [reference() for reference in self._stacked]
            stacked = [x for x in alive if _is_readable(x) and x.shape[:1] == (self._size,)]
            has_images = any(x.ndim > 3 for x in stacked)
            rows = [x.detach().unbind() for x in stacked if not is_finite(x)]
        if not has_images:
            rows.append([reference() for reference in self._images])
        return (place for values in rows for place, x in enumerate(values) if not is_finite(x))

    def faults(self, box_format: BoxFormat, reads_pixels: bool = True) -> list[Fault]:
        """The first of each kind."""
        found = list(self._of_boxes(box_format))
        place = next(self._with_nan(), None) if reads_pixels else None
        return found if place is None else [*found, Fault(place, HAS_NAN)]
