"""The loader's masks. Stock resizes the whole image for each polygon, and ours only its window."""

from __future__ import annotations

import functools
import math
from typing import Any, Iterator, Tuple

import numpy as np
import torch

from tritonsafe._patches.pieces.joining import allocated
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.adapter import Adapter, RuleSet
from tritonsafe_plugins.common.mask_loss import memory
from tritonsafe_plugins.common.memory import Array

#: A polygon's place in the small mask, and its pixels there.
Window = Tuple[Tuple[slice, slice], Array]

#: The points that are made whole numbers at once, which stay in the cache.
_POINTS = 2**16

_ADVICE = "Use overlap_mask=True, or a larger mask_ratio"


def _outlines(polygons: Any) -> Iterator[Array]:
    """Whole-number points. Each polygon has 1,000, so in a small one most repeat the one before."""
    is_even = isinstance(polygons, np.ndarray) and polygons.dtype != object
    step = max(1, _POINTS // max(1, polygons[:1].size)) if is_even else 1
    for start in range(0, len(polygons), step):
        some = np.ascontiguousarray(polygons[start : start + step], dtype=np.int32)
        if not some.size:
            raise Mismatch("a polygon has no points")
        points = some.reshape(len(some), -1).view(np.int64)
        is_new = np.ones(points.shape, bool)
        np.not_equal(points[:, 1:], points[:, :-1], out=is_new[:, 1:])
        kept, first = points[is_new].view(np.int32).reshape(-1, 2), 0
        for end in np.count_nonzero(is_new, axis=1).cumsum().tolist():
            yield kept[first:end]
            first = end


def _windows(size: Any, polygons: Any, ratio: int, color: Any = 1) -> Iterator[Window]:
    """Each is drawn where it is, on one canvas, so that it is clipped as stock clips it."""
    import cv2  # it comes with ultralytics

    canvas, (rows, columns) = np.zeros(size, np.uint8), (side // ratio for side in size)
    is_whole = canvas.shape == (rows * ratio, columns * ratio)
    for points in _outlines(polygons):
        cv2.fillPoly(canvas, [points], color)
        x, y, width, height = cv2.boundingRect(points)
        left, top = min(max(x // ratio, 0), columns - 1), min(max(y // ratio, 0), rows - 1)
        right = max(left + 1, min(-(-(x + width) // ratio), columns))
        bottom = max(top + 1, min(-(-(y + height) // ratio), rows))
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


class _Polygons(Adapter):
    """It is given the image's size, the polygons, the function's own options, and the ratio."""

    op, has_trials = "polygon_masks", False
    options: tuple[Any, ...] = ()

    @classmethod
    def call(cls, _: str, stock: Any, /, *args: Any, **extra: Any) -> Any:
        is_usual = len(args) == 3 + len(cls.options) and not extra
        if (
            is_usual
            and type(args[-1]) is int
            and len(args[0]) == 2
            and 0 < args[-1] <= min(args[0])
        ):
            return cls(stock)(*args)
        return stock(*args, **extra)

    @classmethod
    def example(cls, _: str, stock: Any) -> _Polygons:
        return cls(stock)

    def stock(self, *args: Any) -> Any:
        return self.method(*args)

    def pixels(self, size: Any, polygons: Any, *rest: Any) -> int:
        return int(len(polygons) * (size[0] // rest[-1]) * (size[1] // rest[-1]))

    def comparable(self, result: Any) -> Any:
        return [torch.tensor(x) for x in (result if isinstance(result, tuple) else [result])]

    def describe(self, size: Any, polygons: Any, *_: Any) -> str:
        return f"{len(polygons):,} polygons on {size[0]} x {size[1]} pixels"

    def box_count(self, _: Any, polygons: Any, *__: Any) -> float:
        return len(polygons)

    def probes(self) -> Iterator[tuple[Any, ...]]:
        """Over 127 that overlap, so that bytes could wrap. Some are dots, or leave the image."""
        chance = np.random.RandomState(0)
        corners = chance.uniform(-1, 1, (200, 4, 2)) * chance.choice([0.3, 4, 20], (200, 1, 1))
        polygons = (corners + chance.uniform(-4, 44, (200, 1, 2))).astype(np.float32).repeat(2, 1)
        yield (32, 40), polygons, *self.options, 4
        for ratio in (1, 2, 3):
            yield (32, 40), list(polygons[:12]), *self.options, ratio


class EachMask(_Polygons):
    """`polygons2masks`."""

    table, options = "ultralytics:masks", (1,)

    def stock_bytes(self, *args: Any) -> float:
        return 2 * self.pixels(*args)

    def ours(self, size: Any, polygons: Any, color: Any, ratio: int) -> Array:
        shape = len(polygons), size[0] // ratio, size[1] // ratio
        masks: Array = allocated(shape, np.empty(0, np.uint8), len(polygons), _ADVICE)
        masks.fill(0)
        for mask, (place, pixels) in zip(masks, _windows(size, polygons, ratio, color)):
            mask[place] = pixels
        return masks


class OverlapMask(_Polygons):
    """`polygons2masks_overlap`: one map of numbers, with the smaller objects on top."""

    table = "ultralytics:overlap"

    def stock_bytes(self, *args: Any) -> float:
        objects = len(args[1])
        if objects >= 256 and _overflows(getattr(self.method, "__func__", self.method)):
            return math.inf
        return memory.overlap_map(objects, self.pixels(*args))

    def rule_sets(self) -> list[RuleSet]:
        """Before 8.4.96 it adds and clips, which can wrap where bytes overlap."""
        return [{"target": ""}, {"target": "adds"}]

    def ours(self, size: Any, polygons: Any, ratio: int) -> tuple[Array, Array]:
        dtype = np.int32 if len(polygons) > 255 else np.uint8
        numbers: Array = np.zeros((size[0] // ratio, size[1] // ratio), dtype)
        room, areas, kept = self.scratch, [], {}
        for index, window in enumerate(_windows(size, polygons, ratio)):
            areas.append(np.count_nonzero(window[1]))
            if (room := room - window[1].size) > 0:
                kept[index] = window
        order = np.argsort(-np.array(areas, np.uint))  # stock's are unsigned, so zeros come first
        again = _windows(size, [polygons[x] for x in order if x >= len(kept)], ratio)
        wraps = dtype is np.uint8 and len(polygons) > 128 and "adds" in self.traits
        for number, index in enumerate(order.tolist(), 1):
            place, pixels = kept.get(index) or next(again)
            if wraps:
                numbers[place] = np.minimum(numbers[place] + pixels * number, number)
            else:
                np.copyto(numbers[place], number, "unsafe", pixels.view(bool))
        return numbers, order


@functools.lru_cache(maxsize=8)
def _overflows(stock: Any) -> bool:
    """Before 8.3.5 it multiplies bytes by 256, which NumPy 2 refuses."""
    try:
        stock((1, 1), np.zeros((256, 3, 2), np.float32), 1)
    except OverflowError:
        return True
    return False
