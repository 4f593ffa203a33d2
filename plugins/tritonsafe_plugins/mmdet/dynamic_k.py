"""What `DynamicSoftLabelAssigner` (RTMDet) and `SimOTAAssigner` (YOLOX) share."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe.experimental import Call, Traits
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common import dynamic_k, sparse
from tritonsafe_plugins.mmdet import assigner
from tritonsafe_plugins.mmdet.assigner import A, AssignCall

#: For each one's `Recognizer`. Our code reads the constants from the installed module.
METHODS = "get_in_gt_and_in_center_info", "dynamic_k_matching"
CONSTANTS = "EPS", "INF"
ATTRIBUTES = (
    "topk",
    "candidate_topk",
    "center_radius",
    "soft_center_radius",
    "iou_weight",
    "cls_weight",
)

#: A trait of mmdet 2's SimOTA, whose module has no `INF`: that number is 1e5, and not 1e8.
PENALTY_1E5 = "penalty_1e5"


def epsilon(call: Call) -> float:
    return float(call.function.__globals__.get("EPS", 1e-7))


def penalty(call: Call, traits: Traits) -> float:
    return float(call.function.__globals__.get("INF", 1e5 if PENALTY_1E5 in traits else 1e8))


class Costs(dynamic_k.Costs):
    """Its `call` has only the candidates' priors."""

    def __init__(self, call: AssignCall, eps: float) -> None:
        self.call, self.eps = call, eps
        self.boxes, self.labels = call.boxes, call.labels
        self.is_odd = sparse.is_out_of_range(call.boxes) | sparse.is_out_of_range(call.predicted)

    def iou(self, box: Tensor, anchor: Tensor) -> Tensor:
        return assigner.pair_iou(self.call, self.call.predicted, anchor, box)

    def iou_cost(self, iou: Tensor) -> Tensor:
        return -(iou + self.eps).log() * self.call.owner.iou_weight


def assign(
    call: A, traits: Traits, candidates: Callable[[A], Tensor], match: Callable[[A], Tensor]
) -> Any:
    """The `AssignResult`.

    Args:
        candidates: gives the indices of the priors that are near any box.
        match: given a call with only those priors, it gives each one's box, or -1.
    """
    usual = replace(call, boxes=assigner.plain(call.boxes))
    assigner.require_usual(usual)
    with torch.no_grad():
        near = candidates(call)
        if len(near) == 0:
            raise Mismatch("no prior is near any box")
        of_candidates = replace(
            usual,
            priors=call.priors.index_select(0, near),
            predicted=call.predicted.index_select(0, near),
            scores=call.scores.index_select(0, near),
        )
        matched = match(of_candidates)
    box = near.new_full((len(call.priors),), -1).index_copy_(0, near, matched)
    every = sparse.arange_like(len(box), box)
    overlaps = assigner.pair_iou(usual, call.predicted, every, box.relu())
    return assigner.assign_result(usual, box, overlaps.masked_fill(box < 0, -penalty(call, traits)))
