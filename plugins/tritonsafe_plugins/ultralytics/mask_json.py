"""`SegmentationValidator.pred_to_json`, with the run lengths of `encode_masks`."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Callable, Iterator

import torch

import tritonsafe
from tritonsafe.experimental import Call, KnownCode, Recognizer, Runner, Traits
from tritonsafe_plugins.common.counting import require_binary
from tritonsafe_plugins.common.installed import class_of
from tritonsafe_plugins.common.mask_loss.loss import scattered
from tritonsafe_plugins.ultralytics.mask_scores import has_masks


@dataclass(eq=False)
class JsonCall(Call):
    """Its result is the image's entries, which are not yet in the validator's list."""

    op = "encode_masks"

    predicted: dict[str, Any]
    image: dict[str, Any]

    def stock(self) -> Any:
        twin = self.twin()
        self.function(twin, self.predicted, self.image)
        return twin.jdict

    def twin(self) -> Any:
        validator = copy.copy(self.owner)
        validator.jdict = []
        return validator

    def peak_bytes(self) -> float:
        return float(2 * self.predicted["masks"].numel())

    def describe(self) -> str:
        return f"{len(self.predicted['masks']):,} masks"

    def is_exact(self) -> bool:
        return RECOGNIZER.is_known(self)


def read(function: FunctionType, validator: Any, predn: Any, pbatch: Any) -> JsonCall | None:
    is_usual = has_masks(predn) and predn["masks"].dtype == torch.uint8
    return JsonCall(function, validator, predn, pbatch) if is_usual else None


def run(runner: Runner[JsonCall], call: JsonCall, stock: Callable[[], Any]) -> Any:
    """For `around`. Code that is not known may change more than the list, so it gets no twin."""
    if not call.is_exact():
        return runner.run(call, stock)
    return call.owner.jdict.extend(runner.run(call))


def encoded(call: JsonCall, _: Traits) -> Any:
    masks, twin = call.predicted["masks"], call.twin()
    require_binary(masks)
    base: Any = super(class_of(call.function), twin)
    base.pred_to_json(call.predicted, call.image)
    for entry, runs in zip(twin.jdict, tritonsafe.encode_masks(masks)):
        entry["segmentation"] = {"size": runs["size"], "counts": runs["counts"].decode()}
    return twin.jdict


def _probes(call: JsonCall, _: Traits, __: torch.device) -> Iterator[JsonCall]:
    """A blank mask, a full one, and noise with short runs and with long."""
    masks = scattered(4, 30, 40, seed=0) > torch.tensor([2, -2, 0, 0.99])[:, None, None]
    boxes = scattered(4, 4, seed=1)
    classes = call.predicted["cls"][:1].cpu().expand(4)
    predicted = {"masks": masks.byte(), "bboxes": boxes, "conf": boxes[:, 0], "cls": classes}
    yield replace(call, predicted=predicted)


RECOGNIZER: Recognizer[JsonCall] = Recognizer(
    known=KnownCode(__name__, "mask_json"), methods=("pred_to_json",), probes=_probes
)
