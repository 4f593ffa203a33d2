"""The assigner's probe, and how its behaviour shows its traits."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.experimental import RuleSet, Traits, ignoring, random_state
from tritonsafe_plugins.common import padded_batch, scenes
from tritonsafe_plugins.common.padded_batch import B, PaddedBatch
from tritonsafe_plugins.ultralytics.traits import (
    CALLS_IOU_CALCULATION,
    CALLS_PAIR_OVERLAPS,
    COMPARES_ALL_PAIRS,
    GROWS_IN_PLACE,
    GROWTH,
    KEEPS_LEVELS,
    LISTS_PAIRS,
    OF_ROTATED,
    PASSES_SCORES,
    ROTATED,
)

#: The functions that decide how overlaps are measured, each with the traits that it may have.
_DECIDERS = {
    "get_pos_mask": {COMPARES_ALL_PAIRS},
    "get_box_metrics": {
        COMPARES_ALL_PAIRS,
        LISTS_PAIRS,
        CALLS_PAIR_OVERLAPS,
        CALLS_IOU_CALCULATION,
    },
    "subclass.get_box_metrics": {PASSES_SCORES},
}
_SELECT = "select_candidates_in_gts"


def probes(call: B, traits: Traits, device: torch.device) -> list[B]:
    return [_probe(call, ROTATED in traits, device, seen=set())]


def rule_sets(call: PaddedBatch) -> Iterator[RuleSet]:
    """How the overlaps are measured is watched. The rules for small boxes are tried in turn."""
    for is_rotated in (False, True):
        seen = _watch(call, is_rotated)
        if seen is None:
            continue
        rules = {name: sorted(seen & traits) for name, traits in _DECIDERS.items()}
        if not is_rotated and hasattr(call.owner, "level_range"):
            rules[f"subclass.{_SELECT}"] = [KEEPS_LEVELS]

        growths = [[]] if COMPARES_ALL_PAIRS in seen else [*([x] for x in GROWTH), []]
        if GROWS_IN_PLACE in seen:
            growths.reverse()  # boxes that ours has grown reach the stock code, so the least first
        for growth in growths:
            if is_rotated:
                own = [OF_ROTATED + trait for trait in (*growth, *seen & {GROWS_IN_PLACE})]
                yield {**rules, _name_of_selection(call.owner): [ROTATED, *own]}
            else:
                yield {**rules, _SELECT: growth}


def _name_of_selection(assigner: Any) -> str:
    """In the table of known code."""
    definitions = [kind for kind in type(assigner).__mro__ if _SELECT in vars(kind)]
    return f"subclass.{_SELECT}" if len(definitions) > 1 else _SELECT


def _probe(call: B, is_rotated: bool, device: torch.device, seen: set[str]) -> B:
    """Its IoUs are our own, since a fork's may keep a running mean. They note traits in `seen`."""

    def iou(boxes: Tensor, predicted: Tensor, trait: str = CALLS_IOU_CALCULATION) -> Tensor:
        """In sixteenths, which have exact powers."""
        seen.add(trait)
        return (16 - (boxes - predicted).abs().sum(-1) / 6).floor().clamp(min=0) / 16

    def of_pairs(indices: Any, boxes: Tensor, predicted: Tensor, **options: Any) -> Tensor:
        if "scores" in options:
            seen.add(PASSES_SCORES)
        image, box, anchor = indices
        return iou(boxes[image, box], predicted[image, anchor], CALLS_PAIR_OVERLAPS)

    twin, (_, strides) = copy.copy(call.owner), scenes.grid()
    vars(twin).update(iou_calculation=iou, pair_overlaps=of_pairs, anc_strides=strides.to(device))
    return with_scenes(replace(call, owner=twin), is_rotated, device)


def with_scenes(call: B, is_rotated: bool, device: torch.device) -> B:
    """The call with a batch of the scenes, in ultralytics' formats."""
    small = padded_batch.probe(call, call.owner.num_classes, device)
    small.labels = small.labels.float()
    if is_rotated:
        small.boxes, small.predicted = scenes.rotated(small.boxes), scenes.rotated(small.predicted)
    return small


class _Exponent(float):
    """Keeps the tensor that is raised to it."""

    base: Any = None

    def __torch_function__(self, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        self.base = args[0].clone()
        return function(args[0], float(self))


def _watch(call: PaddedBatch, is_rotated: bool) -> set[str] | None:
    """The traits that show in a call which predicts the first box everywhere, unless it fails."""
    seen: set[str] = set()
    small = _probe(call, is_rotated, torch.device("cpu"), seen).one_image(0, slice(None))
    small.predicted = small.boxes[:, :1].expand_as(small.predicted).clone()
    small.owner.beta = beta = _Exponent(small.owner.beta)
    before = small.boxes.clone()
    with ignoring(Exception), random_state.undone(), torch.no_grad():
        small.stock()
        axes = getattr(beta.base, "ndim", 0)
        if axes == 1:
            seen.add(LISTS_PAIRS)
        if axes == 3 and beta.base[0, 0].all():
            seen.add(COMPARES_ALL_PAIRS)
        if not small.boxes.equal(before):
            seen.add(GROWS_IN_PLACE)
        return seen
    return None
