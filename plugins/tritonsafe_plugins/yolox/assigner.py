"""YOLOX's SimOTA, for one image."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tritonsafe.experimental import Call, KnownCode, Recognizer, Traits
from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_kernels.dynamic_k.costs import cross_entropy, sum_of_classes
from tritonsafe_plugins.common import dynamic_k, memory, scenes, sparse
from tritonsafe_plugins.common.assigners import (
    is_within,
    refuse_float64,
    require_float32,
    size_in_words,
)
from tritonsafe_plugins.common.installed import bare_instance, class_of, parameters_of
from tritonsafe_plugins.common.rounding import Matrix, vectorised

#: The number of IoUs that give k, and the weight and the least argument of an IoU's logarithm.
MOST, IOU_WEIGHT, EPS = 10, 3.0, 1e-8

#: The trait of the releases until 2023.
_FAVOURS_THE_BOX = "favours_anchors_in_the_box"
#: Those have at least this many parameters.
_OLD_PARAMETERS = 14


class CentreRule(NamedTuple):
    """Which anchors a box favours."""

    #: Around its centre, in strides.
    radius: float
    #: For an anchor that is not at a box's centre, or not in the box if that `needs_box`.
    penalty: float
    needs_box: bool

    def points_and_radii(self, xs: Tensor, ys: Tensor, strides: Tensor) -> tuple[Tensor, Tensor]:
        """From three `(1, anchors)` to `(anchors, 2)` and `(anchors, 1)`, in pixels."""
        shifts, strides = torch.stack([xs[0], ys[0]], 1), strides[0, :, None]
        points = shifts * strides + 0.5 * strides if self.needs_box else (shifts + 0.5) * strides
        return points, strides * self.radius


def centre_rule(traits: Traits) -> CentreRule:
    if _FAVOURS_THE_BOX in traits:
        return CentreRule(radius=2.5, penalty=1e5, needs_box=True)
    return CentreRule(radius=1.5, penalty=1e6, needs_box=False)


def corners_of(boxes: Tensor) -> Tensor:
    """From `(n, 4)` centres and sizes."""
    return torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)


@dataclass(eq=False)
class YoloxCall(Call):
    """Its owner is the head."""

    op = "assign"

    #: The image's number in the batch.
    image: int
    #: `(boxes, 4)` and `(boxes,)`.
    boxes: Tensor
    labels: Tensor
    #: `(anchors, 4)`.
    predicted: Tensor
    #: `(1, anchors)` each: a cell's stride, column and row.
    strides: Tensor
    xs: Tensor
    ys: Tensor
    #: The whole batch's logits: `(images, anchors, classes)` and `(images, anchors, 1)`.
    scores: Tensor
    objectness: Tensor

    def stock(self) -> Any:
        tensors = self.boxes, self.labels, self.predicted, self.strides, self.xs, self.ys
        args: list[Any] = [*tensors, self.scores, self.objectness]
        if len(parameters_of(self.function)) >= _OLD_PARAMETERS:  # it reads none of the Nones
            args = [len(self.predicted), *tensors, self.scores, None, self.objectness, None, None]
        return self.function(self.owner, self.image, len(self.boxes), *args)

    def peak_bytes(self) -> float:
        return memory.SIM_OTA.peak(len(self.boxes), len(self.predicted), self.owner.num_classes)

    def describe(self) -> str:
        return size_in_words(len(self.boxes), len(self.predicted))

    def box_count(self) -> int:
        return len(self.boxes)

    def is_exact(self) -> bool:
        adds_alike = dynamic_k.adds_as_stock_does(self.scores.shape[-1], self.scores.device)
        return adds_alike and dynamic_k.has_float32_penalties()


def read(
    function: FunctionType,
    head: Any,
    image: int,
    _box_count: int,
    boxes: Tensor,
    labels: Tensor,
    predicted: Tensor,
    strides: Tensor,
    xs: Tensor,
    ys: Tensor,
    scores: Tensor,
    objectness: Tensor,
) -> YoloxCall:
    count_boxes(len(boxes))
    tensors = boxes, labels, predicted, strides, xs, ys, scores, objectness
    return YoloxCall(function, head, image, *tensors)


def read_until_2023(
    function: FunctionType,
    head: Any,
    image: int,
    box_count: int,
    _anchor_count: int,
    boxes: Tensor,
    labels: Tensor,
    predicted: Tensor,
    strides: Tensor,
    xs: Tensor,
    ys: Tensor,
    scores: Tensor,
    _all_predicted: Tensor,
    objectness: Tensor,
    _all_labels: Tensor,
    _images: Tensor,
) -> YoloxCall:
    tensors = boxes, labels, predicted, strides, xs, ys, scores, objectness
    return read(function, head, image, box_count, *tensors)


def examples(function: FunctionType) -> list[YoloxCall]:
    return [YoloxCall.example(function, bare_instance(class_of(function), num_classes=80))]


def count_if_empty(count: int) -> int:
    """An image with no boxes never reaches the assigner."""
    if not count:
        count_boxes(0)
    return count


def assign_sparse(call: YoloxCall, traits: Traits) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    """The positives' labels, the `(anchors,)` foreground, and their IoUs, boxes and number."""
    refuse_float64(*call.tensors())
    costs = _Costs(call, centre_rule(traits))
    matched = dynamic_k.match(costs, MOST)
    kept = (matched >= 0).nonzero()[:, 0]
    box, is_foreground = matched[kept], sparse.index_to_mask(costs.near[kept], len(call.predicted))
    return call.labels[box], is_foreground, costs.iou(box, kept), box, len(kept)


