"""`single_mask_loss`, which has the segment loss of one image before 8.0.196."""

from __future__ import annotations

import copy
import traceback
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from tritonsafe.experimental import (
    Recognizer,
    Runner,
    Traits,
    is_out_of_memory,
    risky_lengths,
    split_rows,
    stock_on_piece,
)
from tritonsafe_plugins.common.installed import Function
from tritonsafe_plugins.common.mask_loss import loss
from tritonsafe_plugins.common.mask_loss.loss import MaskLossCall, scattered
from tritonsafe_plugins.common.mask_loss.pieces import Piece
from tritonsafe_plugins.ultralytics.cropping import probe_boxes

#: Within `retry`: the errors for lack of memory so far, of which there is at most one.
_errors: ContextVar[list[Exception] | None] = ContextVar("errors", default=None)


@dataclass(eq=False)
class ImageCall(MaskLossCall):
    """Its `features` are `(channels, height, width)`, and its `weights` `(positives, channels)`."""

    #: `(positives, height, width)`, `(positives, 4)` and `(positives,)`.
    masks: Tensor
    boxes: Tensor
    areas: Tensor
    is_probe: bool = False

    def stock(self) -> Any:
        tensors = self.masks, self.weights, self.features, self.boxes, self.areas
        return self.function(self.owner, *tensors)

    def bytes_per_pixel(self, has_gradients: bool) -> tuple[float, float]:
        return 0, 17  # besides the masks, which the caller has made

    def pieces(self, most: int) -> Iterator[Piece]:
        avoid = risky_lengths(self.features, self.boxes)
        for rows in split_rows(len(self.masks), most, avoid=avoid):
            yield Piece((slice(None), rows), partial(self._share, rows))

    def _share(self, rows: slice, features: Tensor, weights: Tensor) -> Tensor:
        """What those rows add to the loss. `weights` is their `(positives, channels)`."""
        piece = replace(
            self,
            features=features,
            weights=weights,
            counts=[len(weights)],
            masks=self.masks[rows],
            boxes=self.boxes[rows],
            areas=self.areas[rows],
        )
        return stock_on_piece(piece) * (len(weights) / len(self.masks))


def read(
    function: FunctionType,
    owner: Any,
    masks: Tensor,
    weights: Tensor,
    features: Tensor,
    boxes: Tensor,
    areas: Tensor,
) -> ImageCall:
    return ImageCall(function, owner, features, weights, [len(masks)], masks, boxes, areas)


def _probes(call: ImageCall, _: Traits, __: torch.device) -> Iterator[ImageCall]:
    count, channels = 121, call.owner.nm
    boxes = probe_boxes(count)
    yield ImageCall(
        call.function,
        copy.copy(call.owner),
        features=scattered(channels, 10, 12, seed=2).requires_grad_(),
        weights=scattered(count, channels, seed=3).requires_grad_(),
        counts=[count],
        masks=scattered(count, 10, 12, seed=1).gt(0).float(),
        boxes=boxes,
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(1) / 120,
        is_probe=True,
    )


RECOGNIZER = Recognizer(probes=_probes, tolerance=loss.TOLERANCE)


def retry(stock: Function, owner: Any, *args: Any) -> Any:
    """For the batch's loss. If one image does not fit, it starts again with all of them in pieces.

    Those before that image have filled the memory.
    """
    errors: list[Exception] = []
    token = _errors.set(errors)
    try:
        try:
            return stock(owner, *args)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            errors.append(copy.copy(error))
        return stock(owner, *args)
    finally:
        _errors.reset(token)


def run(runner: Runner[ImageCall], call: ImageCall, stock: Callable[[], Any]) -> Any:
    if errors := _errors.get():
        return runner.rescue_after(errors[0], call)
    return loss.with_backward_watched(runner, call, stock)


def loss_in_pieces(call: ImageCall) -> Tensor:
    if _errors.get() == [] and not call.is_probe:  # `retry` starts again from the first image
        raise RuntimeError(f"tritonsafe: {call.describe()} ran out of memory")
    return loss.loss_in_pieces(call)
