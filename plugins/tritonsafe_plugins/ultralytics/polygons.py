"""The loader's masks. Stock resizes the whole image for each polygon, and ours only its window."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Iterator, Sequence, Tuple, TypeVar

import numpy as np
import torch

from tritonsafe.experimental import (
    Call,
    KnownCode,
    Recognizer,
    Traits,
    allocate_result,
    scratch_bytes,
)
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common import memory
from tritonsafe_plugins.common.installed import Function
from tritonsafe_plugins.common.memory import Array
from tritonsafe_plugins.ultralytics.outlines import BLOCK_POINTS, blocks

P = TypeVar("P", bound="PolygonsCall")
#: A polygon's place in the small mask, and its pixels there.
Window = Tuple[Tuple[slice, slice], Array]

#: A trait, before 8.4.96: it adds numbers and clips them, which can wrap where bytes overlap.
_ADDS = "adds"
_ADVICE = "Use overlap_mask=True, or a larger mask_ratio"


def _whole_numbers(polygons: Any) -> Array:
    """A contiguous copy. With the xs together, as in validation, an axis at a time is quicker."""
    if (
        not isinstance(polygons, np.ndarray)
        or polygons.shape[2:] != (2,)
        or polygons.flags.c_contiguous
    ):
        return np.ascontiguousarray(polygons, dtype=np.int32)
    numbers: Array = np.empty(polygons.shape, np.int32)
    numbers[..., 0], numbers[..., 1] = polygons[..., 0], polygons[..., 1]
    return numbers


def _outlines(polygons: Any) -> Iterator[Array]:
    """Whole-number points. Each polygon has 1,000, so in a small one most repeat the one before."""
    is_even = isinstance(polygons, np.ndarray) and polygons.dtype != object
    for block in blocks(len(polygons), polygons[:1].size // 2 if is_even else BLOCK_POINTS):
        some = _whole_numbers(polygons[block])
        if not some.size:
            raise Mismatch("a polygon has no points")
        points = some.reshape(len(some), -1).view(np.int64)
        is_new = np.ones(points.shape, bool)
        np.not_equal(points[:, 1:], points[:, :-1], out=is_new[:, 1:])
        places = np.flatnonzero(is_new)
        kept = points.take(places).view(np.int32).reshape(-1, 2)
        if kept.min() == np.iinfo(np.int32).min:
            raise Mismatch("a point is NaN, or too far for a whole number")
        starts = places.searchsorted(np.arange(len(some) + 1) * points.shape[1]).tolist()
        yield from (kept[first:end] for first, end in zip(starts, starts[1:]))


def _span(start: int, length: int, ratio: int, side: int) -> tuple[int, int]:
    """The small mask's pixels along one axis that cover those of the image: at least one."""
    first, end = start // ratio, -(-(start + length) // ratio)
    if first >= 0 and end <= side:
        return first, end
    first = min(max(first, 0), side - 1)
    return first, max(first + 1, min(end, side))


