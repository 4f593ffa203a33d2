"""Functions whose results for no rows have shapes that only they know.

Each is given one stand-in row, which is then cut from its results.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from tritonsafe.plugin import report_repair

Stock = Callable[..., Any]

FAST_NMS = "multi_bboxes multi_scores multi_coeffs score_thr iou_thr top_k max_num"
BBOX2BUCKET = (
    "proposals gt num_buckets scale_factor offset_topk offset_upperbound cls_ignore_neighbor"
)


def _on_one_row(call: Stock, tensors: Sequence[Tensor]) -> Any:
    if any(len(x) for x in tensors):
        return call(*tensors)
    shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
    report_repair("reshape", f"no rows in {shapes}; returned results with no rows")
    # Concatenating keeps the results in the graph, so every weight still gets its zero gradient.
    padded = [torch.cat([x, x.new_zeros((1, *x.shape[1:]))]) for x in tensors]
    return tuple(result[:0] for result in call(*padded))


def fast_nms(stock: Stock, boxes: Tensor, scores: Tensor, coeffs: Tensor, *rest: Any) -> Any:
    return _on_one_row(lambda *rows: stock(*rows, *rest), [boxes, scores, coeffs])


def bbox2bucket(stock: Stock, proposals: Tensor, boxes: Tensor, *rest: Any) -> Any:
    return _on_one_row(lambda *rows: stock(*rows, *rest), [proposals, boxes])


def reg_pred(stock: Stock, head: Any, x: Tensor, *layers: Any) -> Any:
    return _on_one_row(lambda rows: stock(head, rows, *layers), [x])
