"""detectron2: anchor matching without the matrix, and `nonzero` past INT_MAX."""

from __future__ import annotations

import copy
import logging
import math
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

import tritonsafe
from tritonsafe import Fuse, Plugin, Replace
from tritonsafe._dispatch.limits import INT_MAX, LARGE_MASK
from tritonsafe.plugin import Mismatch, count_boxes, expect, report_repair
from tritonsafe_plugins._adapters import batches as _batches
from tritonsafe_plugins._adapters import logs as _logs
from tritonsafe_plugins._families import stock_memory as _stock_memory
from tritonsafe_plugins._families.matching import algorithm as _matching

#: Every version from 2019 on.
_KNOWN = {
    "iou": "ae1516fda0 d3e42247f7 1f7348b2a4 db6d33afee",
    "pairwise_intersection": "d46b2dfe11",
    "pairwise_iou_rotated": "1315ad6b9e ed0b8c875b",
    "boxes.area": "aca40d2c92",
    "anchors.area": "aca40d2c92",
    "Matcher.__call__": "d66496808f e8b13d839a",
    "set_low_quality_matches_": "8103763e95 2289395fd1 5ce584efe7",
    "nonzero_tuple": "29402e3c40 773c2c685a",
}


class _Matching(_matching.Matching):
    known, bytes_per_pair = _KNOWN, _stock_memory.DETECTRON2_MATCHING.per_pair

    def __init__(self, iou: Any, matcher: Any, boxes: Any, anchors: Any) -> None:
        super().__init__(iou, matcher)
        self.given, self.columns = {"boxes": boxes, "anchors": anchors}, boxes.tensor.shape[-1]

    def code(self) -> dict[str, Any]:
        areas = {f"{name}.area": x.area for name, x in self.given.items() if self.columns == 4}
        return {**super().code(), **areas}

    def overlaps(self, boxes: Tensor, anchors: Tensor, *_: Any) -> Any:
        first, second = map(copy.copy, self.given.values())
        first.tensor, second.tensor = boxes, anchors
        return self.iou(first, second)

    def _rotated_iou(self, boxes: Tensor, anchors: Tensor) -> Any:
        matrix = self.overlaps(boxes, anchors)
        return matrix.masked_fill_((matrix < 0) | (matrix == math.inf), math.nan)

    @torch.no_grad()
    def ours(self, boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        if (self.matcher.thresholds[0], self.matcher.thresholds[-1]) != (-math.inf, math.inf):
            raise Mismatch("the matcher's thresholds do not run from -inf to inf")
        found = tritonsafe.match_boxes(
            boxes,
            anchors,
            thresholds=self.matcher.thresholds[1:-1],
            labels=tuple(self.matcher.labels),
            low_quality=_matching.low_quality(self.matcher),
            iou=self._rotated_iou if self.columns == 5 else None,
        )
        if found.iou.sum().isnan():
            raise Mismatch("an overlap was not a number, which the stock matcher asserts against")
        return found.box, found.label


def _match(iou: Callable[[Any, Any], Tensor], matcher: Any, boxes: Any, anchors: Any) -> Any:
    count_boxes(len(boxes))
    if not (hasattr(boxes, "tensor") and hasattr(anchors, "tensor")):
        return NotImplemented
    matching = _Matching(iou, matcher, boxes, anchors)
    return matching(boxes.tensor, anchors.tensor, as_called=lambda: matcher(iou(boxes, anchors)))


def _nonzero_tuple(stock: Callable[[Tensor], Any], x: Tensor) -> Any:
    if x.numel() <= LARGE_MASK:
        return stock(x)
    if x.numel() >= INT_MAX:
        report_repair("nonzero", f"{tuple(x.shape)} has over INT_MAX elements; used 64-bit offsets")
    return tritonsafe.nonzero(x, as_tuple=True)


def _example(iou: str, stock: Any) -> _Matching:
    from detectron2.modeling.matcher import Matcher
    from detectron2.structures import Boxes, RotatedBoxes

    none = (RotatedBoxes if "rotated" in iou else Boxes)(torch.zeros(0))
    return _Matching(stock.__globals__[iou], Matcher([0.3, 0.7], [0, -1, 1], True), none, none)


def _fuse(target: str, iou: str, matcher: str) -> Fuse:
    target = f"detectron2.modeling.{target}"
    example = partial(_example, iou)
    return Fuse(
        target,
        _matching.CROWDED,
        iou,
        f"self.{matcher}",
        _match,
        under_compile="break",
        substitute=example,
    )


def _images(boxes: float) -> list[_batches.Image]:
    for (inputs,) in _batches.variables("batched_inputs"):
        names = (x.get("file_name") or _batches.by_id(x["image_id"]) for x in inputs)
        return _batches.about(boxes, list(zip(names, (len(x["instances"]) for x in inputs))))
    return []


def _log(record: logging.LogRecord) -> bool:
    _logs.write_to_files(_logs.handlers("detectron2"), record)
    return False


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
            "detectron2.modeling.matcher:Matcher.set_low_quality_matches_",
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
    images=_images,
    log=_log,
    needs=[
        "RPN.label_and_sample_anchors",
        "RRPN.label_and_sample_anchors",
        "RetinaNet.label_anchors",
        "ROIHeads.label_and_sample_proposals",
        "RROIHeads.label_and_sample_proposals",
        "CascadeROIHeads._match_and_label_boxes",
        "Matcher.set_low_quality_matches_",
        ("nonzero_tuple", None),
    ],
)