class _Costs(dynamic_k.Costs):
    has_boxes_first = True

    def __init__(self, call: YoloxCall, rules: CentreRule) -> None:
        self.rules, self.labels = rules, call.labels.long()
        truth = call.boxes
        self.centres, self.corners = truth[:, :2], corners_of(truth)
        self.boxes = self.corners.float()
        self.points, self.radius = rules.points_and_radii(call.xs, call.ys, call.strides)
        self.is_odd = sparse.is_out_of_range(truth) | (truth[:, 2:] < 0).any()

        def is_near(box: Tensor, anchor: Tensor) -> Tensor:
            return torch.logical_or(*self._is_at_centre_and_in_box(box, anchor))

        around = sparse.squares_around(self.points, self.radius)
        self.near = near = dynamic_k.candidates(self.boxes, around, is_near)
        if len(near) == 0:
            raise Mismatch("no anchor is near any box")
        self.points, self.radius = self.points[near], self.radius[near]
        predicted = call.predicted[near]
        self.predicted = corners_of(predicted)
        self.box_areas, self.predicted_areas = truth[:, 2:].prod(1), predicted[:, 2:].prod(1)
        require_float32(areas=self.box_areas + self.predicted_areas[:1])
        self.is_odd |= sparse.is_out_of_range(self.predicted)
        self.is_odd |= ~(self.box_areas.amin() + self.predicted_areas.amin() > 0)
        favoured = self.points.float() if rules.needs_box else around[near]
        self.reach = sparse.enclosing(self.predicted.float(), favoured)
        self.floor = dynamic_k.floor_of(_iou_cost(self.boxes.new_zeros(())), rules.penalty)

        self.logits = [x[call.image][near].float() for x in (call.scores, call.objectness)]
        # Until 2023 the sigmoids were taken after repeating the scores for each box.
        self.matrices = [Matrix(len(truth), *x.shape) for x in self.logits if rules.needs_box]
        sigmoid = partial(vectorised, torch.sigmoid) if self.matrices else torch.sigmoid
        self.chances = torch.mul(*map(sigmoid, self.logits)).sqrt()
        self.absent = cross_entropy(self.chances, 0)

    def _is_at_centre_and_in_box(self, box: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """`box`, `anchor` and both results are `(pairs,)`."""
        points, radius = self.points.index_select(0, anchor), self.radius.index_select(0, anchor)
        centres = self.centres.index_select(0, box)
        at_centre = is_within(points, centres - radius, centres + radius)
        if not self.rules.needs_box:
            return at_centre, at_centre
        return at_centre, is_within(points, *self.corners.index_select(0, box).split(2, 1))

    def iou(self, box: Tensor, anchor: Tensor) -> Tensor:
        """`box`, `anchor` and the result are `(pairs,)`."""
        own, other = self.corners.index_select(0, box), self.predicted.index_select(0, anchor)
        sides = torch.minimum(own[:, 2:], other[:, 2:]) - torch.maximum(own[:, :2], other[:, :2])
        width, height = sides.float().relu().unbind(1)
        areas = self.box_areas.index_select(0, box) + self.predicted_areas.index_select(0, anchor)
        common = width * height
        return common / (areas - common)

    def cost(self, box: Tensor, anchor: Tensor, iou: Tensor) -> Tensor:
        """`box`, `anchor`, `iou` and the result are `(pairs,)`."""
        label = self.labels.index_select(0, box)
        terms = self.class_terms(anchor, label, cross_entropy(self.chances[anchor, label], 1))
        for some in (matrix.in_tails(box, anchor) for matrix in self.matrices):
            if some is not None:
                of_class, of_object = (
                    matrix.apply(torch.sigmoid, x[anchor[some]], box[some], anchor[some])
                    for matrix, x in zip(self.matrices, self.logits)
                )
                targets = functional.one_hot(label[some], terms.shape[1])
                terms[some] = cross_entropy((of_class * of_object).sqrt(), targets)
        is_favoured = torch.logical_and(*self._is_at_centre_and_in_box(box, anchor))
        return sum_of_classes(terms) + _iou_cost(iou) + ~is_favoured * self.rules.penalty


def _iou_cost(iou: Tensor) -> Tensor:
    return -(iou + EPS).log() * IOU_WEIGHT


def _probes(call: YoloxCall, _: Traits, device: torch.device) -> Iterator[YoloxCall]:
    columns = [column % scenes.CLASSES for column in range(call.owner.num_classes)]
    for scene in scenes.scenes(device):
        xs, ys = (scene.points / scene.strides[:, None] - 0.5).t()[:, None]
        logits = scene.scores.logit()[None]
        yield YoloxCall(
            call.function,
            call.owner,
            image=0,
            boxes=scenes.rotated(scene.boxes)[:, :4],
            labels=(scene.labels % len(columns)).float(),
            predicted=scenes.rotated(scene.predicted)[:, :4],
            strides=scene.strides[None],
            xs=xs,
            ys=ys,
            scores=logits[..., columns],
            objectness=logits.roll(1, 1)[..., :1],
        )


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "assigner"),
    methods=(
        "get_in_boxes_info",
        "dynamic_k_matching",
        "get_geometry_constraint",
        "simota_matching",
    ),
    attributes=("num_classes",),
    rule_sets=lambda _: [{"target": []}, {"target": [_FAVOURS_THE_BOX]}],
    probes=_probes,
    probes_on_gpu=True,
)
