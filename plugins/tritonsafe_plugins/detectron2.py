"""detectron2: anchor matching without the matrix, and `nonzero` past INT_MAX."""

from __future__ import annotations

import math
from typing import Any, Callable

from torch import Tensor

import tritonsafe
from tritonsafe import Fuse, Plugin, Replace
from tritonsafe.plugin import Mismatch, count_boxes, expect, report_repair
from tritonsafe_plugins import _matching

_MATCHER = "detectron2.modeling.matcher:Matcher"


def _require_stock(iou: Any, matcher: Any, rotated: bool) -> None:
    module = "rotated_boxes" if rotated else "boxes"
    _matching.require_stock(iou, f"detectron2.structures.{module}:pairwise_iou")
    _matching.require_stock(
        type(matcher).__call__,
        f"{_MATCHER}.__call__",
        only="all allow_low_quality_matches dim int64 int8 labels max new_full numel "
        "set_low_quality_matches_ size thresholds torch zip",
    )
    _matching.require_stock(
        matcher.set_low_quality_matches_,
        f"{_MATCHER}.set_low_quality_matches_",
        only="max nonzero_tuple",
    )
    if (matcher.thresholds[0], matcher.thresholds[-1]) != (-math.inf, math.inf):
        raise Mismatch("the matcher's thresholds do not run from -inf to inf")


def _match(iou: Callable[[Any, Any], Tensor], matcher: Any, boxes: Any, anchors: Any) -> Any:
    count_boxes(len(boxes))
    tensors: list[Any] = [getattr(given, "tensor", None) for given in (boxes, anchors)]
    if not _matching.is_worth_fusing(*tensors):
        return NotImplemented
    rotated = tensors[0].shape[1] == 5
    _require_stock(iou, matcher, rotated)
    if any(
        type(given).__module__.rpartition(".")[0] != "detectron2.structures"
        for given in (boxes, anchors)
    ):
        raise Mismatch("the boxes are of a subclass, which may have its own area")
    kind = type(boxes)
    thresholds, labels = tuple(matcher.thresholds[1:-1]), tuple(matcher.labels)
    low_quality = "ties" if matcher.allow_low_quality_matches else None

    def rotated_iou(boxes: Tensor, anchors: Tensor) -> Tensor:
        matrix = iou(kind(boxes), kind(anchors))
        return matrix.masked_fill_((matrix < 0) | (matrix == math.inf), math.nan)

    def ours(boxes: Tensor, anchors: Tensor) -> tuple[Tensor, ...]:
        found = tritonsafe.match_boxes(
            *(boxes, anchors),
            thresholds=thresholds,
            labels=labels,
            low_quality=low_quality,
            iou=rotated_iou if rotated else None,
        )
        if found.iou.sum().isnan():
            raise Mismatch("an overlap was not a number, which the stock matcher asserts against")
        return found

    def stock(boxes: Tensor, anchors: Tensor) -> tuple[Tensor, ...]:
        matrix = iou(kind(boxes), kind(anchors))
        return (*matcher(matrix), matrix.amax(0) + 0)

    identity = iou, type(matcher), thresholds, labels, low_quality
    _matching.require_agreement(identity, ours, stock, columns=4 + rotated)
    suits_kernel = not rotated and len(thresholds) <= 3
    found = _matching.stock_while_it_fits(
        lambda: matcher(iou(boxes, anchors)), tensors[0], tensors[1], suits_kernel
    )
    return found or tuple(_matching.run(ours, stock, *tensors)[:2])


def _nonzero_tuple(stock: Callable[[Tensor], Any], x: Tensor) -> Any:
    if x.numel() <= _matching.LARGE:
        return stock(x)
    if x.numel() >= _matching.INT_MAX:
        report_repair("nonzero", f"{tuple(x.shape)} has over INT_MAX elements; used 64-bit offsets")
    return tritonsafe.nonzero(x, as_tuple=True)


def _fuse(target: str, iou: str, matcher: str) -> Fuse:
    reason = "the boxes x anchors matrix of a crowded image overflows memory or nonzero"
    return Fuse(
        f"detectron2.modeling.{target}",
        reason,
        iou,
        f"self.{matcher}",
        _match,
        under_compile="break",
    )


plugin = Plugin(
    "detectron2",
    [
        _fuse(
            "proposal_generator.rpn:RPN.label_and_sample_anchors", "pairwise_iou", "anchor_matcher"
        ),
        _fuse(
            "proposal_generator.rrpn:RRPN.label_and_sample_anchors",
            "pairwise_iou_rotated",
            "anchor_matcher",
        ),
        _fuse("meta_arch.retinanet:RetinaNet.label_anchors", "pairwise_iou", "anchor_matcher"),
        _fuse(
            "roi_heads.roi_heads:ROIHeads.label_and_sample_proposals",
            "pairwise_iou",
            "proposal_matcher",
        ),
        _fuse(
            "roi_heads.rotated_fast_rcnn:RROIHeads.label_and_sample_proposals",
            "pairwise_iou_rotated",
            "proposal_matcher",
        ),
        _fuse(
            "roi_heads.cascade_rcnn:CascadeROIHeads._match_and_label_boxes",
            "pairwise_iou",
            "proposal_matchers[stage]",
        ),
        Replace(
            f"{_MATCHER}.set_low_quality_matches_",
            "nonzero fails on a ready matrix of over INT_MAX elements",
            _matching.in_row_chunks,
            expect(params="self match_labels match_quality_matrix", only="max nonzero_tuple"),
            under_compile="break",
        ),
        Replace(
            "detectron2.layers.wrappers:nonzero_tuple",
            "nonzero fails past INT_MAX elements",
            _nonzero_tuple,
            expect(params="x", uses="nonzero", only="torch jit is_scripting dim unsqueeze unbind"),
            under_compile="break",
        ),
    ],
)
