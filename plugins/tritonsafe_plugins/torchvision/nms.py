"""`batched_nms`, given class ids on another device than the boxes.

Small input takes the coordinate trick, which moves the ids itself. Only the loop over classes
fails, so only that is patched, and other calls pay nothing. The loop takes over above 1,000 boxes,
or on a GPU above 25,000 from torchvision 0.22.
"""

from __future__ import annotations

from typing import Callable

from torch import Tensor

from tritonsafe.plugin import report_repair


def for_each_class(
    stock: Callable[..., Tensor], boxes: Tensor, scores: Tensor, ids: Tensor, threshold: float
) -> Tensor:
    """The stock code is tried first, because before torch 1.13 it takes an index from anywhere.

    `boxes` is `(boxes, 4)`, and `scores` and `ids` are `(boxes,)`.
    """
    try:
        return stock(boxes, scores, ids, threshold)
    except (RuntimeError, IndexError) as error:
        are_ids_elsewhere = ids.device != boxes.device == scores.device
        if not (are_ids_elsewhere and "same device" in str(error)):
            raise
        detail = f"class ids {tuple(ids.shape)} on {ids.device}; moved them to {boxes.device}"
        report_repair("batched_nms", detail, error)
    return stock(boxes, scores, ids.to(boxes.device), threshold)
