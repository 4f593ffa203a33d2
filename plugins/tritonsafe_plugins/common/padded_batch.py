"""A call of a task-aligned assigner: its probes, its rescue, and what its kernels are given."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Collection, TypeVar

import torch
from torch import Tensor

from tritonsafe.experimental import TASK_ALIGNED, Call, risky_lengths, safe_length, stock_on_piece
from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_kernels.claims.fallback import MOST
from tritonsafe_kernels.task_aligned.fallback import Batch, Rules
from tritonsafe_plugins.common import scenes
from tritonsafe_plugins.common.assigners import NARROW, size_in_words
from tritonsafe_plugins.common.sparse import arange_like

B = TypeVar("B", bound="PaddedBatch")


@dataclass(eq=False)
class PaddedBatch(Call):
    """Its owner is the assigner. Each image is padded to the boxes of the fullest."""

    op = "assign"

    #: `(images, anchors, classes)`.
    scores: Tensor
    #: `(images, anchors, 4)` corners, or 5 if they are rotated.
    predicted: Tensor
    #: `(anchors, 2)`.
    points: Tensor
    #: `(images, boxes, 1)`.
    labels: Tensor
    #: `(images, boxes, 4 or 5)`.
    boxes: Tensor
    #: `(images, boxes, 1)`, which is 0 for padding. YOLO-NAS has None if it is given one image.
    mask: Any
    #: The call's keywords. Each has a row for each image, and for each box too if it is `gt_...`.
    options: dict[str, Any]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of images, boxes and anchors."""
        return len(self.boxes), self.boxes.shape[1], len(self.points)

    def describe(self) -> str:
        images, boxes, anchors = self.shape
        return size_in_words(boxes, anchors, images)

    def box_count(self) -> int:
        return self.boxes.shape[1]

    def one_image(self: B, image: int, boxes: slice | Tensor) -> B:
        """A batch of that image, with those of its boxes."""
        one = slice(image, image + 1)
        return replace(
            self,
            scores=self.scores[one],
            predicted=self.predicted[one],
            labels=self.labels[one, boxes],
            boxes=self.boxes[one, boxes],
            mask=self.mask[one, boxes],
            options={
                name: x[one, boxes] if name.startswith("gt_") else x[one]
                for name, x in self.options.items()
            },
        )


def counted(call: B) -> B:
    """For a `read`: the call, once its boxes have been checked and counted."""
    if not (isinstance(call.boxes, Tensor) and call.boxes.dim() == 3):
        raise Mismatch("the boxes are not a padded batch")
    count_boxes(call.box_count())
    return call


def probe(call: B, classes: int, device: torch.device) -> B:
    """The call with a batch of the scenes in the place of its own."""
    every = scenes.with_an_empty_image(device)
    columns = [column % scenes.CLASSES for column in range(classes)]

    def padded(tensors: list[Tensor]) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)

    return replace(
        call,
        scores=torch.stack([x.scores[:, columns] for x in every]),
        predicted=torch.stack([x.predicted for x in every]),
        points=every[0].points,
        labels=padded([x.labels[:, None] % classes for x in every]),
        boxes=padded([x.boxes for x in every]),
        mask=padded([torch.ones_like(x.boxes[:, :1]) for x in every]),
        options={},
    )


def assign_by_image(call: PaddedBatch) -> tuple[Tensor, ...]:
    """The stock code on each image, without most of its padding. One image must fit."""
    if call.mask is None:
        raise Mismatch("it is one image already")
    is_real = call.mask[..., 0].bool()
    ends = (is_real * arange_like(is_real.shape[1], is_real)).amax(1).add(1).tolist()
    avoid = risky_lengths(call.scores, call.predicted, call.points)
    results = [
        stock_on_piece(call.one_image(image, slice(safe_length(end, avoid))))
        for image, end in enumerate(ends)
    ]
    return tuple(map(torch.cat, zip(*results)))


def topk_sizes(call: PaddedBatch) -> Collection[int]:
    """For `fused`. There are none unless the kernels take these shapes and dtypes."""
    assigner, scores, points, boxes = call.owner, call.scores, call.points, call.boxes
    if not all(isinstance(x, Tensor) for x in (scores, points, boxes, call.labels)):
        return ()
    sizes = {assigner.topk, getattr(assigner, "topk2", assigner.topk)}
    has_usual_shapes = (
        boxes.dim() == scores.dim() == 3
        and call.predicted.shape == (len(boxes), len(points), boxes.shape[2])
        and scores.shape[:2] == call.predicted.shape[:2]
        and points.shape[1:] == (2,)
        and call.labels.shape == (*boxes.shape[:2], 1)
        and (call.mask is None or call.mask.shape == call.labels.shape)
    )
    is_usual = (
        has_usual_shapes
        and all(x.device == boxes.device for x in call.tensors())
        and boxes.dtype == call.predicted.dtype == torch.float32
        and scores.dtype in NARROW
        and points.dtype in NARROW
        and max(sizes) <= len(points) <= MOST // max(1, len(boxes))
        and min(assigner.alpha, assigner.beta, assigner.eps) > 0
    )
    return sizes if is_usual else ()


def kernel_batch(call: PaddedBatch) -> Batch:
    labels = call.labels[..., 0].long()
    mask = torch.ones_like(call.labels, dtype=torch.bool) if call.mask is None else call.mask
    points, is_real = call.points.float(), mask[..., 0].bool()
    return Batch(call.scores, call.predicted, points, labels, is_real, call.boxes)


def kernel_rules(call: PaddedBatch, **own: Any) -> Rules:
    assigner = call.owner
    return Rules(assigner.topk, assigner.alpha, assigner.beta, assigner.eps, **own)


def launch(batch: Batch, rules: Rules) -> Any:
    """The kernels' `Targets`."""
    return TASK_ALIGNED("triton", batch.scores.device, batch, rules)
