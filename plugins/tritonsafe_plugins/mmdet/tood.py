"""`TaskAlignedAssigner`, which TOOD trains with."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.experimental import KnownCode, Recognizer, Traits
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common import memory, scenes, sparse
from tritonsafe_plugins.common.assigners import require_float32
from tritonsafe_plugins.common.installed import call_with, class_of
from tritonsafe_plugins.common.rounding import Matrix
from tritonsafe_plugins.mmdet import assigner, fixed_k
from tritonsafe_plugins.mmdet.assigner import AssignCall


@dataclass(eq=False)
class ToodCall(AssignCall):
    #: The powers of the score and of the IoU in the metric.
    alpha: float = 1
    beta: float = 6

    def stock(self) -> Any:
        args: tuple[Any, ...] = self.as_instances()
        if assigner.is_mmdet_2(self.function):
            args = self.scores, self.predicted, self.priors, self.boxes, self.ignored, self.labels
        return call_with(self.function, self.owner, *args, self.alpha, self.beta, **self.options)

    def peak_bytes(self) -> float:
        return memory.FIXED_K.peak(len(self.boxes), len(self.priors))


def read(
    function: FunctionType,
    owner: Any,
    predictions: Any,
    truth: Any,
    ignored: Any,
    alpha: float,
    beta: float,
    **options: Any,
) -> ToodCall:
    call = ToodCall.of_instances(
        function, owner, predictions, truth, ignored, alpha=alpha, beta=beta, options=options
    )
    return assigner.counted(call)


def read_mmdet_2(
    function: FunctionType,
    owner: Any,
    scores: Tensor,
    predicted: Tensor,
    priors: Tensor,
    boxes: Tensor,
    ignored: Tensor | None,
    labels: Tensor | None,
    alpha: float,
    beta: float,
    **options: Any,
) -> ToodCall:
    tensors = priors, boxes, labels, ignored, predicted, scores
    call = ToodCall(function, owner, *tensors, options=options, alpha=alpha, beta=beta)
    return assigner.counted(call)


def examples(function: FunctionType) -> list[ToodCall]:
    return [ToodCall.example(function, class_of(function)(topk=9))]


@torch.no_grad()
def assign_sparse(call: ToodCall, _: Traits) -> Any:
    assigner.require_usual(call)
    require_float32(priors=call.priors)
    if not (call.alpha >= 0 and call.beta > 0):
        raise Mismatch("alpha is negative, or beta is not positive")
    boxes, predicted, scores = call.boxes, call.predicted, call.scores
    apply = Matrix(len(call.priors), len(boxes)).apply

    def measure(box: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        iou = assigner.pair_iou(call, predicted, prior, box)
        of_class = apply(lambda x: x**call.alpha, scores[prior, call.labels[box]], prior, box)
        return iou, of_class * apply(lambda x: x**call.beta, iou, prior, box)

    is_odd = sparse.spoils_other_pairs(boxes, predicted, scores)
    picks, iou, metric = fixed_k.best_aligned(boxes, predicted, measure, call.owner.topk, is_odd)
    good_picks = sparse.mask_indices(metric > 0, picks)
    box, overlaps, pick = fixed_k.settle(boxes, call.priors, good_picks, iou)
    result = assigner.assign_result(call, box, overlaps)
    result.assign_metrics = sparse.take_or(metric.flatten(), pick, 0)
    return result


def _probes(call: ToodCall, _: Traits, device: torch.device) -> Iterator[ToodCall]:
    for scene in scenes.scenes(device):
        yield replace(assigner.with_scene(call, scene, priors=scene.squares(8)), alpha=1, beta=6)


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "tood"),
    functions=assigner.functions,
    attributes=("topk", "alpha", "ignore_iof_thr"),
    settings=assigner.iou_dtype,
    probes=_probes,
    probes_on_gpu=True,
)
