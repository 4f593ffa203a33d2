"""The assigner's probe, and how its behaviour shows its traits."""

from __future__ import annotations

import copy
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe._dispatch import random_state
from tritonsafe_kernels.errors import ignoring
from tritonsafe_plugins.common import scenes
from tritonsafe_plugins.common.adapter import RuleSet
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.task_aligned.assigner import TaskAligned, part
from tritonsafe_plugins.ultralytics.candidates import GROWTH

#: The functions that decide how overlaps are measured, each with its traits.
_DECIDERS = {
    "get_pos_mask": "compares_all_pairs",
    "get_box_metrics": "compares_all_pairs lists_pairs calls_pair_overlaps calls_iou_calculation",
    "subclass.get_box_metrics": "passes_scores",
}


def probe(adapter: TaskAligned, is_rotated: bool, seen: set[str]) -> Given:
    """Its IoUs are our own, since a fork's may keep a running mean. They note traits in `seen`."""

    def iou(boxes: Tensor, predicted: Tensor, trait: str = "calls_iou_calculation") -> Tensor:
        """In sixteenths, which have exact powers."""
        seen.add(trait)
        return (16 - (boxes - predicted).abs().sum(-1) / 6).floor().clamp(min=0) / 16

    def of_pairs(at: Any, boxes: Tensor, predicted: Tensor, **extra: Any) -> Tensor:
        seen.update(["passes_scores"] * ("scores" in extra))
        return iou(boxes[at[0], at[1]], predicted[at[0], at[2]], "calls_pair_overlaps")

    given, twin = adapter.padded_probe(adapter.owner.num_classes), copy.copy(adapter.owner)
    vars(twin).update(iou_calculation=iou, pair_overlaps=of_pairs, anc_strides=given.strides)
    if is_rotated:
        given.boxes, given.predicted = map(scenes.rotated, (given.boxes, given.predicted))
    return given.but(owner=twin, labels=given.labels.float())


def rule_sets(adapter: TaskAligned) -> Iterator[RuleSet]:
    """How the overlaps are measured is watched. The rules for small boxes are tried in turn."""
    select, own = "select_candidates_in_gts", "subclass.select_candidates_in_gts"
    for is_rotated in (False, True):
        if (seen := _watched(adapter, is_rotated)) is None:
            continue
        rules = {name: " ".join(seen.intersection(x.split())) for name, x in _DECIDERS.items()}
        if not is_rotated and hasattr(adapter.owner, "level_range"):
            rules[own] = "keeps_levels"
        growths = ("",) if "compares_all_pairs" in seen else (*GROWTH, "")
        # Boxes that ours has grown in place reach the stock code, so the least goes first.
        for growth in growths[::-1] if "grows_in_place" in seen else growths:
            if is_rotated:
                traits = (f"rotated_{x}" for x in (growth, *seen & {"grows_in_place"}) if x)
                decider = own if own in adapter.code() else select
                yield {**rules, decider: " ".join(["rotated", *traits])}
            else:
                yield {**rules, select: growth}


class _Exponent(float):
    """Keeps the tensor that is raised to it."""

    base: Any = None

    def __torch_function__(self, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        self.base = args[0].clone()
        return function(args[0], float(self))


def _watched(adapter: TaskAligned, is_rotated: bool) -> set[str] | None:
    """The traits that show in a call which predicts the first box everywhere, unless it fails."""
    seen: set[str] = set()
    given = part(probe(adapter, is_rotated, seen), 0, slice(None))
    given.predicted = given.boxes[:, :1].expand_as(given.predicted).clone()
    given.owner.beta = beta = _Exponent(given.owner.beta)
    before = given.boxes.clone()
    with ignoring(Exception), random_state.undone(), torch.no_grad():
        adapter.stock(given)
        axes = getattr(beta.base, "ndim", 0)
        signs = {
            "lists_pairs": axes == 1,
            "compares_all_pairs": axes == 3 and beta.base[0, 0].all(),
            "grows_in_place": not given.boxes.equal(before),
        }
        return seen.union(name for name in signs if signs[name])
    return None
