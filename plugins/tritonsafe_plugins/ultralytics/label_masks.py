"""`SegmentationValidator._prepare_batch`, with the labels' masks as bools.

Stock makes floats of them, and interpolates those even if their size is right. Only code that we
know is given bools, and that reads them in `_process_batch` alone.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tritonsafe.experimental import (
    Call,
    Implementation,
    KnownCode,
    Recognizer,
    Runner,
    Traits,
    callers,
    fits,
    is_plain,
    is_replaced,
    unwatched,
)
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.masks.windows import windows
from tritonsafe_plugins.common.counting import require_binary
from tritonsafe_plugins.common.installed import Function, class_of
from tritonsafe_plugins.common.mask_loss.loss import scattered
from tritonsafe_plugins.ultralytics import validation

#: At these, interpolating zeros and ones rounds nothing, so it has one result in any window.
_EXACT_SCALES = 1 / 4, 1 / 2, 1, 2, 4, 8


@dataclass(eq=False)
class _Call(Call):
    op = "prepare_masks"
    min_bytes = 2**22

    image: int
    batch: dict[str, Any]

    def stock(self) -> Any:
        return self.function(self.owner, self.image, self.batch)

    def peak_bytes(self) -> float:
        return self.box_count() * validation.bytes_per_label(self.owner, self.batch)

    def describe(self) -> str:
        return f"about {self.box_count():,} masks"

    def box_count(self) -> int:
        """The batch's mean, since the image's own count takes a host sync."""
        return len(self.batch["batch_idx"]) // len(self.batch["img"])

    def comparable(self, result: Any) -> Any:
        return {**result, "masks": result["masks"].bool()}

    def is_exact(self) -> bool:
        masks, size = self.batch["masks"], self.size()
        scales = {new / old for new, old in zip(size, masks.shape[1:])}
        return (
            is_plain(masks)
            and masks.dtype == torch.float32
            and any(scales == {x} for x in (_EXACT_SCALES if masks.device.type == "cpu" else [1]))
            and RECOGNIZER.is_known(self)
            and _takes_bools(self.owner)
        )

    def size(self) -> list[int]:
        """That of the predicted masks."""
        stride = 1 if validation.has_native_masks(self.owner) else 4
        return [side // stride for side in self.batch["img"].shape[2:]]


def _takes_bools(validator: Any) -> bool:
    """Our `_process_batch` does, and so does ultralytics' own confusion matrix unless it draws."""
    if validator.args.plots:
        matrix = getattr(validator.confusion_matrix.process_batch, "__globals__", {})
        is_own = matrix.get("__name__", "").endswith(".utils.metrics")
        if not is_own or getattr(validator.args, "visualize", False):
            return False
    return is_replaced(type(validator)._process_batch)


def prepare(stock: Function, validator: Any, image: int, batch: dict[str, Any]) -> Any:
    stock_or_rescue = partial(validation.prepare, stock, validator, image, batch)
    if any(frame.f_code.co_name == "update_metrics" for frame in callers()):
        return _RUNNER.run(_Call(unwatched(stock), validator, image, batch), stock_or_rescue)
    return stock_or_rescue()


def as_bools(call: _Call, _: Traits) -> Any:
    base: Any = super(class_of(call.function), call.owner)
    prepared, masks = base._prepare_batch(call.image, call.batch), call.batch["masks"]
    count, size = len(prepared["cls"]), call.size()
    if not count or not fits(count * (4 * masks[0].numel() + math.prod(size)), masks.device):
        raise Mismatch("the image has no labels, or their masks do not fit")
    if call.owner.args.overlap_mask:
        masks = _taken_apart(masks[call.image], count)
    else:
        masks = masks[call.batch["batch_idx"] == call.image]
        require_binary(masks)
    masks = masks.bool()
    return {**prepared, "masks": masks if list(masks.shape[1:]) == size else _resized(masks, size)}


def _taken_apart(numbers: Tensor, count: int) -> Tensor:
    """From a `(height, width)` map to the `(count, height, width)` masks of 1, 2, and so on."""
    wanted = torch.arange(1, count + 1, dtype=numbers.dtype, device=numbers.device)[:, None, None]
    if numbers.device.type == "cpu":  # where NumPy compares in a quarter of the time
        return torch.from_numpy(numbers.numpy() == wanted.numpy())
    return numbers == wanted


def _resized(masks: Tensor, size: Sequence[int]) -> Tensor:
    """Each mask is interpolated in its window, with a blank margin."""
    found = torch.from_numpy(np.zeros((len(masks), *size), np.bool_))
    scale, limits = size[0] / masks.shape[1], np.repeat(masks.shape[1:], 2)
    step = math.ceil(1 / scale)  # a window must start and end on a new pixel
    spans = ((windows(masks.numpy()) // step + [-1, 1, -1, 1]) * step).clip(0, limits)
    for mask, out, span in zip(masks, found, spans.tolist()):
        top, bottom, left, right = span
        part = mask[None, None, top:bottom, left:right].float()
        top, bottom, left, right = (int(x * scale) for x in span)
        part = F.interpolate(part, (bottom - top, right - left), None, "bilinear", False)
        torch.gt(part[0, 0], 0.5, out=out[top:bottom, left:right])
    return found


def _probes(call: _Call, _: Traits, __: torch.device) -> Iterator[_Call]:
    """The second image has three labels: a patch of noise, one on the edges, and a blank one."""
    numbers = torch.zeros(2, 24, 32, device="cpu")
    numbers[1, 9:15, 5:14] = scattered(6, 9, seed=0) > 0
    numbers[1, 19:, 25:] = 2 * (scattered(5, 7, seed=1) > -0.5)
    separate = torch.stack([numbers[1] == x for x in (1, 1, 2, 3)]).float()
    twin = copy.copy(call.owner)
    twin.device = numbers.device
    for scale in _EXACT_SCALES:
        stride = scale if validation.has_native_masks(twin) else 4 * scale
        batch = {
            "img": numbers.new_empty((2, 0, int(24 * stride), int(32 * stride))),
            "masks": numbers if twin.args.overlap_mask else separate,
            "batch_idx": numbers.new_tensor([0, 1, 1, 1]),
            "cls": numbers.new_zeros((4, 1)),
            "bboxes": numbers.new_ones((4, 4)),
            **dict.fromkeys(("ori_shape", "ratio_pad", "im_file"), "ab"),
        }
        yield replace(call, owner=twin, image=1, batch=batch)


RECOGNIZER: Recognizer[_Call] = Recognizer(
    known=KnownCode(__name__, "label_masks"),
    methods=("_prepare_batch", "update_metrics", "_process_batch", "scale_preds", "pred_to_json"),
    settings=lambda call: (call.owner.args.overlap_mask, validation.has_native_masks(call.owner)),
    ignored=("box_iou", "mask_iou"),
    probes=_probes,
)

_RUNNER: Runner[_Call] = Runner([Implementation(as_bools, RECOGNIZER)])
