"""Masks that are upsampled as floats and then thresholded, in the middle of a larger function.

`deferring` goes around the call that upsamples. If its floats do not fit, the call is put off, with
each step after it. The threshold then runs them all on some masks at a time, and a loop through the
masks on one at a time.
"""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe import Intercept
from tritonsafe.experimental import Rows, Workload, join_pieces, stock_or_rescue, take_rows
from tritonsafe_plugins.common import checks, rows

_ADVICE = "Keep fewer detections for each image, or use a smaller image"


def patch(target: str, *, upsample: str, threshold: str, bytes_per_pixel: int) -> Intercept:
    """The row for a function that calls `upsample` on masks, and goes on to `threshold`.

    Both are expressions. `bytes_per_pixel` counts the floats, what the next steps make of them, and
    the result.
    """
    return Intercept(
        target,
        reason=rows.FLOAT_MASKS,
        handlers={upsample: partial(deferring, bytes_per_pixel)},
        check=checks.contains(threshold),
    )


def deferring(bytes_per_pixel: int, upsample: Callable[..., Any]) -> Callable[..., Any]:
    """`upsample` takes `(masks, 1, h, w)` or `(1, masks, h, w)`, and a size or a `scale_factor`."""

    def call(*given: Any, **options: Any) -> Any:
        if not (given and isinstance(given[0], (Tensor, _Deferred))):
            return upsample(*given, **options)
        masks, *args = given

        def step(some: Tensor) -> Any:
            return upsample(some, *args, **options)

        mask_bytes = bytes_per_pixel * _pixels(masks, *args[:1], **options)
        if isinstance(masks, _Deferred):
            return masks.then(step, mask_bytes)
        if masks.dim() != 4 or min(masks.shape[:2]) != 1 or max(masks.shape[:2]) < 3:
            return step(masks)
        axis = int(masks.shape[1] > 1)
        count, device = masks.shape[axis], masks.device

        def defer() -> _Deferred:
            return _Deferred(lambda x: step(take_rows(masks, x, axis)), count, mask_bytes, device)

        workload = Workload("upsample_masks", f"{count:,} masks", mask_bytes * count, device, count)
        done = "they are upsampled in pieces, as they are used"
        return stock_or_rescue(workload, partial(step, masks), defer, done, is_step=True)

    return call


def _pixels(masks: Any, /, size: Any = None, scale_factor: Any = None, **_: Any) -> float:
    if isinstance(size, (list, tuple)):
        return math.prod(map(int, size[:2]))
    factor = scale_factor if isinstance(scale_factor, (int, float)) else 1
    return float(math.prod(masks.shape[-2:]) * factor**2)


class _Deferred:
    """Any step that it does not know gets all the floats, as it would from the stock code."""

    def __init__(
        self, part: Callable[[Rows], Tensor], count: int, mask_bytes: float, device: torch.device
    ) -> None:
        """`part` computes some of the `count` masks, at a peak of `mask_bytes` for each."""
        self._part, self._count, self._mask_bytes, self._device = part, count, mask_bytes, device
        #: The mask that was last read on its own, with its number.
        self._last: tuple[int, Tensor] | None = None

    def then(self, step: Callable[[Tensor], Tensor], mask_bytes: float = 0) -> _Deferred:
        most = max(self._mask_bytes, mask_bytes)
        return _Deferred(lambda some: step(self._part(some)), self._count, most, self._device)

    @cached_property
    def _whole(self) -> Tensor:
        return join_pieces(self._part, self._count, self._mask_bytes, self._device, advice=_ADVICE)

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
