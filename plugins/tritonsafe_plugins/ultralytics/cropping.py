"""How the installed `crop_mask` behaves, for the mask losses and the predicted masks."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import ignoring, random_state
from tritonsafe_plugins.common.installed import Function
from tritonsafe_plugins.common.mask_loss.loss import scattered


class Cropping(NamedTuple):
    #: So it is from 8.4.83.
    is_in_place: bool = False
    #: For a piece. From 8.3.215 to 8.4.82 it rounds the boxes when there are under 50.
    fewest_masks: int = 1


def cropping_in(function: Function) -> Cropping:
    """That of the `crop_mask` in the function's module."""
    with ignoring(Exception), random_state.undone(), torch.no_grad():
        crop_mask = function.__globals__["crop_mask"]
        masks = torch.ones(51, 10, 12, device="cpu")
        boxes = probe_boxes(1).floor().expand(50, 4) + 0.3
        few, many = crop_mask(masks[:1], boxes[:1]), crop_mask(masks[1:], boxes)
        is_in_place = many.data_ptr() == masks[1:].data_ptr()
        return Cropping(is_in_place, 1 if few[0].equal(many[0]) else 50)
    return Cropping()


def fewest_masks(function: Function) -> int:
    """For `InPieces.least`."""
    return cropping_in(function).fewest_masks


def kept_windows(boxes: Tensor, shape: Sequence[int]) -> Tensor:
    """From `(n, 4)` corners to those of the whole pixels that it keeps, with the ends exclusive."""
    height, width = shape
    corners = boxes.detach().ceil().clamp(min=0).minimum(boxes.new_tensor([width, height] * 2))
    corners = corners.masked_fill(corners.isnan().any(1, keepdim=True), 0).long()
    return torch.cat([corners[:, :2], corners[:, 2:].maximum(corners[:, :2])], 1)


def probe_boxes(count: int) -> Tensor:
    """`(count, 4)`, on 10 x 12 prototypes, with corners between pixels."""
    corners = scattered(count, 4, seed=4) * 2
    return corners + corners.new_tensor([2, 2, 9, 8])
