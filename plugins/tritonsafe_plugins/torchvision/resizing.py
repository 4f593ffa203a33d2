"""`_resize_image_and_masks`: each pixel of a resized mask is a copy of its nearest source."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tritonsafe.experimental import KnownCode, Recognizer, Rows, Runner, Traits, take_rows
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.layout import as_array
from tritonsafe_kernels.masks.windows import windows
from tritonsafe_plugins.common.memory import Array
from tritonsafe_plugins.torchvision.masks import (
    MaskCall,
    blank,
    plain_bytes,
    probe_masks,
    require_room,
)

#: A mask of fewer pixels than this is resized in less time than it takes to find its window.
_WORTH_A_WINDOW = 2**13

#: NumPy copies full windows on one thread, about as fast as this many of torch's resize them.
_FEW_THREADS = 3


@dataclass(eq=False)
class ResizingCall(MaskCall):
    op = "_resize_image_and_masks"
    advice = "Lower the model's min_size and max_size, or crop the image"

    #: `(channels, height, width)`.
    image: Tensor
    min_size: float
    max_size: float
    #: The caller's own, in which the stock code replaces the masks.
    target: dict[str, Any]
    fixed_size: Sequence[int] | None
    #: A fork's further arguments.
    rest: tuple[Any, ...] = ()

    def stock_with(self, target: dict[str, Any] | None) -> Any:
        sizes = self.min_size, self.max_size
        return self.function(self.image, *sizes, target, self.fixed_size, *self.rest)

    def stock(self) -> Any:
        return self.stock_with({**self.target, "masks": self.masks})

    def part(self, rows: Rows) -> ResizingCall:
        return replace(self, masks=take_rows(self.masks, rows))

    def peak_bytes(self) -> float:
        """Floats at both sizes, and the result."""
        sides = self.image.shape[-2:]
        if self.fixed_size is None:
            growth = min(self.min_size / min(sides), self.max_size / max(sides)) ** 2
        else:
            growth = math.prod(self.fixed_size) / math.prod(sides)
        return float(self.masks.numel() * (4 + 5 * growth))

    def comparable(self, result: Any) -> Any:
        image, target = result
        return image, {key: x for key, x in target.items() if isinstance(x, Tensor)}

    def tensors(self) -> list[Tensor]:
        return [self.masks, self.image]


def read(
    function: FunctionType,
    image: Any,
    min_size: float,
    max_size: float,
    target: Any,
    fixed_size: Sequence[int] | None,
    *rest: Any,
) -> ResizingCall | None:
    masks: Any = target.get("masks") if isinstance(target, dict) else None
    if not all(isinstance(x, Tensor) and x.dim() >= 3 and x.numel() for x in (image, masks)):
        return None
    return ResizingCall(function, None, masks, image, min_size, max_size, target, fixed_size, rest)


def run(runner: Runner[ResizingCall], call: ResizingCall, stock: Callable[[], Any]) -> Any:
    """Known code puts the masks in the caller's target. A trial needs ours in another."""
    if not RECOGNIZER.is_known(call):
        return runner.run(call, stock)
    image, target = runner.run(call, stock)
    call.target["masks"] = target["masks"]
    return image, call.target


def resize(call: ResizingCall, _: Traits) -> tuple[Tensor, dict[str, Any]]:
    masks = plain_bytes(call.masks)
    if masks.shape[1:] != call.image.shape[1:]:
        raise Mismatch("the masks have another size than the image")
    image, _ = call.stock_with(None)
    has_windows = masks.device.type == "cpu" and masks[0].numel() >= _WORTH_A_WINDOW
    way = _resize_windows if has_windows else _resize_bytes
    return image, {**call.target, "masks": way(masks, *image.shape[1:])}


def _resize_bytes(masks: Tensor, height: int, width: int) -> Tensor:
    """From `(masks, ...)` to `(masks, height, width)` bytes, with no floats in between."""
    require_room(masks.numel() + len(masks) * height * width, masks.device)
    return F.interpolate(masks.byte()[:, None], (height, width))[:, 0]


def _sources(length: int, resized: int) -> Array:
    """`(resized,)`: where each pixel along one axis is copied from, by torch's rounding."""
    places = torch.arange(length, dtype=torch.float32, device="cpu").view(1, 1, 1, -1)
    return F.interpolate(places, (1, resized)).flatten().long().numpy()


def _resize_windows(masks: Tensor, height: int, width: int) -> Tensor:
    """The same, for which only what is occupied is copied."""
    originals = as_array(masks)
    occupied = windows(originals)
    area = (occupied[:, 1::2] - occupied[:, ::2]).prod(1).sum()
    if area > masks.numel() / 2 and torch.get_num_threads() > _FEW_THREADS:
        return _resize_bytes(masks, height, width)

    result = blank((len(masks), height, width), torch.uint8, masks.device)
    rows, columns = _sources(masks.shape[1], height), _sources(masks.shape[2], width)
    covered = np.hstack([rows.searchsorted(occupied[:, :2]), columns.searchsorted(occupied[:, 2:])])
    for mask, resized, (top, bottom, left, right) in zip(
        originals, as_array(result), covered.tolist()
    ):
        window = mask[rows[top:bottom]].take(columns[left:right], 1)
        if masks.dtype == torch.bool:  # PIL's true is 255, which torch's releases read differently
            window = torch.from_numpy(window).float().byte().numpy()
        resized[top:bottom, left:right] = window
    return result


def _probes(call: ResizingCall, _: Traits, device: torch.device) -> list[ResizingCall]:
    """Masks that grow, shrink and change shape, on both sides of `_WORTH_A_WINDOW`."""
    masks = probe_masks(17, 83, 101, device)
    image = masks[-3:] / 255
    base = replace(call, masks=masks, image=image, target=call.target or {}, fixed_size=None)
    return [
        replace(base, min_size=111, max_size=200),
        replace(base, min_size=111, max_size=45, masks=masks > 0),
        replace(base, masks=masks[:, :31, :47], image=image[:, :31, :47], fixed_size=(20, 62)),
    ]


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "resizing"),
    ignored=("_get_shape_onnx", "_fake_cast_onnx"),
    probes=_probes,
    probes_on_gpu=True,
)