def _windows(size: Sequence[int], polygons: Any, ratio: int, color: Any = 1) -> Iterator[Window]:
    """Each is drawn where it is, on one canvas, so that it is clipped as stock clips it."""
    import cv2  # it comes with ultralytics

    canvas, (rows, columns) = np.zeros(size, np.uint8), (side // ratio for side in size)
    is_whole = canvas.shape == (rows * ratio, columns * ratio)
    for points in _outlines(polygons):
        cv2.fillPoly(canvas, [points], color)
        x, y, width, height = cv2.boundingRect(points)
        (left, right), (top, bottom) = (
            _span(x, width, ratio, columns),
            _span(y, height, ratio, rows),
        )
        if is_whole:  # a window of the resized image is then the resized window
            drawn = canvas[top * ratio : bottom * ratio, left * ratio : right * ratio]
            pixels = cv2.resize(drawn, (right - left, bottom - top))
        else:
            drawn, small = canvas, cv2.resize(canvas, (columns, rows))
            left, top, width, height = cv2.boundingRect(small)
            right, bottom = left + width, top + height
            pixels = small[top:bottom, left:right].copy()
        drawn.fill(0)
        yield (slice(top, bottom), slice(left, right)), pixels


@dataclass(eq=False)
class PolygonsCall(Call):
    """`polygons2masks`."""

    op = "polygon_masks"

    #: The image's height and width, which `ratio` divides to give the masks'.
    size: Sequence[int]
    #: `(polygons, points, 2)`, or a list of `(points, 2)`.
    polygons: Any
    ratio: int
    color: Any = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of all the masks."""
        return len(self.polygons), self.size[0] // self.ratio, self.size[1] // self.ratio

    def is_usual(self) -> bool:
        return type(self.ratio) is int and len(self.size) == 2 and 0 < self.ratio <= min(self.size)

    def stock(self) -> Any:
        return self.function(self.size, self.polygons, self.color, self.ratio)

    def peak_bytes(self) -> float:
        return 2 * math.prod(map(int, self.shape))

    def describe(self) -> str:
        return f"{len(self.polygons):,} polygons on {self.size[0]} x {self.size[1]} pixels"

    def box_count(self) -> int:
        return len(self.polygons)

    def comparable(self, result: Any) -> list[torch.Tensor]:
        return [torch.tensor(x) for x in (result if isinstance(result, tuple) else [result])]


class OverlapCall(PolygonsCall):
    """`polygons2masks_overlap`."""

    def stock(self) -> Any:
        return self.function(self.size, self.polygons, self.ratio)

    def peak_bytes(self) -> float:
        objects = len(self.polygons)
        if objects >= 256 and _overflows(self.function):
            return math.inf
        return memory.overlap_map(objects, math.prod(map(int, self.shape)))


def read_each(
    function: FunctionType, size: Sequence[int], polygons: Any, color: Any, ratio: int
) -> PolygonsCall | None:
    call = PolygonsCall(function, None, size, polygons, ratio, color)
    return call if call.is_usual() else None


def read_overlap(
    function: FunctionType, size: Sequence[int], polygons: Any, ratio: int
) -> OverlapCall | None:
    call = OverlapCall(function, None, size, polygons, ratio)
    return call if call.is_usual() else None


def draw_each(call: PolygonsCall, _: Traits) -> Array:
    """`(polygons, height, width)` masks."""
    masks: Array = allocate_result(call.shape, np.empty(0, np.uint8), call.box_count(), _ADVICE)
    masks.fill(0)
    windows = _windows(call.size, call.polygons, call.ratio, call.color)
    for mask, (place, pixels) in zip(masks, windows):
        mask[place] = pixels
    return masks


def draw_overlapping(call: OverlapCall, traits: Traits) -> tuple[Array, Array]:
    """A `(height, width)` map of numbers, with the smaller objects on top, and their order."""
    size, polygons, ratio = call.size, call.polygons, call.ratio
    dtype = np.int32 if len(polygons) > 255 else np.uint8
    numbers: Array = np.zeros(call.shape[1:], dtype)

    # The windows that fit in the scratch memory are kept, and the others are drawn twice.
    room, areas, kept = scratch_bytes(), [], {}
    for index, window in enumerate(_windows(size, polygons, ratio)):
        areas.append(np.count_nonzero(window[1]))
        if (room := room - window[1].size) > 0:
            kept[index] = window
    order = np.argsort(-np.array(areas, np.uint))  # stock's are unsigned, so zeros come first
    again = _windows(size, [polygons[x] for x in order if x >= len(kept)], ratio)

    wraps = dtype is np.uint8 and len(polygons) > 128 and _ADDS in traits
    for number, index in enumerate(order.tolist(), 1):
        place, pixels = kept.get(index) or next(again)
        if wraps:
            numbers[place] = np.minimum(numbers[place] + pixels * number, number)
        else:
            np.copyto(numbers[place], number, "unsafe", pixels.view(bool))
    return numbers, order


def _probes(call: P, _: Traits, __: torch.device) -> Iterator[P]:
    """Over 127 that overlap, so that bytes could wrap. Some are dots, or leave the image."""
    chance = np.random.RandomState(0)
    corners = chance.uniform(-1, 1, (200, 4, 2)) * chance.choice([0.3, 4, 20], (200, 1, 1))
    polygons = (corners + chance.uniform(-4, 44, (200, 1, 2))).astype(np.float32).repeat(2, 1)
    small = replace(call, size=(32, 40), polygons=polygons, ratio=4, color=1)
    yield small
    for ratio in (1, 2, 3):
        yield replace(small, polygons=list(polygons[:12]), ratio=ratio)


EACH: Recognizer[PolygonsCall] = Recognizer(known=KnownCode(__name__, "masks"), probes=_probes)
OVERLAP: Recognizer[OverlapCall] = Recognizer(
    known=KnownCode(__name__, "overlap"),
    rule_sets=lambda _: [{"target": []}, {"target": [_ADDS]}],
    probes=_probes,
)


@functools.lru_cache(maxsize=8)
def _overflows(stock: Function) -> bool:
    """Before 8.3.5 it multiplies bytes by 256, which NumPy 2 refuses."""
    try:
        stock((1, 1), np.zeros((256, 3, 2), np.float32), 1)
    except OverflowError:
        return True
    return False
