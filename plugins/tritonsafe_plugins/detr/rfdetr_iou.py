"""`_compute_mask_iou`, by which rfdetr's validation matches masks for its F1 score."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tritonsafe.experimental import (
    Call,
    KnownCode,
    Recognizer,
    Traits,
    mask_overlaps,
    reimplement,
    scratch_bytes,
)
from tritonsafe_plugins.common import rows
from tritonsafe_plugins.common.counting import EXACT_PIXELS, is_autocast

#: From 1.11, it makes floats of this many masks of each side at a time.
_CHUNK = "_MASK_IOU_CHUNK"


@dataclass(eq=False)
class IouCall(Call):
    op = "mask_iou"
    #: Below this, stock's few ops are quicker than finding the masks' windows.
    min_bytes = 2**22

    #: `(N, height, width)`, and `(M, any height, any width)`.
    predicted: Tensor
    truth: Tensor

    @property
    def pixels(self) -> int:
        return self.predicted.shape[1] * self.predicted.shape[2]

    def stock(self) -> Any:
        return self.function(self.predicted, self.truth)

    def peak_bytes(self) -> float:
        counts = len(self.predicted), len(self.truth)
        chunk = self.function.__globals__.get(_CHUNK, max(counts))
        return 4.0 * self.pixels * sum(min(count, chunk) for count in counts)

    def box_count(self) -> float:
        return len(self.truth)

    def describe(self) -> str:
        count, height, width = self.predicted.shape
        return f"{count:,} x {len(self.truth):,} masks of {height} x {width}"

    def is_exact(self) -> bool:
        """Ours rounds the sum of two areas as stock does, so only each count must be exact."""
        return self.pixels <= 2 * EXACT_PIXELS and not is_autocast(self.predicted.device.type)


def _read(function: FunctionType, predicted: Any, truth: Any) -> IouCall | None:
    """Until 1.13, stock may refuse masks that are not contiguous, or none at all."""
    for masks in (predicted, truth):
        if not (isinstance(masks, Tensor) and masks.layout is torch.strided and masks.dim() == 3):
            return None
        if masks.is_complex() or masks.is_meta or not (masks.numel() and masks.is_contiguous()):
            return None
    return IouCall(function, None, predicted, truth) if predicted.device == truth.device else None


def iou_from_counts(call: IouCall, _: Traits) -> Tensor:
    """`(N, M)` float32. The counts go through float32 as stock's do."""
    truth = _resized(call.truth, call.predicted.shape[1:])
    shared, area, true_area = (x.float() for x in mask_overlaps(call.predicted, truth))
    union = area[:, None] + true_area - shared
    return shared / union.clamp(min=1)


def _resized(masks: Tensor, size: torch.Size) -> Tensor:
    if masks.shape[1:] == size:
        return masks
    step = max(1, scratch_bytes() // (4 * (masks[0].numel() + size.numel())))
    resized = masks.new_empty((len(masks), *size), dtype=torch.bool)
    for some, out in zip(masks.split(step), resized.split(step)):
        out.copy_(F.interpolate(some[:, None].float(), size)[:, 0])
    return resized


def _probes(call: IouCall, _: Traits, __: torch.device) -> list[IouCall]:
    """Blank, full and equal masks, values other than 0 and 1, and ground truth of another size."""
    values = torch.arange(35 * 9 * 11, device="cpu").view(35, 9, 11) ** 2 % 13 // 5
    values[0], values[1] = 0, 1
    masks, smaller = values > 0, values[:4, :7, :5].contiguous()
    pairs = (masks, masks[:5]), (values[:3] / 4, values), (masks, smaller)
    return [replace(call, predicted=a, truth=b) for a, b in pairs]


PATCH = reimplement(
    "rfdetr.evaluation.matching:_compute_mask_iou",
    reason=rows.FLOAT_MASKS,
    read=_read,
    implementations=[iou_from_counts],
    recognizer=Recognizer(known=KnownCode(__name__, "mask_iou"), probes=_probes, ignored=(_CHUNK,)),
    examples=lambda function: [IouCall.example(function)],
)
