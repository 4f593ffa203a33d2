"""`ATSSAssigner`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.experimental import KnownCode, Recognizer, Traits
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common import memory, scenes
from tritonsafe_plugins.common.installed import call_with, class_of
from tritonsafe_plugins.common.rounding import Matrix
from tritonsafe_plugins.common.sparse import arange_like, mask_indices
from tritonsafe_plugins.mmdet import assigner, fixed_k
from tritonsafe_plugins.mmdet.assigner import AssignCall


@dataclass(eq=False)
class AtssCall(AssignCall):
    #: The number of priors on each level.
    levels: Sequence[int] = ()

    def stock(self) -> Any:
        if assigner.is_mmdet_2(self.function):
            truth = self.boxes, self.ignored, self.labels
            args = [self.priors, self.levels, *truth, self.scores, self.predicted]
        else:
            predictions, truth, ignored = self.as_instances()
            args = [predictions, self.levels, truth, ignored]
        return call_with(self.function, self.owner, *args, **self.options)

    def peak_bytes(self) -> float:
        return memory.FIXED_K.peak(len(self.boxes), len(self.priors))


def read(
    function: FunctionType,
    owner: Any,
    predictions: Any,
    levels: Sequence[int],
    truth: Any,
    ignored: Any = None,
    **options: Any,
) -> AtssCall:
    call = AtssCall.of_instances(
        function, owner, predictions, truth, ignored, levels=levels, options=options
    )
    return assigner.counted(call)


def read_mmdet_2(
    function: FunctionType,
    owner: Any,
    priors: Tensor,
    levels: Sequence[int],
    boxes: Tensor,
    ignored: Tensor | None = None,
    labels: Tensor | None = None,
    scores: Tensor | None = None,
    predicted: Tensor | None = None,
    **options: Any,
) -> AtssCall:
    tensors = priors, boxes, labels, ignored, predicted, scores
    return assigner.counted(AtssCall(function, owner, *tensors, options=options, levels=levels))


def examples(function: FunctionType) -> list[AtssCall]:
    return [AtssCall.example(function, class_of(function)(topk=9))]


def assign_sparse(call: AtssCall, _: Traits) -> Any:
    assigner.require_usual(call)
    call = replace(call, priors=call.priors[:, :4])
    boxes, priors, is_ignored = call.boxes, call.priors, _is_ignored(call)
    picks = fixed_k.nearest(boxes, priors, call.levels, call.owner.topk, is_ignored)
    box = arange_like(len(boxes), picks).expand_as(picks)
    overlaps = _overlaps(call, picks.flatten(), box.flatten()).view(picks.shape)
    is_good = overlaps >= overlaps.mean(0) + overlaps.std(0)
    good_picks = mask_indices(is_good, picks).t()
    box, overlaps, _pick = fixed_k.settle(boxes, priors, good_picks, overlaps.t())
    result = assigner.assign_result(call, box, overlaps)
    if is_ignored is not None:
        result.gt_inds.masked_fill_(is_ignored & (result.gt_inds == 0), -1)
    return result


def _is_ignored(call: AtssCall) -> Tensor | None:
    """`(anchors,)`, if any can be."""
    threshold, regions = call.owner.ignore_iof_thr, assigner.plain(call.ignored)
    if not threshold > 0 or regions is None or regions.numel() == 0:
        return None
    covered = tritonsafe.match_boxes(regions[:, :4], call.priors, rules="mmdet", over="anchor")
    is_ignored: Tensor = covered.iou > threshold
    return is_ignored


def _overlaps(call: AtssCall, prior: Tensor, box: Tensor) -> Tensor:
    """`(pairs,)`. With an `alpha`, as in DDOD, they weigh the predictions' scores and IoUs."""
    alpha = getattr(call.owner, "alpha", None)
    if alpha is None:
        return assigner.pair_iou(call, call.priors, prior, box)
    if call.predicted is None or call.scores is None:
        raise Mismatch("alpha is set, and there are no predictions")
    apply = Matrix(len(call.priors), len(call.boxes)).apply
    chance = apply(torch.sigmoid, call.scores[prior, call.labels[box]], prior, box)
    iou = assigner.pair_iou(call, call.predicted, prior, box)
    of_class = apply(lambda x: x ** (1 - alpha), chance, prior, box)
    return of_class * apply(lambda x: x**alpha, iou, prior, box)


def _probes(call: AtssCall, _: Traits, device: torch.device) -> Iterator[AtssCall]:
    has_alpha = getattr(call.owner, "alpha", None) is not None
    for scene in scenes.scenes(device):
        yield replace(
            assigner.with_scene(call, scene, priors=scene.squares(4)),
            levels=scenes.LEVELS,
            ignored=scene.boxes[1:2] + 100,
            predicted=scene.predicted if has_alpha else None,
            scores=scene.scores.logit() if has_alpha else None,
        )


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "atss"),
    functions=assigner.functions,
    attributes=("topk", "alpha", "ignore_iof_thr"),
    settings=assigner.iou_dtype,
    probes=_probes,
    probes_on_gpu=True,
)
