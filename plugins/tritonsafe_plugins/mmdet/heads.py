"""What the fused targets of `RTMDetHead` and of mmdet 3's `YOLOXHead` share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Hashable, Iterable, Sequence, TypeVar

import torch
from torch import Tensor

from tritonsafe.experimental import Call, Recognizer
from tritonsafe.plugin import count_boxes
from tritonsafe_kernels.dynamic_k.costs import Batch, Rules
from tritonsafe_kernels.layout import device_table
from tritonsafe_plugins.common import fused_heads, memory, scenes
from tritonsafe_plugins.common.assigners import NARROW, size_in_words
from tritonsafe_plugins.common.installed import methods_in_force
from tritonsafe_plugins.mmdet import dynamic_k
from tritonsafe_plugins.mmdet.assigner import AssignCall

H = TypeVar("H", bound="HeadCall")

#: The least union of `bbox_overlaps`.
_LEAST_UNION = 1e-6


@dataclass(eq=False)
class HeadCall(Call):
    """For a whole batch. Its owner is the head."""

    op = "assign"
    model: ClassVar[memory.PerImage]
    #: The call of the head's assigner, and that assigner's recognizer.
    assign_call: ClassVar[type[AssignCall]]
    assign_recognizer: ClassVar[Recognizer[Any]]

    #: `(images, anchors, classes)` logits, and `(images, anchors, 4)` corners.
    scores: Tensor
    predicted: Tensor
    #: For each image: its `InstanceData`, its meta information, and its regions to ignore.
    truth: Sequence[Any]
    metas: Sequence[Any]
    ignored: Sequence[Any] | None

    @property
    def box_counts(self) -> list[int]:
        return [len(x.bboxes) for x in self.truth]

    def of_assigner(self, **fields: Any) -> AssignCall:
        """A call of the head's assigner that has only these arguments."""
        assigner = self.owner.assigner
        return self.assign_call.example(type(assigner).assign, assigner, **fields)

    def peak_bytes(self) -> float:
        """That of the fullest image, since stock takes one at a time."""
        return self.model.peak(self.box_count(), self.predicted.shape[1], self.owner.num_classes)

    def describe(self) -> str:
        return size_in_words(self.box_count(), self.predicted.shape[1], len(self.truth))

    def box_count(self) -> int:
        return max(self.box_counts)


def functions(call: HeadCall) -> dict[str, Any]:
    """For `Recognizer.functions`: those of the assigner, the sampler and the head."""
    of_assigner, sample = call.of_assigner(), call.owner.sampler.sample
    found = call.assign_recognizer.installed(of_assigner)
    del found["target"]
    return {
        **found,
        "assign": call.owner.assigner.assign,
        "sample": sample,
        "AssignResult": of_assigner.function.__globals__.get("AssignResult").__init__,  # type: ignore[misc]
        "SamplingResult": sample.__globals__.get("SamplingResult").__init__,
        "target": call.function,
        **methods_in_force(call.owner, ["_get_targets_single", "_get_l1_target"]),
    }


def assigner_settings(call: HeadCall) -> Hashable:
    return call.assign_recognizer.all_settings(call.of_assigner())


def topk_sizes(call: HeadCall, most: int) -> Iterable[int]:
    """For `fused`. There are none unless the kernels take these shapes, dtypes and settings."""
    head, assigner = call.owner, call.owner.assigner
    if not fused_heads.suits_kernels(call.predicted, head.num_classes):
        return ()
    images, anchors, columns = call.predicted.shape
    is_usual = (
        call.scores.shape == (images, anchors, head.num_classes)
        and call.scores.dtype in NARROW
        and (columns, len(call.truth)) == (4, images)
        and all(_is_usual(x.bboxes, x.labels, call.predicted.device) for x in call.truth)
        and getattr(getattr(assigner, "iou_calculator", None), "dtype", "fp16") != "fp16"
        and min(getattr(assigner, name, 0) for name in ("iou_weight", "cls_weight")) >= 0
    )
    return fused_heads.topk_sizes(most) if is_usual and any(call.box_counts) else ()


def _is_usual(boxes: Any, labels: Tensor, device: torch.device) -> bool:
    """`boxes` should be `(boxes, 4)`, and `labels` `(boxes,)`."""
    return (
        isinstance(boxes, Tensor)
        and (boxes.shape, boxes.dtype) == ((*labels.shape, 4), torch.float32)
        and (labels.dim(), labels.dtype) == (1, torch.int64)
        and boxes.device == labels.device == device
    )


def count_each_image(call: HeadCall) -> None:
    """As the patch of the assigner would have."""
    for count in call.box_counts:
        count_boxes(count)


def with_scenes(call: H, device: torch.device) -> tuple[H, Tensor]:
    """The call with a batch of the scenes, and their `(anchors, 4)` priors."""
    every, kind = scenes.with_an_empty_image(device), call.function.__globals__["InstanceData"]
    small = replace(
        call,
        owner=scenes.with_few_classes(call.owner),
        scores=torch.stack([x.scores.logit() for x in every]),
        predicted=torch.stack([x.predicted for x in every]),
        truth=[kind(bboxes=x.boxes, labels=x.labels) for x in every],
        metas=[{"img_shape": (scenes.SIDE, scenes.SIDE)}] * len(every),
        ignored=[None] * len(every),
    )
    return small, every[0].priors()


def assign(
    call: HeadCall, priors: Tensor, is_valid: Tensor, centres: Tensor | None = None, **rules: Any
) -> tuple[Any, Tensor]:
    """The kernels' `Targets`, and the `(boxes,)` number that each box has in its image.

    Args:
        priors: `(anchors, 4)`.
        is_valid: `(images, anchors)`.
        centres: `(boxes, 2)`, if they are not those of the boxes.
        rules: those that are not the same for both heads.
    """
    counts = call.box_counts
    table = [image for image, count in enumerate(counts) for _ in range(count)]
    table += (number for count in counts for number in range(count))
    images, numbers = device_table(table, priors.device).view(2, -1)
    corners = torch.cat([x.bboxes for x in call.truth])
    batch = Batch(
        images=images,
        labels=torch.cat([x.labels for x in call.truth]),
        corners=corners,
        centres=(corners[:, :2] + corners[:, 2:]) / 2 if centres is None else centres,
        areas=_areas(corners),
        priors=priors.float(),
        is_valid=is_valid,
        predicted_areas=_areas(call.predicted),
        predicted=call.predicted.float(),
        scores=call.scores,
    )
    all_rules = Rules(
        iou_weight=call.owner.assigner.iou_weight,
        eps=dynamic_k.epsilon(call.of_assigner()),
        least_union=_LEAST_UNION,
        **rules,
    )
    return fused_heads.launch(batch, all_rules), numbers


def _areas(corners: Tensor) -> Tensor:
    """From `(..., 4)` to `(...)`."""
    sides = corners[..., 2:] - corners[..., :2]
    return (sides[..., 0] * sides[..., 1]).float()
