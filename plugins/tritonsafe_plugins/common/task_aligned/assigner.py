"""What its adapters share: the probes, and the stock code in pieces."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe._patches.pieces.chunking import next_safe, risky_lengths
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common import scenes
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.assigner import Assigner
from tritonsafe_plugins.common.lists import numbered
from tritonsafe_plugins.common.task_aligned.memory import BatchNeed


class TaskAligned(Assigner):
    """It is given `scores`, `predicted`, `points`, and the padded `labels`, `boxes` and `mask`."""

    need: BatchNeed  # type: ignore[assignment]
    _pieces_are_images = True

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        if not (isinstance(given.boxes, Tensor) and given.boxes.dim() == 3):
            raise Mismatch("the boxes are not a padded batch")
        return super().run(given, as_called)

    def shape(self, given: Given) -> tuple[int, ...]:
        return (*given.boxes.shape[:2], len(given.points))

    def stock_bytes(self, given: Given) -> float:
        images, boxes, anchors = self.shape(given)
        return boxes and self.need.stock(images, boxes, anchors, classes=given.scores.shape[-1])

    def padded_probe(self, classes: int) -> Given:
        every = scenes.with_an_empty_image(self.probe_device)

        def padded(tensors: list[Tensor]) -> Tensor:
            return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)

        columns = [column % scenes.CLASSES for column in range(classes)]
        return Given(
            scores=torch.stack([x.scores[:, columns] for x in every]),
            predicted=torch.stack([x.predicted for x in every]),
            points=every[0].points,
            strides=every[0].strides,
            labels=padded([x.labels[:, None] % classes for x in every]),
            boxes=padded([x.boxes for x in every]),
            mask=padded([torch.ones_like(x.boxes[:, :1]) for x in every]),
            extra={},
        )

    def in_pieces(self, stock: Any, scratch: int, given: Given) -> Any:
        """Each image, without most of the padding after its last box. One image must fit."""
        if given.mask is None:
            raise Mismatch("it is one image already")
        is_real = given.mask[..., 0].bool()
        ends = (is_real * numbered(is_real.shape[1], is_real)).amax(1).add(1).tolist()
        avoid = risky_lengths(given.scores, given.predicted, given.points)
        found = [stock(part(given, n, slice(next_safe(end, avoid)))) for n, end in enumerate(ends)]
        return tuple(map(torch.cat, zip(*found)))


def part(given: Given, image: int, boxes: slice | Tensor) -> Given:
    """The extra arguments are per image, and per box too if their names start with `gt_`."""
    one = slice(image, image + 1)
    extra = {k: x[one, boxes] if k.startswith("gt_") else x[one] for k, x in given.extra.items()}
    truth = {name: getattr(given, name)[one, boxes] for name in ("labels", "boxes", "mask")}
    return given.but(scores=given.scores[one], predicted=given.predicted[one], extra=extra, **truth)
