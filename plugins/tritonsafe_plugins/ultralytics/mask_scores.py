"""`SegmentationValidator._process_batch`, from counts of pixels and with no floats of masks."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.experimental import (
    Call,
    Implementation,
    KnownCode,
    Recognizer,
    Runner,
    Traits,
    fits,
    is_plain,
    mask_overlaps,
    unwatched,
)
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.counting import EXACT_PIXELS, is_autocast, require_binary
from tritonsafe_plugins.common.installed import Function, class_of
from tritonsafe_plugins.ultralytics import validation

#: The default of `mask_iou`.
_EPSILON = 1e-7

#: Ours, for each label and prediction.
_PAIR_BYTES = 32


@dataclass(eq=False)
class _Call(Call):
    op = "match_predictions"

    #: Each has `(n,)` "cls", and `(n, height, width)` "masks".
    predicted: dict[str, Any]
    labelled: dict[str, Any]

    def stock(self) -> Any:
        return self.function(self.owner, self.predicted, self.labelled)

    def peak_bytes(self) -> float:
        return validation.Image({"preds": self.predicted, "batch": self.labelled}).peak_bytes()

    def describe(self) -> str:
        return f"{self.box_count():,} labels x {len(self.predicted['cls']):,} predictions"

    def box_count(self) -> int:
        return len(self.labelled["cls"])

    def comparable(self, result: Any) -> Any:
        return {name: torch.from_numpy(x) for name, x in result.items()}

    def is_exact(self) -> bool:
        labels, predictions = self.labelled["masks"], self.predicted["masks"]
        return (
            labels.dtype in (torch.bool, torch.float32)
            and (labels.shape[1:], labels.device) == (predictions.shape[1:], predictions.device)
            and math.prod(labels.shape[1:]) < EXACT_PIXELS
            and not is_autocast(labels.device.type)
            and RECOGNIZER.is_known(self)
        )


def process(stock: Function, validator: Any, /, *args: Any) -> Any:
    """Before 8.3.154 its arguments are tensors, and it is only rescued."""
    stock_or_rescue = partial(validation.process, stock, validator, *args)
    if len(args) == 2 and all(map(has_masks, args)) and not validation.is_piece(validator):
        return _RUNNER.run(_Call(unwatched(stock), validator, *args), stock_or_rescue)
    return stock_or_rescue()


def has_masks(objects: Any) -> bool:
    """Whether it is a dict that has some, with a class and a box for each."""
    masks = objects.get("masks") if isinstance(objects, dict) else None
    if not (isinstance(masks, Tensor) and is_plain(masks) and masks.dim() == 3):
        return False
    return masks.numel() > 0 and all(
        len(objects.get(x, ())) == len(masks) for x in ("cls", "bboxes")
    )


def from_counts(call: _Call, _: Traits) -> Any:
    validator, predicted, labelled = call.owner, call.predicted, call.labelled
    masks = labelled["masks"], predicted["masks"]
    if not fits(len(masks[0]) * len(masks[1]) * _PAIR_BYTES, masks[0].device):
        raise Mismatch("its IoUs do not fit")
    require_binary(*masks)
    base: Any = super(class_of(call.function), validator)
    of_boxes = base._process_batch(predicted, labelled)
    shared, of_labels, of_predictions = mask_overlaps(*masks)
    iou = shared.float() / ((of_labels[:, None] + of_predictions - shared).float() + _EPSILON)
    is_right = validator.match_predictions(predicted["cls"], labelled["cls"], iou)
    return {**of_boxes, "tp_m": is_right.cpu().numpy()}


def _probes(call: _Call, _: Traits, __: torch.device) -> Iterator[_Call]:
    """Each prediction has some of its label's 20 pixels, so IoUs land on all the thresholds."""
    counts = torch.arange(21, device="cpu")
    labels = torch.eye(21, device="cpu")[..., None].repeat(1, 1, 20)
    predictions = labels * (counts[:20] < counts[:, None, None])
    objects = {"cls": counts % 2.0, "bboxes": counts[:, None] + torch.tensor([0.0, 0, 2, 2])}
    twin = copy.copy(call.owner)
    twin.iouv = twin.iouv.cpu()
    predicted = {**objects, "masks": predictions.to(call.predicted["masks"].dtype)}
    yield replace(call, owner=twin, predicted=predicted, labelled={**objects, "masks": labels})


RECOGNIZER: Recognizer[_Call] = Recognizer(
    known=KnownCode(__name__, "mask_scores"),
    methods=("_process_batch", "match_predictions"),
    ignored=("box_iou", "linear_sum_assignment"),
    probes=_probes,
)

_RUNNER: Runner[_Call] = Runner([Implementation(from_counts, RECOGNIZER)])
