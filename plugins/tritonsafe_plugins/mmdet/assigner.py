"""What the calls of mmdet's assigners share.

mmdet 3 is given an image's predictions and its ground truth as two `InstanceData`, and mmdet 2 is
given their tensors one by one.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from tritonsafe.experimental import Call
from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_plugins.common import sparse
from tritonsafe_plugins.common.assigners import refuse_float64, require_float32, size_in_words
from tritonsafe_plugins.common.scenes import Scene

A = TypeVar("A", bound="AssignCall")


class _Instances(SimpleNamespace):
    """As much of mmengine's `InstanceData` as assigners use."""

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))


def instances(**fields: Any) -> _Instances | None:
    """One with the fields that are not None, if there are any."""
    present = {name: x for name, x in fields.items() if x is not None}
    return _Instances(**present) if present else None


def is_mmdet_2(assign: FunctionType) -> bool:
    return ".core.bbox." in assign.__globals__["__name__"]


def plain(boxes: Any) -> Any:
    """The tensor of one of mmdet 3's box objects. Anything else is left as it is."""
    return getattr(boxes, "tensor", boxes)


@dataclass(eq=False)
class AssignCall(Call):
    """For one image. Its owner is the assigner."""

    op = "assign"

    #: `(anchors, 4)`: corners, or else a point and its strides.
    priors: Tensor
    #: `(boxes, 4)` or a box object, and `(boxes,)` or None.
    boxes: Any
    labels: Any
    #: `(regions, 4)`, or None.
    ignored: Any = None
    #: `(anchors, 4)` and `(anchors, classes)`, or None.
    predicted: Any = None
    scores: Any = None
    #: `(boxes, height, width)`, or None.
    masks: Any = None
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_instances(
        cls: type[A],
        function: FunctionType,
        assigner: Any,
        predictions: Any,
        truth: Any,
        ignored: Any,
        **more: Any,
    ) -> A:
        """From mmdet 3's arguments."""
        priors: Any = getattr(predictions, "priors", None)
        return cls(
            function,
            assigner,
            priors=priors,
            boxes=getattr(truth, "bboxes", None),
            labels=getattr(truth, "labels", None),
            ignored=getattr(ignored, "bboxes", None),
            predicted=getattr(predictions, "bboxes", None),
            scores=getattr(predictions, "scores", None),
            masks=getattr(truth, "masks", None),
            **more,
        )

    def as_instances(self) -> tuple[Any, Any, Any]:
        """The reverse: the predictions, the ground truth, and the regions to ignore."""
        return (
            instances(priors=self.priors, bboxes=self.predicted, scores=self.scores),
            instances(bboxes=self.boxes, labels=self.labels, masks=self.masks),
            instances(bboxes=self.ignored),
        )

    def describe(self) -> str:
        return size_in_words(len(self.boxes), len(self.priors))

    def box_count(self) -> int:
        return len(self.boxes)

    def comparable(self, result: Any) -> Any:
        metrics = getattr(result, "assign_metrics", None)
        return result.num_gts, result.gt_inds, result.max_overlaps, result.labels, metrics


def counted(call: A) -> A:
    """For a `read`: the call, once its priors have been checked and its boxes counted."""
    if not isinstance(call.priors, Tensor):
        raise Mismatch("the priors are not a tensor")
    count_boxes(len(call.boxes))
    return call


def with_scene(call: A, scene: Scene, priors: Tensor) -> A:
    """The call with that scene's input, and `(priors, 4)`."""
    return replace(
        call,
        priors=priors,
        boxes=scene.boxes,
        labels=scene.labels,
        ignored=None,
        predicted=scene.predicted,
        scores=scene.scores,
        masks=None,
        options={},
    )


def functions(call: Call) -> dict[str, Any]:
    """For `Recognizer.functions`."""
    found: dict[str, Any] = {"target": call.function}
    if calculator := getattr(call.owner, "iou_calculator", None):
        found["iou_calculator"] = type(calculator).__call__
    return found


def iou_dtype(call: Call) -> str | None:
    """For `Recognizer.settings`."""
    return getattr(_calculator(call), "dtype", None)


def _calculator(call: Call) -> Any:
    """mmdet 2's SimOTA has none of its own."""
    return getattr(call.owner, "iou_calculator", None) or call.function.__globals__["bbox_overlaps"]


def require_usual(call: AssignCall) -> None:
    require_float32(boxes=call.boxes)
    if call.boxes.shape[1:] != (4,) or iou_dtype(call) == "fp16":
        raise Mismatch("the boxes are not upright, or their overlaps are computed in fp16")
    if call.labels is not None and call.labels.dtype != torch.int64:
        raise Mismatch("the labels are not int64")
    refuse_float64(*call.tensors())


def pair_iou(call: AssignCall, anchors: Tensor, anchor: Tensor, box: Tensor) -> Tensor:
    """`(pairs,)`: the installed IoU of those of the `(anchors, 4)` and of the call's boxes."""
    pairs = anchors.index_select(0, anchor), call.boxes.index_select(0, box)
    found: Tensor = _calculator(call)(*pairs, is_aligned=True)
    return found


def assign_result(call: AssignCall, box: Tensor, overlaps: Tensor) -> Any:
    """From each prior's box, or -1, and its overlap. Both are `(anchors,)`."""
    labels = None if call.labels is None else sparse.take_or(call.labels, box, -1)
    kind = call.function.__globals__["AssignResult"]
    return kind(len(call.boxes), box + 1, overlaps, labels=labels)
