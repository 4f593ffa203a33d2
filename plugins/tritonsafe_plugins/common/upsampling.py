"""Masks that are upsampled as floats and then thresholded, in the middle of a larger function.

`deferring` goes around the call that upsamples. If its floats do not fit, the call is put off, with
each step after it. The threshold then runs them all on some masks at a time, and a loop through the
masks on one at a time.
"""

from __future__ import annotations

import math
import traceback
from functools import cached_property
from typing import Any, Callable

from torch import Tensor

from tritonsafe._patches.pieces.joining import joined
from tritonsafe._patches.pieces.rows import Rows, take
from tritonsafe._patches.rescue import IN_PIECES, Load, has_room
from tritonsafe_kernels.errors import is_out_of_memory

_ADVICE = "Keep fewer detections for each image, or use a smaller image"


def deferring(per_pixel: int, upsample: Callable[..., Any]) -> Callable[..., Any]:
    """`upsample` takes a batch of masks, and then a size or a `scale_factor`.

    `per_pixel` is the bytes of the floats, of what the next steps make of them, and of the result.
    """

    def call(*given: Any, **options: Any) -> Any:
        if not (given and isinstance(given[0], (Tensor, _Deferred))):
            return upsample(*given, **options)
        masks, *args = given

        def step(some: Tensor) -> Any:
            return upsample(some, *args, **options)

        each = per_pixel * _pixels(masks, *args[:1], **options)
        if isinstance(masks, _Deferred):
            return masks.then(step, each)
        if masks.dim() != 4 or min(masks.shape[:2]) != 1 or max(masks.shape[:2]) < 3:
            return step(masks)
        axis, error = int(masks.shape[1] > 1), None
        count = masks.shape[axis]
        if has_room(each * count, masks.device):
            try:
                return step(masks)
            except RuntimeError as raised:
                if not is_out_of_memory(raised):
                    raise
                traceback.clear_frames(raised.__traceback__)
                error = raised
        load = Load("upsample_masks", f"{count:,} masks", each * count, masks.device, count)
        return _Deferred(lambda rows: step(take(masks, rows, axis)), load, error)

    return call


def _pixels(masks: Any, /, size: Any = None, scale_factor: Any = None, **_: Any) -> float:
    if isinstance(size, (list, tuple)):
        return math.prod(map(int, size[:2]))
    factor = scale_factor if isinstance(scale_factor, (int, float)) else 1
    return float(math.prod(masks.shape[-2:]) * factor**2)


class _Deferred:
    """Any step that it does not know gets all the floats, as it would from the stock code."""

    def __init__(self, part: Callable[[Rows], Tensor], load: Load, error: Exception | None) -> None:
        self._part, self._load, self._error = part, load, error
        self._count = int(load.boxes)
        #: The mask that was last read on its own, with its number.
        self._last: tuple[int, Tensor] | None = None

    def then(self, step: Callable[[Tensor], Tensor], each: float = 0) -> _Deferred:
        load = self._load._replace(need=max(self._load.need, each * self._count))
        return _Deferred(lambda rows: step(self._part(rows)), load, self._error)

    @cached_property
    def _whole(self) -> Any:
        load = self._load
        each = load.need / self._count
        whole = joined(self._part, self._count, each, load.device, advice=_ADVICE)
        load.report(self._error, IN_PIECES)
        return whole

    @cached_property
    def _sides(self) -> list[int | None]:
        """None for the axis of masks."""
        two, three = (self._part([0] * count).shape for count in (2, 3))
        return [a if a == b else None for a, b in zip(two, three)]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._count if side is None else side for side in self._sides)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, (Tensor, list)):
            return self._whole[key]
        if not (isinstance(key, int) and self._sides[0] is None):
            return self.then(lambda x: x[key])
        if self._last is None:
            self._load.report(self._error, "made each as it was needed")
        if self._last is None or self._last[0] != key:
            self._last = key, self._part([key])[0]
        return self._last[1]

    def sigmoid(self) -> _Deferred:
        return self.then(Tensor.sigmoid)

    def squeeze(self, axis: int) -> _Deferred:
        return self.then(lambda x: x.squeeze(axis))

    def __gt__(self, threshold: float) -> Any:
        return self.then(lambda x: x > threshold)._whole

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._whole, name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*(x._whole if isinstance(x, cls) else x for x in args), **(kwargs or {}))
