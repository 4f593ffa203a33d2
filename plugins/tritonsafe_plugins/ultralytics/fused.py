"""`TaskAlignedAssigner` in fused kernels, where its IoU is known too."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection

import torch
from torch import Tensor

from tritonsafe.experimental import TASK_ALIGNED, Recognizer, RuleSet, Traits, fused
from tritonsafe_plugins.common import padded_batch, scenes
from tritonsafe_plugins.ultralytics import assigner, candidates, probing
from tritonsafe_plugins.ultralytics.assigner import YoloCall
from tritonsafe_plugins.ultralytics.traits import ADDS_EPS_LAST, COMPARES_ALL_PAIRS, ROTATED


def _is_rotated(call: YoloCall) -> bool:
    return ROTATED in assigner.RECOGNIZER.listed_traits(call)


def _topk_sizes(call: YoloCall) -> Collection[int]:
    """The pose and segment assigners have overlaps of their own, and extra arguments."""
    sizes = padded_batch.topk_sizes(call)
    if not sizes or call.options:
        return ()
    expected = 5 if _is_rotated(call) else 4, call.owner.num_classes
    return sizes if (call.boxes.shape[2], call.scores.shape[2]) == expected else ()


def _rule_sets(call: YoloCall) -> list[RuleSet]:
    return [{}] if _is_rotated(call) else [{"bbox_iou": [ADDS_EPS_LAST]}, {"bbox_iou": []}]


def _probes(call: YoloCall, _: Traits, device: torch.device) -> list[YoloCall]:
    with_twin = replace(call, owner=scenes.with_few_classes(call.owner))
    return [probing.with_scenes(with_twin, _is_rotated(call), device)]


_RECOGNIZER: Recognizer[YoloCall] = Recognizer(
    known=assigner.RECOGNIZER.known,
    methods=(*assigner.RECOGNIZER.methods, "iou_calculation", "pair_overlaps"),
    attributes=assigner.RECOGNIZER.attributes,
    ignored=("xywhr2xyxyxyxy", "autocast", "crop_mask"),
    rule_sets=_rule_sets,
    probes=_probes,
)


@fused(TASK_ALIGNED, _RECOGNIZER, _topk_sizes)
@torch.no_grad()
def assign_fused(call: YoloCall, own_traits: Traits) -> tuple[Tensor, ...]:
    """As `assigner.assign_sparse`."""
    owner, traits = call.owner, own_traits | assigner.RECOGNIZER.listed_traits(call)
    second_k = getattr(owner, "topk2", owner.topk)
    rules = padded_batch.kernel_rules(call, second_k=0 if second_k == owner.topk else second_k)
    batch = padded_batch.kernel_batch(call)
    if ROTATED in traits:
        outlines = candidates.outlines(call, traits)
        batch = batch._replace(outlines=outlines, rotated_iou=owner.iou_calculation)
    else:
        rules = rules._replace(
            is_complete=True,
            adds_eps_last=ADDS_EPS_LAST in traits,
            compares_all_pairs=COMPARES_ALL_PAIRS in traits,
            growth=candidates.growth(owner, traits),
        )
    found = padded_batch.launch(batch, rules)
    return found.labels, found.corners, found.weights, found.is_foreground, found.box
