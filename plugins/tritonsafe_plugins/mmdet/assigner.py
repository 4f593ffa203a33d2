"""What the adapters of mmdet's top-k assigners share."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common import lists
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.assigner import Assigner, refuse_float64, require_float32


class MmdetAssigner(Assigner):
    """It is given `priors`, `boxes` and `labels`, and may be given `predicted` and `scores`."""

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        if not isinstance(given.priors, Tensor):
            raise Mismatch("the priors are not a tensor")
        return super().run(given, as_called)

    def code(self) -> dict[str, Any]:
        own = getattr(self.owner, "iou_calculator", None)
        return {**super().code(), **({"iou_calculator": type(own).__call__} if own else {})}

    def settings(self) -> tuple[Any, ...]:
        return (*super().settings(), getattr(self.calculator, "dtype", None))

    @property
    def calculator(self) -> Any:
        """mmdet 2's SimOTA has none of its own."""
        own = getattr(self.owner, "iou_calculator", None)
        return own or self.method.__globals__["bbox_overlaps"]

    def shape(self, given: Given) -> tuple[int, ...]:
        return len(given.boxes), len(given.priors)

    def comparable(self, result: Any) -> Any:
        metrics = getattr(result, "assign_metrics", None)
        return result.num_gts, result.gt_inds, result.max_overlaps, result.labels, metrics

    def require_plain(self, given: Given) -> None:
        require_float32(boxes=given.boxes)
        if given.boxes.shape[1:] != (4,) or getattr(self.calculator, "dtype", None) == "fp16":
            raise Mismatch("the boxes are not upright, or their overlaps are computed in fp16")
        if given.labels is not None and given.labels.dtype != torch.int64:
            raise Mismatch("the labels are not int64")
        refuse_float64(*vars(given).values())

    def iou(self, anchors: Tensor, boxes: Tensor, anchor: Tensor, box: Tensor) -> Tensor:
        pairs = anchors.index_select(0, anchor), boxes.index_select(0, box)
        found: Tensor = self.calculator(*pairs, is_aligned=True)
        return found

    def result(self, given: Given, box: Tensor, overlaps: Tensor) -> Any:
        """From each prior's box, or -1."""
        kind = self.method.__globals__["AssignResult"]
        labels = None if given.labels is None else lists.at(given.labels, box, -1)
        return kind(len(given.boxes), box + 1, overlaps, labels=labels)
