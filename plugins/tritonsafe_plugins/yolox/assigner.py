"""Its SimOTA, for one image."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_kernels.dynamic_k.costs import cross_entropy, sum_of_classes
from tritonsafe_plugins.common import lists, scenes
from tritonsafe_plugins.common.adapter import RuleSet
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.assigner import Assigner, refuse_float64, require_float32
from tritonsafe_plugins.common.dynamic_k import algorithm as dynamic_k
from tritonsafe_plugins.common.dynamic_k import memory
from tritonsafe_plugins.common.dynamic_k.algorithm import floor_of, is_within
from tritonsafe_plugins.common.rounding import Matrix, vectorised


class _Rules(NamedTuple):
    #: In strides.
    radius: float
    #: For an anchor that is not at a box's centre, or not in the box if that `needs_box`.
    penalty: float
    needs_box: bool

    def points_and_radii(self, xs: Tensor, ys: Tensor, strides: Tensor) -> tuple[Tensor, Tensor]:
        shifts, strides = torch.stack([xs[0], ys[0]], 1), strides[0, :, None]
        points = shifts * strides + 0.5 * strides if self.needs_box else (shifts + 0.5) * strides
        return points, strides * self.radius


#: The number of IoUs that give k, and the weight and the least argument of an IoU's logarithm.
MOST, IOU_WEIGHT, EPS = 10, 3.0, 1e-8


def rules_of(traits: set[str]) -> _Rules:
    """Until 2023, or from then."""
    is_old = "favours_anchors_in_the_box" in traits
    return _Rules(2.5, 1e5, needs_box=True) if is_old else _Rules(1.5, 1e6, needs_box=False)


def corners_of(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)


class _YoloxCosts(dynamic_k.Costs):
    has_boxes_first = True

    def __init__(self, rules: _Rules, given: Given, scratch: int) -> None:
        self.rules, self.labels = rules, given.labels.long()
        truth = given.boxes
        self.centres, self.corners = truth[:, :2], corners_of(truth)
        self.boxes = self.corners.float()
        self.points, self.radius = rules.points_and_radii(given.xs, given.ys, given.strides)
        self.is_odd = lists.is_out_of_range(truth) | (truth[:, 2:] < 0).any()

        def is_near(box: Tensor, anchor: Tensor) -> Tensor:
            return torch.logical_or(*self._is_at_centre_and_in_box(box, anchor))

        around = lists.around(self.points, self.radius)
        self.near = near = dynamic_k.candidates(self.boxes, around, is_near, scratch)
        if len(near) == 0:
            raise Mismatch("no anchor is near any box")
        self.points, self.radius = self.points[near], self.radius[near]
        predicted = given.predicted[near]
        self.predicted = corners_of(predicted)
        self.box_areas, self.predicted_areas = truth[:, 2:].prod(1), predicted[:, 2:].prod(1)
        require_float32(areas=self.box_areas + self.predicted_areas[:1])
        self.is_odd |= lists.is_out_of_range(self.predicted)
        self.is_odd |= ~(self.box_areas.amin() + self.predicted_areas.amin() > 0)
        favoured = self.points.float() if rules.needs_box else around[near]
        self.reach = lists.enclosing(self.predicted.float(), favoured)
        self.floor = floor_of(_iou_cost(self.boxes.new_zeros(())), rules.penalty)

        self.logits = [x[given.image][near].float() for x in (given.scores, given.objectness)]
        # Until 2023 the sigmoids were taken after repeating the scores for each box.
        self.matrices = [Matrix(len(truth), *x.shape) for x in self.logits if rules.needs_box]
        sigmoid = partial(vectorised, torch.sigmoid) if self.matrices else torch.sigmoid
        self.chances = torch.mul(*map(sigmoid, self.logits)).sqrt()
        self.absent = cross_entropy(self.chances, 0)

    def _is_at_centre_and_in_box(self, box: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        points, radius = self.points.index_select(0, anchor), self.radius.index_select(0, anchor)
        centres = self.centres.index_select(0, box)
        at_centre = is_within(points, centres - radius, centres + radius)
        if not self.rules.needs_box:
            return at_centre, at_centre
        return at_centre, is_within(points, *self.corners.index_select(0, box).split(2, 1))

    def iou(self, box: Tensor, anchor: Tensor) -> Any:
        own, other = self.corners.index_select(0, box), self.predicted.index_select(0, anchor)
        sides = torch.minimum(own[:, 2:], other[:, 2:]) - torch.maximum(own[:, :2], other[:, :2])
        width, height = sides.float().relu().unbind(1)
        areas = self.box_areas.index_select(0, box) + self.predicted_areas.index_select(0, anchor)
        common = width * height
        return common / (areas - common)

    def cost(self, box: Tensor, anchor: Tensor, iou: Tensor) -> Any:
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


def _iou_cost(iou: Tensor) -> Any:
    return -(iou + EPS).log() * IOU_WEIGHT


class YoloxAssigner(Assigner):
    table, need, attributes = "yolox:assigner", memory.SIM_OTA, "num_classes"
    helpers = "get_in_boxes_info dynamic_k_matching get_geometry_constraint simota_matching"

    @staticmethod
    def usual_owner(kind: Any) -> Any:
        head = object.__new__(kind)
        vars(head)["num_classes"] = 80
        return head

    def rule_sets(self) -> list[RuleSet]:
        return [{"target": ""}, {"target": "favours_anchors_in_the_box"}]

    def shape(self, given: Given) -> tuple[int, ...]:
        return len(given.boxes), len(given.predicted)

    def stock_bytes(self, given: Given) -> float:
        return self.need.stock(len(given.boxes), len(given.predicted), self.owner.num_classes)

    def is_exact(self, given: Given) -> bool:
        classes, device = given.scores.shape[-1], given.scores.device
        return dynamic_k.adds_as_stock_does(classes, device) and dynamic_k.has_float32_penalties()

    def probe(self, scene: scenes.Scene) -> Given:
        columns = [column % scenes.CLASSES for column in range(self.owner.num_classes)]
        boxes, predicted = (scenes.rotated(x)[:, :4] for x in (scene.boxes, scene.predicted))
        xs, ys = (scene.points / scene.strides[:, None] - 0.5).t()[:, None]
        logits, labels = scene.scores.logit()[None], (scene.labels % len(columns)).float()
        given = Given(boxes=boxes, labels=labels, predicted=predicted, xs=xs, ys=ys, image=0)
        given = given.but(
            box_count=len(boxes), anchor_count=len(predicted), strides=scene.strides[None]
        )
        return given.but(scores=logits[..., columns], objectness=logits.roll(1, 1)[..., :1])

    def ours(self, given: Given) -> Any:
        refuse_float64(*vars(given).values())
        costs = _YoloxCosts(rules_of(self.traits), given, self.scratch)
        owners = dynamic_k.match(costs, MOST, self.scratch)
        kept = (owners >= 0).nonzero()[:, 0]
        box, is_foreground = owners[kept], lists.occurs(costs.near[kept], len(given.predicted))
        return given.labels[box], is_foreground, costs.iou(box, kept), box, len(kept)


def count_if_empty(count: int) -> int:
    """An image with no boxes never reaches the assigner."""
    if not count:
        count_boxes(0)
    return count
