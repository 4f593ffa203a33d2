"""`paste_masks_in_image`: each mask is resized to its box, and written straight into the result.

Each has a size of its own, and only torch's own resizing has stock's bits. So a GPU still has two
launches for each mask, but reads all the boxes in one sync.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tritonsafe.experimental import KnownCode, Recognizer, Rows, Traits, take_rows
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.torchvision.masks import MaskCall, blank, plain

#: A coordinate that is not finite becomes an integer far beyond this.
_FARTHEST = 2**24


@dataclass(eq=False)
class PastingCall(MaskCall):
    op = "paste_masks_in_image"
    advice = "Lower box_detections_per_img, or raise box_score_thresh"

    #: `(masks, 4)` corners, in an image of this height and width.
    boxes: Tensor
    size: Sequence[int]
    padding: int
    #: A fork's further arguments.
    rest: tuple[Any, ...] = ()

    def stock(self) -> Any:
        return self.function(self.masks, self.boxes, self.size, self.padding, *self.rest)

    def part(self, rows: Rows) -> PastingCall:
        return replace(self, masks=take_rows(self.masks, rows), boxes=take_rows(self.boxes, rows))

    def peak_bytes(self) -> float:
        """Every pasted mask, twice."""
        return float(8 * len(self.masks) * math.prod(self.size))


def read(
    function: FunctionType, masks: Any, boxes: Any, size: Any, padding: int, *rest: Any
) -> PastingCall | None:
    are_tensors = all(isinstance(x, Tensor) and x.dim() for x in (masks, boxes))
    if not (are_tensors and len(masks) == len(boxes)):
        return None
    return PastingCall(function, None, masks, boxes, size, padding, rest)


def paste(call: PastingCall, _: Traits) -> Tensor:
    """From `(masks, 1, side, side)` to `(masks, 1, height, width)`."""
    masks, boxes, helpers = plain(call.masks), plain(call.boxes), call.function.__globals__
    if masks.requires_grad and torch.is_grad_enabled():
        raise Mismatch("the masks need a gradient")
    if masks.dim() != 4 or boxes.shape[1:] != (4,) or not all(type(x) is int for x in call.size):
        raise Mismatch("the masks, the boxes or the image's size have an unusual form")
    height, width = call.size
    padded, scale = helpers["expand_masks"](masks, call.padding)
    corners = helpers["expand_boxes"](boxes, scale).long().tolist()

    result = None
    for number, (mask, (left, top, right, bottom)) in enumerate(zip(padded[:, 0], corners)):
        rows, own_rows = _overlap(top, bottom, height)
        columns, own_columns = _overlap(left, right, width)
        size = bottom - top + 1, right - left + 1
        resized = F.interpolate(
            mask.expand(1, 1, -1, -1), size, mode="bilinear", align_corners=False
        )
        if result is None:  # autocast decides its dtype
            result = blank((len(masks), height, width), resized.dtype, resized.device)
        result[number, rows, columns] = resized[0, 0, own_rows, own_columns]
    assert result is not None
    return result[:, None]


def _overlap(first: int, last: int, length: int) -> tuple[slice, slice]:
    """The part of `first..last` that is within `length`: in the image, and from `first` on."""
    if not (-_FARTHEST < first <= last < _FARTHEST and first <= length and last >= -1):
        raise Mismatch("a box is inverted, or lies outside the image")
    start, stop = max(first, 0), min(last + 1, length)
    return slice(start, stop), slice(start - first, stop - first)


def _probes(call: PastingCall, _: Traits, device: torch.device) -> list[PastingCall]:
    """Boxes that cross each edge, and that are smaller than a pixel and larger than the image."""
    masks = (torch.arange(17 * 9 * 9, device=device) ** 2 % 251).view(17, 1, 9, 9).float() / 251
    steps = torch.arange(17, device=device)
    low = torch.stack([steps * 2.75 - 1, 35 - steps * 2.25], 1).float()
    sides = torch.stack([steps % 5 * 13.3 + 0.25, steps % 7 * 8.0], 1).float()
    small = replace(call, masks=masks, boxes=torch.cat([low, low + sides], 1), size=(37, 43))
    return [replace(small, padding=1), replace(small, padding=2)]


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "pasting"),
    ignored=("_onnx_paste_masks_in_image_loop", "_onnx_expand_boxes", "expand_masks_tracing_scale"),
    probes=_probes,
    probes_on_gpu=True,
)
