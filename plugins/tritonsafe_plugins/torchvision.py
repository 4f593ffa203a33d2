"""torchvision: anchor matching in the R-CNNs, RetinaNet, SSD and FCOS, and `batched_nms`."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe import Fuse, Plugin, Replace
from tritonsafe.plugin import count_boxes, expect
from tritonsafe_kernels.errors import reraise_interruption
from tritonsafe_plugins._adapters import batches as _batches
from tritonsafe_plugins._adapters.torchvision import fcos, nms
from tritonsafe_plugins._families.assigner import CROWDED, ONLY_COUNTS
from tritonsafe_plugins._families.matching import algorithm as _matching

_DETECTION = "torchvision.models.detection"

#: Every release from 0.11 to 0.29.
_KNOWN = {
    "iou": "75d25f16e4 943a4ab736 2fa119ea4a 130d964a73",
    "_box_inter_union": "832171afd2 1a69883904",
    "box_area": "cfa927f7e9 895695ff20 80c9ed4615",
    "_upcast": "0f630f1d6c",
    "Matcher.__call__": "d9fc005021 88ee1026e1",
    "set_low_quality_matches_": "13636e2002",
    "SSDMatcher.__call__": "39c9c0cd8e",
    **dict.fromkeys(["_log_api_usage_once", "_assert_has_ops", "box_convert"]),
}

_is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)


class _Matching(_matching.IndexMatching):
    known, rules = _KNOWN, "torchvision"

    def __init__(self, iou: Any, matcher: Any) -> None:
        super().__init__(iou, matcher)
        # SSD writes each box to its best anchor, and two boxes may have the same one.
        self._has_arbitrary_ties = _matching.low_quality(matcher) == "first"

    def code(self) -> dict[str, Any]:
        code = super().code()
        if _matching.low_quality(self.matcher) == "first":
            code["SSDMatcher.__call__"] = code["Matcher.__call__"]
            code["Matcher.__call__"] = type(self.matcher).__mro__[1].__call__
        return code


def _has_fast_tier(iou: Any, kind: Any, allows_low_quality: bool) -> bool:
    """`torch.compile` runs this once, while it traces, and can give it classes but no instances."""
    try:
        matcher = object.__new__(kind)
        matcher.low_threshold, matcher.high_threshold = 0.3, 0.7
        matcher.allow_low_quality_matches = allows_low_quality
        return _Matching(iou, matcher).has_fast_tier()
    except Exception as error:
        reraise_interruption(error)
        return False


_has_fast_tier._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _match(iou: Callable[[Tensor, Tensor], Tensor], matcher: Any, boxes: Any, anchors: Any) -> Any:
    are_tensors = isinstance(boxes, Tensor) and isinstance(anchors, Tensor)
    if not (are_tensors and boxes.shape[1:] == anchors.shape[1:] == (4,)):
        return NotImplemented
    if not _is_compiling():
        return _Matching(iou, matcher)(boxes, anchors)
    # A size gate would make a crowded image compile the model again.
    if (
        boxes.numel() > 0
        and anchors.numel() > 0
        and "set_low_quality_matches_" not in matcher.__dict__
        and _has_fast_tier(iou, type(matcher), bool(matcher.allow_low_quality_matches))
    ):
        return _matching.match_indices(matcher, "torchvision", boxes, anchors)
    return NotImplemented


def _count(stock: Callable[..., Any], transform: Any, images: Any, targets: Any) -> Any:
    for target in (targets or ()) if transform.training else ():
        if isinstance(target, dict) and isinstance(target.get("boxes"), Tensor):
            count_boxes(target["boxes"].numel() // 4)
    return stock(transform, images, targets)


def _images(boxes: float) -> list[_batches.Image]:
    for (targets,) in _batches.variables("targets"):
        if isinstance(targets, (list, tuple)) and all(
            isinstance(x, dict) and "image_id" in x for x in targets
        ):
            batch = [(_batches.by_id(x["image_id"]), x["boxes"].numel() // 4) for x in targets]
            return _batches.about(boxes, batch)
    return []


def _example(stock: Any) -> _Matching:
    matchers, boxes = stock.__globals__["det_utils"], stock.__globals__["box_ops"]
    is_ssd = stock.__qualname__.startswith("SSD")
    matcher = matchers.SSDMatcher(0.5) if is_ssd else matchers.Matcher(0.7, 0.3, True)
    return _Matching(boxes.box_iou, matcher)


def _fuse(target: str, iou: str) -> Fuse:
    target = f"{_DETECTION}.{target}"
    return Fuse(
        target,
        _matching.CROWDED,
        iou,
        "self.proposal_matcher",
        _match,
        under_compile="trace",
        substitute=_example,
    )


plugin = Plugin(
    "torchvision",
    [
        _fuse("rpn:RegionProposalNetwork.assign_targets_to_anchors", "self.box_similarity"),
        _fuse("roi_heads:RoIHeads.assign_targets_to_proposals", "box_ops.box_iou"),
        _fuse("retinanet:RetinaNet.compute_loss", "box_ops.box_iou"),
        _fuse("ssd:SSD.forward", "box_ops.box_iou"),
        Replace(
            f"{_DETECTION}.fcos:FCOS.compute_loss",
            CROWDED,
            fcos.compute_loss,
            expect(params="self targets head_outputs anchors num_anchors_per_level"),
            under_compile="break",
            substitute=fcos.example,
        ),
        Replace(
            f"{_DETECTION}._utils:Matcher.set_low_quality_matches_",
            "nonzero fails on a ready matrix of over INT_MAX elements",
            _matching.in_row_chunks,
            expect(params="self matches all_matches match_quality_matrix", only="max torch where"),
            under_compile="break",
        ),
        Replace(
            f"{_DETECTION}.transform:GeneralizedRCNNTransform.forward",
            ONLY_COUNTS,
            _count,
            expect(params="self images targets"),
        ),
        Replace(
            "torchvision.ops.boxes:_batched_nms_vanilla",
            "batched_nms fails on many boxes whose class ids are on another device",
            nms.for_each_class,
            expect(params="boxes scores idxs iou_threshold"),
        ),
    ],
    images=_images,
    needs=[
        "RegionProposalNetwork.assign_targets_to_anchors",
        "RoIHeads.assign_targets_to_proposals",
        "RetinaNet.compute_loss",
        "SSD.forward",
        ("FCOS.compute_loss", None),
        "Matcher.set_low_quality_matches_",
        "_batched_nms_vanilla",
    ],
)
