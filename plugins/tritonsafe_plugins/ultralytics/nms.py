"""`nms_rotated`, and from 8.3.190 `TorchNMS.fast_nms`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from tritonsafe_plugins.common.arguments import parameters_of
from tritonsafe_plugins.ultralytics.suppression import Nms


class YoloNms(Nms):
    table = "ultralytics:nms"

    @classmethod
    def call(cls, _: str, stock: Any, boxes: Any, /, *args: Any, **extra: Any) -> Any:
        as_called = partial(stock, boxes, *args, **extra)
        scores, threshold, *rest = args if len(args) > 1 else (None, None)
        options = {**dict(zip(parameters_of(stock)[2:], rest)), **extra}
        is_usual = (
            options.get("use_triu", True)  # the other form is for export, and writes to the scores
            and isinstance(boxes, Tensor)
            and isinstance(scores, Tensor)
            and isinstance(threshold, (int, float, np.floating))
            and boxes.dim() == 2
            and scores.shape == boxes.shape[:1]
        )
        if not is_usual:
            return as_called()
        iou = options.get("iou_func") or stock.__globals__.get("batch_probiou")
        nms = cls(stock, iou, options, threshold, columns=boxes.shape[1])
        return nms(boxes, scores, threshold, as_called=as_called)

    @classmethod
    def example(cls, _: str, stock: Any) -> Nms:
        iou = stock.__globals__.get("batch_probiou")
        options = {"iou_func": iou} if "iou_func" in parameters_of(stock) else {}
        return cls(stock, iou, options, threshold=0.7, columns=5)
