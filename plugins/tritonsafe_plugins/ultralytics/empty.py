"""No boxes for SAM, and fewer anchors than a head would keep."""

from __future__ import annotations

import copy
from typing import Any, Sequence

import numpy as np
from torch import Tensor

from tritonsafe.experimental import unwatched
from tritonsafe.plugin import report_repair
from tritonsafe_plugins.common.empty import stock_or
from tritonsafe_plugins.common.installed import Function, by_name


def prompts(stock: Function, predictor: Any, /, *args: Any) -> Any:
    """Beside points or masks, no boxes could mean either no prompts or ones without a box."""
    named = by_name(stock, args)
    boxes = named["bboxes"]
    is_empty = isinstance(boxes, (list, tuple, np.ndarray, Tensor)) and not len(boxes)
    if not is_empty or named["points"] is not None or named["masks"] is not None:
        return stock(predictor, *args)

    def repair() -> Any:
        # Only the model knows its results' shapes and dtypes.
        results = stock(predictor, *{**named, "bboxes": [[0, 0, 1, 1]]}.values())
        report_repair("view", "SAM was given no boxes; returned no masks")
        return tuple(result[:0] for result in results)

    return stock_or(lambda: stock(predictor, *args), repair)


def scale_masks(stock: Function, masks: Tensor, shape: Sequence[int], /, *rest: Any) -> Any:
    if masks.dim() != 4 or masks.shape[1] or masks.shape[2:] == tuple(shape[:2]):
        return stock(masks, shape, *rest)

    def repair() -> Any:
        report_repair("interpolate", f"{tuple(masks.shape)} has no masks to scale; returned none")
        return masks.new_zeros((len(masks), 0, *shape[:2]))

    return stock_or(lambda: stock(masks, shape, *rest), repair)


def _keep_all(wanted: int, anchors: int) -> None:
    report_repair("topk", f"the best {wanted:,} of {anchors:,} anchors were asked for; kept all")


def detections(stock: Function, predictions: Tensor, wanted: int, classes: int) -> Any:
    """The post-processing of YOLOv10 and its forks, on `(images, anchors, 4 + classes)`."""
    anchors = predictions.shape[1]
    try:
        return unwatched(stock)(predictions, wanted, classes)
    except RuntimeError as error:
        if wanted <= anchors or "out of range" not in str(error):
            raise
    _keep_all(wanted, anchors)
    return stock(predictions, anchors, classes)


def queries(stock: Function, decoder: Any, features: Any, /, *rest: Any) -> Any:
    """RT-DETR makes a query of each of its best anchors."""
    anchors = sum(x.shape[-2] * x.shape[-1] for x in features)
    if anchors < decoder.num_queries and not decoder.learnt_init_query:
        _keep_all(decoder.num_queries, anchors)
        decoder = copy.copy(decoder)
        decoder.num_queries = anchors
    return stock(decoder, features, *rest)
