"""`SimOTAAssigner`, which YOLOX trains with."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.experimental import KnownCode, Recognizer, Traits
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.dynamic_k.costs import cross_entropy, sum_of_classes
from tritonsafe_plugins.common import dynamic_k as matching
from tritonsafe_plugins.common import memory, scenes, sparse
from tritonsafe_plugins.common.assigners import is_within
from tritonsafe_plugins.common.installed import call_with, class_of
from tritonsafe_plugins.mmdet import assigner, dynamic_k
from tritonsafe_plugins.mmdet.assigner import AssignCall
from tritonsafe_plugins.mmdet.dynamic_k import PENALTY_1E5

#: A trait: the assigner takes the square root of the scores itself.
_TAKES_ROOT = "takes_root_of_scores"


@dataclass(eq=False)
class SimOtaCall(AssignCall):
    #: mmdet 2 has it as an argument. None stands for its default.
    eps: float | None = None

    def stock(self) -> Any:
        args: list[Any] = list(self.as_instances())
        if assigner.is_mmdet_2(self.function):
            args = [self.scores, self.priors, self.predicted, self.boxes, self.labels, self.ignored]
            if self.eps is not None:
                args.append(self.eps)
        return call_with(self.function, self.owner, *args, **self.options)

    def peak_bytes(self) -> float:
        return memory.SIM_OTA.peak(len(self.boxes), len(self.priors), self.scores.shape[-1])

    def is_exact(self) -> bool:
        adds_alike = matching.adds_as_stock_does(self.scores.shape[-1], self.scores.device)
        return adds_alike and matching.has_float32_penalties()


def read(
    function: FunctionType,
    owner: Any,
    predictions: Any,
    truth: Any,
    ignored: Any = None,
    **options: Any,
) -> SimOtaCall:
    call = SimOtaCall.of_instances(function, owner, predictions, truth, ignored, options=options)
    return assigner.counted(call)


def read_mmdet_2(
    function: FunctionType,
    owner: Any,
    scores: Tensor,
    priors: Tensor,
    predicted: Tensor,
    boxes: Tensor,
    labels: Tensor,
    ignored: Tensor | None = None,
    eps: float | None = None,
    **options: Any,
) -> SimOtaCall:
    tensors = priors, boxes, labels, ignored, predicted, scores
    return assigner.counted(SimOtaCall(function, owner, *tensors, options=options, eps=eps))


def examples(function: FunctionType) -> list[SimOtaCall]:
    return [SimOtaCall.example(function, class_of(function)())]


def assign_sparse(call: SimOtaCall, traits: Traits) -> Any:
    return dynamic_k.assign(call, traits, _candidates, partial(_match, traits))


def _candidates(call: SimOtaCall) -> Tensor:
    if not isinstance(call.boxes, Tensor):
        raise Mismatch("the boxes are not a tensor")

    def is_near(box: Tensor, anchor: Tensor) -> Tensor:
        return torch.logical_or(*_is_in_box_and_at_centre(call, box, anchor))

    radius = (call.owner.center_radius * call.priors[:, 2:]).abs()
    reach = sparse.squares_around(call.priors[:, :2], radius)
    upright = sparse.enclosing(call.boxes, call.boxes.roll(2, 1))
    return matching.candidates(upright, reach, is_near)


def _match(traits: Traits, call: SimOtaCall) -> Tensor:
    if min(call.owner.iou_weight, call.owner.cls_weight) < 0:
        raise Mismatch("a weight is negative")
    return matching.match(_Costs(call, traits), call.owner.candidate_topk)


def _is_in_box_and_at_centre(
    call: AssignCall, box: Tensor, anchor: Tensor
) -> tuple[Tensor, Tensor]:
    """All four are `(pairs,)`."""
    points, strides = call.priors.index_select(0, anchor).split(2, 1)
    low, high = call.boxes.index_select(0, box).split(2, 1)
    centre, reach = (low + high) / 2, call.owner.center_radius * strides
    return is_within(points, low, high), is_within(points, centre - reach, centre + reach)


class _Costs(dynamic_k.Costs):
    def __init__(self, call: SimOtaCall, traits: Traits) -> None:
        super().__init__(call, dynamic_k.epsilon(call) if call.eps is None else call.eps)
        self.penalty = dynamic_k.penalty(call, traits)
        self.chances = call.scores.float()
        if _TAKES_ROOT in traits:
            self.chances = self.chances.sqrt()
        self.absent = cross_entropy(self.chances, 0)
        self.reach = sparse.enclosing(call.predicted.float(), call.priors[:, :2].float())
        self.floor = matching.floor_of(self.iou_cost(call.boxes.new_zeros(())), self.penalty)

    def cost(self, box: Tensor, anchor: Tensor, iou: Tensor) -> Tensor:
        """`box`, `anchor`, `iou` and the result are `(pairs,)`."""
        call, label = self.call, self.labels.index_select(0, box)
        terms = self.class_terms(anchor, label, cross_entropy(self.chances[anchor, label], 1))
        class_cost = sum_of_classes(terms).to(call.scores.dtype) * call.owner.cls_weight
        in_box, at_centre = _is_in_box_and_at_centre(call, box, anchor)
        return class_cost + self.iou_cost(iou) + ~(in_box & at_centre) * self.penalty


def _probes(call: SimOtaCall, _: Traits, device: torch.device) -> Iterator[SimOtaCall]:
    for scene in scenes.scenes(device):
        yield replace(assigner.with_scene(call, scene, scene.priors()), eps=None)


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "sim_ota"),
    functions=assigner.functions,
    methods=dynamic_k.METHODS,
    attributes=dynamic_k.ATTRIBUTES,
    settings=assigner.iou_dtype,
    ignored=dynamic_k.CONSTANTS,
    rule_sets=lambda _: [
        {"target": [PENALTY_1E5]},
        {"target": [PENALTY_1E5, _TAKES_ROOT]},
        {"target": [_TAKES_ROOT]},
        {"target": []},
    ],
    probes=_probes,
    probes_on_gpu=True,
)
