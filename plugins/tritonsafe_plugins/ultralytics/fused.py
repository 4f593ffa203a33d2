"""`TaskAlignedAssigner` in fused kernels, where its IoU is known too."""

from __future__ import annotations

from typing import Any, Iterator

import torch

from tritonsafe_plugins.common import scenes
from tritonsafe_plugins.common.adapter import RuleSet
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.task_aligned.fused import FusedTaskAligned
from tritonsafe_plugins.ultralytics import candidates
from tritonsafe_plugins.ultralytics.assigner import YoloAssigner


class FusedYolo(FusedTaskAligned, YoloAssigner):
    behind, borrowed = YoloAssigner, ""
    helpers = f"{YoloAssigner.helpers} iou_calculation pair_overlaps"
    unread = "xywhr2xyxyxyxy autocast crop_mask"

    def suits(self, given: Given) -> bool:
        """The pose and segment assigners have overlaps of their own, and extra arguments."""
        columns = 5 if "rotated" in self.listed_traits else 4
        shapes = given.boxes.shape[2], given.scores.shape[2]
        return not given.extra and shapes == (columns, self.owner.num_classes)

    def rule_sets(self) -> Iterator[RuleSet]:
        if "rotated" in self.listed_traits:
            return iter([{}])
        return ({"bbox_iou": trait} for trait in ("adds_eps_last", ""))

    def probes(self) -> Iterator[tuple[Given]]:
        given = self.padded_probe(scenes.CLASSES)
        if "rotated" in self.listed_traits:
            given.boxes, given.predicted = map(scenes.rotated, (given.boxes, given.predicted))
        yield (given.but(owner=self.twin(), labels=given.labels.float()),)

    @torch.no_grad()
    def ours(self, given: Given) -> Any:
        assigner, traits = given.owner, self.listed_traits
        second_k = getattr(assigner, "topk2", assigner.topk)
        rules = self.rules(second_k=0 if second_k == assigner.topk else second_k)
        if "rotated" in traits:
            outlines = candidates.outlines(given, traits, self.method.__globals__)
            batch = self.batch(given, outlines=outlines, rotated_iou=assigner.iou_calculation)
        else:
            batch = self.batch(given)
            rules = rules._replace(
                is_complete=True,
                adds_eps_last="adds_eps_last" in self.traits,
                compares_all_pairs="compares_all_pairs" in traits,
                growth=candidates.growth(assigner, traits),
            )
        found = self.launch(batch, rules)
        return found.labels, found.corners, found.weights, found.is_foreground, found.box
