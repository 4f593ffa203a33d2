"""What its fused adapters share."""

from __future__ import annotations

import abc
from typing import Any, Iterable

import torch
from torch import Tensor

from tritonsafe._ops.fused import TASK_ALIGNED
from tritonsafe_kernels.claims.fallback import MOST
from tritonsafe_kernels.task_aligned.fallback import Batch, Rules
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.fused import NARROW, Fused


class FusedTaskAligned(Fused):
    kernel = TASK_ALIGNED

    @abc.abstractmethod
    def suits(self, given: Given) -> bool: ...

    def ks(self, given: Given) -> Iterable[int]:
        scores, points, boxes = given.scores, given.points, given.boxes
        if not all(isinstance(x, Tensor) for x in (scores, points, boxes, given.labels)):
            return ()
        ks = {self.owner.topk, getattr(self.owner, "topk2", self.owner.topk)}
        is_usual = (
            boxes.dim() == scores.dim() == 3
            and given.predicted.shape == (len(boxes), len(points), boxes.shape[2])
            and scores.shape[:2] == given.predicted.shape[:2]
            and points.shape[1:] == (2,)
            and all(
                x.shape == (*boxes.shape[:2], 1)
                for x in (given.labels, given.mask)
                if x is not None
            )
            and all(x.device == boxes.device for x in vars(given).values() if isinstance(x, Tensor))
            and boxes.dtype == given.predicted.dtype == torch.float32
            and scores.dtype in NARROW
            and points.dtype in NARROW
            and max(ks) <= len(points) <= MOST // max(1, len(boxes))
            and min(self.owner.alpha, self.owner.beta, self.owner.eps) > 0
        )
        return ks if is_usual and self.suits(given) else ()

    def batch(self, given: Given, **rotated: Any) -> Batch:
        labels = given.labels[..., 0].long()
        mask = torch.ones_like(given.labels, dtype=torch.bool) if given.mask is None else given.mask
        tensors = given.scores, given.predicted, given.points.float(), labels, mask[..., 0].bool()
        return Batch(*tensors, given.boxes, **rotated)

    def rules(self, **own: Any) -> Rules:
        return Rules(self.owner.topk, self.owner.alpha, self.owner.beta, self.owner.eps, **own)
