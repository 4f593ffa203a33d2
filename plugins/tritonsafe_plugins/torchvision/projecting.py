"""`project_masks_on_boxes`: the stock code, given floats of only the pixels that it reads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonsafe.experimental import KnownCode, Recognizer, Rows, Traits, take_rows
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.layout import as_array
from tritonsafe_plugins.common.memory import Array
from tritonsafe_plugins.torchvision.masks import (
    MaskCall,
    blank,
    plain,
    plain_bytes,
    probe_masks,
    require_room,
)

#: On a CPU the windows are copied to full-sized planes of about this many pixels in all, which are
#: then used again. A smaller plane would move the boxes, and so change how they round.
_CANVAS_PIXELS = 2**21

#: Below this, a float32 coordinate rounds by far less than the margin that its window is given.
_FARTHEST = 2**16


@dataclass(eq=False)
class ProjectingCall(MaskCall):
    op = "project_masks_on_boxes"

    #: `(boxes, 4)` corners, and `(boxes,)` the mask of each.
    boxes: Tensor
    matched: Tensor
    #: Of the square to which each is resized.
    side: int
    #: A fork's further arguments.
    rest: tuple[Any, ...] = ()

    @property
    def count(self) -> int:
        return len(self.boxes)

    def stock(self) -> Any:
        return self.function(self.masks, self.boxes, self.matched, self.side, *self.rest)

    def part(self, rows: Rows) -> ProjectingCall:
        matched = take_rows(self.matched, rows)
        return replace(
            self,
            masks=self.masks[matched],
            boxes=take_rows(self.boxes, rows),
            matched=torch.arange(len(matched), dtype=matched.dtype, device=matched.device),
        )

    def peak_bytes(self) -> float:
        return 4 * self.masks.numel()

    def is_exact(self) -> bool:
        """A GPU's deterministic `roi_align` is compiled, so its sums may depend on the shapes."""
        return self.masks.device.type == "cpu" or not torch.are_deterministic_algorithms_enabled()


def read(
    function: FunctionType, masks: Any, boxes: Any, matched: Any, side: int, *rest: Any
) -> ProjectingCall | None:
    are_tensors = all(isinstance(x, Tensor) and x.dim() for x in (masks, boxes, matched))
    if not (are_tensors and len(boxes) == len(matched)):
        return None
    return ProjectingCall(function, None, masks, boxes, matched, side, rest)


def project(call: ProjectingCall, _: Traits) -> Any:
    masks, boxes, matched = plain_bytes(call.masks), plain(call.boxes), plain(call.matched)
    is_usual = (
        (boxes.shape, matched.shape) == ((call.count, 4), (call.count,))
        and (boxes.dtype, matched.dtype) == (torch.float32, torch.int64)
        and masks.device == boxes.device == matched.device
        and not boxes.requires_grad
    )
    if not is_usual:
        raise Mismatch("the boxes or their indices have an unusual shape, dtype or device")
    call = replace(call, masks=masks, boxes=boxes, matched=matched)
    if masks.device.type == "cpu" and call.count:
        return _project_windows(call)
    # The windows are not known on the host, so a GPU takes a whole mask for each box.
    if call.count >= len(masks):
        raise Mismatch("it has no fewer boxes than masks")
    require_room(5 * call.count * masks[0].numel(), masks.device)
    return call.part(slice(None)).stock()


def _project_windows(call: ProjectingCall) -> Tensor:
    """`(boxes, side, side)`. Whatever is outside a window is only ever weighted by 0."""
    masks, (_, height, width) = call.masks, call.masks.shape
    corners = as_array(call.boxes)
    used, places = np.unique(as_array(call.matched), return_inverse=True)
    if used[0] < 0 or used[-1] >= len(masks):
        raise Mismatch("a box has no mask")
    spans = _spans_read(corners, places, (width, height))
    planes = min(len(used), max(1, _CANVAS_PIXELS // (height * width)))
    canvas = blank((planes, height, width), torch.float32, masks.device)

    results, order = [], []
    for first in range(0, len(used), planes):
        some = slice(first, first + planes)
        for plane, number, (left, top, right, bottom) in zip(
            canvas, used[some].tolist(), spans[some].tolist()
        ):
            plane[top:bottom, left:right] = masks[number, top:bottom, left:right]
        rows = np.flatnonzero((first <= places) & (places < first + planes))
        boxes, matched = map(torch.from_numpy, (corners[rows], places[rows] - first))
        results.append(replace(call, masks=canvas, boxes=boxes, matched=matched).stock())
        order.append(rows)
    return torch.cat(results)[torch.from_numpy(np.concatenate(order).argsort())]


def _spans_read(boxes: Array, places: Array, size: tuple[int, int]) -> Array:
    """`(masks, 4)` corners around all that `roi_align` reads of each mask.

    It widens a box to a pixel, moves each point into the image, and reads the pixels around that.
    `places` is `(boxes,)`, and numbers the masks from 0. `size` is their width and height.
    """
    if not np.abs(boxes).max() < _FARTHEST:
        raise Mismatch("a box is not finite, or is too large")
    low = np.full((places.max() + 1, 2), _FARTHEST, boxes.dtype)
    high = -low
    np.minimum.at(low, places, boxes[:, :2])
    np.maximum.at(high, places, np.maximum(boxes[:, 2:], boxes[:, :2] + 1))
    return np.hstack([low.clip(1, size) - 1, high.clip(0, size) + 3]).astype(np.int64)


def _probes(call: ProjectingCall, _: Traits, device: torch.device) -> list[ProjectingCall]:
    """Boxes that share a mask, cross each edge, lie outside, and have no area."""
    masks = probe_masks(23, 37, 43, device)
    steps = torch.arange(19, device=device)
    low = torch.stack([steps * 2.75 - 4, 39 - steps * 2.5], 1).float()
    sides = torch.stack([steps % 5 * 3.3, steps % 7 * 4.0 - 1], 1).float()
    boxes = torch.cat([low, low + sides], 1)
    small = replace(call, masks=masks, boxes=boxes, matched=steps**2 % 23, side=7)
    return [small, replace(small, masks=masks == 0)]


#: With these, `roi_align` checks its arguments, and chooses between kernels of the same formula.
_CHECKS = "_log_api_usage_once", "check_roi_boxes_shape", "convert_boxes_to_roi_format", "_pair"
_KERNELS = "_assert_has_ops", "_has_ops", "is_compile_supported", "_roi_align"

RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "projecting"),
    ignored=(*_CHECKS, *_KERNELS),
    probes=_probes,
    probes_on_gpu=True,
)
