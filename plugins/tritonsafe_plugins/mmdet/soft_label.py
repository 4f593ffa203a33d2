"""`DynamicSoftLabelAssigner`, which RTMDet trains with."""

from __future__ import annotations

from types import FunctionType
from typing import Any, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from tritonsafe.experimental import KnownCode, Recognizer, Traits, scratch_bytes
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.dynamic_k.costs import focal, sum_of_classes
from tritonsafe_plugins.common import dynamic_k as matching
from tritonsafe_plugins.common import memory, scenes, sparse
from tritonsafe_plugins.common.assigners import is_within
from tritonsafe_plugins.common.installed import call_with, class_of
from tritonsafe_plugins.common.rounding import Matrix, vectorised
from tritonsafe_plugins.mmdet import assigner, dynamic_k
from tritonsafe_plugins.mmdet.assigner import AssignCall


class SoftLabelCall(AssignCall):
    def stock(self) -> Any:
        return call_with(self.function, self.owner, *self.as_instances(), **self.options)

    def peak_bytes(self) -> float:
        classes, share = self.scores.shape[-1], self._share_of_candidates()
        return memory.RTMDET.peak(len(self.boxes), len(self.priors), classes, share)

    def is_exact(self) -> bool:
        return matching.adds_as_stock_does(self.scores.shape[-1], self.scores.device)

    def _share_of_candidates(self) -> float:
        """At most. A box holds no more than its share of a grid, if it is grown by a stride."""
        boxes = assigner.plain(self.boxes)
        if boxes.device.type != "cpu" or boxes.shape[1:] != (4,) or not self.priors.numel():
            return 1  # on a GPU, looking would be a host sync
        width, height, stride = self.priors[:, :3].amax(0).tolist()
        grown = (boxes[:, 2:] - boxes[:, :2]).float().abs() + stride
        return float(min(1, grown.prod(1).sum().item() / max(1, width * height)))


def read(
    function: FunctionType,
    owner: Any,
    predictions: Any,
    truth: Any,
    ignored: Any = None,
    **options: Any,
) -> SoftLabelCall:
    call = SoftLabelCall.of_instances(function, owner, predictions, truth, ignored, options=options)
    return assigner.counted(call)


def examples(function: FunctionType) -> list[SoftLabelCall]:
    return [SoftLabelCall.example(function, class_of(function)())]


def assign_sparse(call: SoftLabelCall, traits: Traits) -> Any:
    return dynamic_k.assign(call, traits, _candidates, _match)


def _candidates(call: SoftLabelCall) -> Tensor:
    points, boxes = call.priors[:, :2], assigner.plain(call.boxes)

    def is_inside(box: Tensor, anchor: Tensor) -> Tensor:
        if boxes is not call.boxes:
            return call.boxes[box].find_inside_points(points[anchor], is_aligned=True)
        return is_within(points.index_select(0, anchor), *boxes.index_select(0, box).split(2, 1))

    reach = sparse.squares_around(points, points.new_ones(()))  # a box object includes its edges
    return matching.candidates(boxes, reach, is_inside)


def _match(call: SoftLabelCall) -> Tensor:
    if call.owner.iou_weight < 0:
        raise Mismatch("iou_weight is negative")
    return matching.match(_Costs(call), call.owner.topk)


def centres(call: AssignCall) -> Tensor:
    """`(boxes, 2)`: those of the masks' mass if there are masks, and else those of the boxes."""
    if call.masks is None:
        return (call.boxes[:, :2] + call.boxes[:, 2:]) / 2
    centre_of_mass, masks = call.function.__globals__["center_of_mass"], call.masks
    # Sums of whole numbers are the same in any order.
    size = len(masks) if masks.is_floating_point() else scratch_bytes() // (16 * masks[0].numel())
    eps = dynamic_k.epsilon(call)
    return torch.cat([centre_of_mass(some, eps=eps) for some in masks.split(max(1, size))])


class _Costs(dynamic_k.Costs):
    def __init__(self, call: SoftLabelCall) -> None:
        self.centres = centres(call)
        super().__init__(call, dynamic_k.epsilon(call))
        (count, classes), boxes = call.scores.shape, len(call.boxes)
        self.pair_matrix, self.class_matrix = Matrix(count, boxes), Matrix(count, boxes, classes)
        self.chances = vectorised(torch.sigmoid, call.scores)
        self.absent = focal(call.scores, self.chances, call.boxes.new_zeros((count, classes)))

        # A prior that is a stride further from a centre than the soft radius pays 10 for that.
        radius = call.priors[:, 2:3] * max(call.owner.soft_center_radius + 1, 0)
        near = sparse.squares_around(call.priors[:, :2], radius)
        self.reach = sparse.enclosing(call.predicted.float(), near)
        self.boxes = sparse.enclosing(call.boxes, self.centres)
        no_overlap = self.iou_cost(self.centres.new_zeros(()))
        self.floor = matching.floor_of(no_overlap + self.absent.sum(1).amin(), 9.9)
        self.is_odd |= sparse.is_out_of_range(call.scores) | (call.priors[:, 2] <= 0).any()
        self.is_odd |= sparse.is_out_of_range(self.centres)

    def cost(self, box: Tensor, anchor: Tensor, iou: Tensor) -> Tensor:
        """`box`, `anchor`, `iou` and the result are `(pairs,)`."""
        priors = self.call.priors.index_select(0, anchor)
        squares = (priors[:, :2] - self.centres.index_select(0, box)).pow(2)
        strides_away = (squares[:, 0] + squares[:, 1]).sqrt() / priors[:, 2]
        beyond = strides_away - self.call.owner.soft_center_radius
        distance_cost = self.pair_matrix.apply(lambda x: torch.pow(10, x), beyond, anchor, box)
        return self._class_cost(box, anchor, iou) + self.iou_cost(iou) + distance_cost

    def _class_cost(self, box: Tensor, anchor: Tensor, iou: Tensor) -> Tensor:
        """`box`, `anchor`, `iou` and the result are `(pairs,)`."""
        label, scores = self.labels.index_select(0, box), self.call.scores
        present = focal(scores[anchor, label], self.chances[anchor, label], iou)
        terms = self.class_terms(anchor, label, present)
        if (some := self.class_matrix.in_tails(anchor, box)) is not None:
            logits = scores[anchor[some]]
            chances = self.class_matrix.apply(torch.sigmoid, logits, anchor[some], box[some])
            targets = functional.one_hot(label[some], scores.shape[1]) * iou[some, None]
            terms[some] = focal(logits, chances, targets)
        return sum_of_classes(terms)


def _probes(call: SoftLabelCall, _: Traits, device: torch.device) -> Iterator[SoftLabelCall]:
    for scene in scenes.scenes(device):
        yield assigner.with_scene(call, scene._replace(scores=scene.scores.logit()), scene.priors())


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "soft_label"),
    functions=assigner.functions,
    methods=dynamic_k.METHODS,
    attributes=dynamic_k.ATTRIBUTES,
    settings=assigner.iou_dtype,
    ignored=dynamic_k.CONSTANTS,
    probes=_probes,
    probes_on_gpu=True,
)
