"""YOLOX: SimOTA on lists of pairs. Boxes there are a centre and a size."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tritonsafe import Intercept, Plugin, Replace
from tritonsafe.plugin import Mismatch, count_boxes, expect
from tritonsafe_plugins._families import lists
from tritonsafe_plugins._families import scenes as probes
from tritonsafe_plugins._families import stock_memory as _stock_memory
from tritonsafe_plugins._families.assigner import (
    CROWDED,
    ONLY_COUNTS,
    Assigner,
    class_of,
    names_in,
    parameters_of,
    refuse_float64,
    require_float32,
)
from tritonsafe_plugins._families.dynamic_k import algorithm as dynamic_k
from tritonsafe_plugins._families.dynamic_k.algorithm import cross_entropy, floor_of, is_within
from tritonsafe_plugins._families.rounding import Matrix, vectorised

#: From September 2021, which includes 0.2.0 and 0.3.0, and pixeltable-yolox 0.4.
_KNOWN = {
    "get_assignments": "ce7eac785f c0988e6726",
    "get_in_boxes_info": "df18a8964c",
    "dynamic_k_matching": "b9caf29b28 d30da57b9a 70be8840a8",
    "get_geometry_constraint": "a5e5b7702d",
    "simota_matching": "68954b4aa6 8e60120b88",
    "bboxes_iou": "4a0f57a435",
}


class _Rules(NamedTuple):
    helpers: tuple[str, str]
    #: In strides.
    radius: float
    #: For an anchor that is not at a box's centre, or not in the box if that `needs_box`.
    penalty: float
    needs_box: bool


_UNTIL_2023 = _Rules(("get_in_boxes_info", "dynamic_k_matching"), 2.5, 1e5, needs_box=True)
_FROM_2023 = _Rules(("get_geometry_constraint", "simota_matching"), 1.5, 1e6, needs_box=False)


def _corners(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)


class _Costs(dynamic_k.Costs):
    has_boxes_first = True

    def __init__(self, rules: _Rules, given: dict[str, Any], scratch: int) -> None:
        self.rules, self.labels = rules, given["gt_classes"].long()
        truth, strides = given["gt_bboxes_per_image"], given["expanded_strides"][0, :, None]
        self.centres, self.corners = truth[:, :2], _corners(truth)
        self.boxes = self.corners.float()
        shifts = torch.stack([given["x_shifts"][0], given["y_shifts"][0]], 1)
        self.points = (
            shifts * strides + 0.5 * strides if rules.needs_box else (shifts + 0.5) * strides
        )
        self.radius = strides * rules.radius
        self.is_odd = lists.is_out_of_range(truth) | (truth[:, 2:] < 0).any()

        def is_near(box: Tensor, anchor: Tensor) -> Tensor:
            return torch.logical_or(*self._is_at_centre_and_in_box(box, anchor))

        around = lists.around(self.points, self.radius)
        self.near = near = dynamic_k.candidates(self.boxes, around, is_near, scratch)
        if len(near) == 0:
            raise Mismatch("no anchor is near any box")
        self.points, self.radius = self.points[near], self.radius[near]
        predicted = given["bboxes_preds_per_image"][near]
        self.predicted = _corners(predicted)
        self.box_areas, self.predicted_areas = truth[:, 2:].prod(1), predicted[:, 2:].prod(1)
        require_float32(areas=self.box_areas + self.predicted_areas[:1])
        self.is_odd |= lists.is_out_of_range(self.predicted)
        self.is_odd |= ~(self.box_areas.amin() + self.predicted_areas.amin() > 0)
        favoured = self.points.float() if rules.needs_box else around[near]
        self.reach = lists.enclosing(self.predicted.float(), favoured)
        self.floor = floor_of(_iou_cost(self.boxes.new_zeros(())), rules.penalty)

        image = given["batch_idx"]
        self.logits = [given[name][image][near].float() for name in ("cls_preds", "obj_preds")]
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
        return dynamic_k.sum_of_classes(terms) + _iou_cost(iou) + ~is_favoured * self.rules.penalty


def _iou_cost(iou: Tensor) -> Any:
    return -(iou + 1e-8).log() * 3.0


class _SimOta(Assigner):
    """The arguments are those of `get_assignments` by name, and a tensor on their device."""

    known = _KNOWN

    def __init__(self, method: Any, head: Any) -> None:
        self.method, self.head = method, head
        self.rules = _UNTIL_2023 if _UNTIL_2023.helpers[0] in names_in(method) else _FROM_2023
        self.bytes_per_pair = _stock_memory.SIM_OTA.with_classes(head.num_classes)

    def code(self) -> dict[str, Any]:
        helpers = {name: getattr(self.head, name) for name in self.rules.helpers}
        return {"get_assignments": self.method, **helpers}

    def settings(self) -> Any:
        return self.head.num_classes

    def shape(self, given: dict[str, Any], _: Tensor) -> tuple[int, ...]:
        return given["num_gt"], len(given["bboxes_preds_per_image"])

    def is_exact(self, given: dict[str, Any], _: Tensor) -> bool:
        return (
            dynamic_k.adds_as_stock_does(given["cls_preds"]) and dynamic_k.has_float32_penalties()
        )

    def probes(self) -> Iterator[tuple[dict[str, Any], Tensor]]:
        columns = [column % probes.CLASSES for column in range(self.head.num_classes)]
        for scene in probes.scenes(self.probe_device):
            boxes, predicted = (probes.rotated(x)[:, :4] for x in (scene.boxes, scene.predicted))
            x_shifts, y_shifts = (scene.points / scene.strides[:, None] - 0.5).t()[:, None]
            logits = scene.scores.logit()[None]
            given = {
                **dict.fromkeys(parameters_of(self.method)),  # the rest are not read
                "batch_idx": 0,
                "num_gt": len(boxes),
                "gt_bboxes_per_image": boxes,
                "gt_classes": (scene.labels % len(columns)).float(),
                "bboxes_preds_per_image": predicted,
                "expanded_strides": scene.strides[None],
                "x_shifts": x_shifts,
                "y_shifts": y_shifts,
                "cls_preds": logits[..., columns],
                "obj_preds": logits.roll(1, 1)[..., :1],
                "total_num_anchors": len(predicted),
                "mode": "gpu",
            }
            yield given, boxes

    def stock(self, given: dict[str, Any], _: Tensor) -> Any:
        return self.method(self.head, *(given[name] for name in parameters_of(self.method)))

    def ours(self, given: dict[str, Any], _: Tensor) -> Any:
        refuse_float64(*given.values())
        costs = _Costs(self.rules, given, self.scratch)
        owners = dynamic_k.match(costs, 10, self.scratch)
        kept = (owners >= 0).nonzero()[:, 0]
        box, count = owners[kept], len(given["bboxes_preds_per_image"])
        is_foreground = lists.occurs(costs.near[kept], count)
        return given["gt_classes"][box], is_foreground, costs.iou(box, kept), box, len(kept)


def _assign(stock: Any, head: Any, *args: Any) -> Any:
    given = dict(zip(parameters_of(stock), args))
    count_boxes(given["num_gt"])
    if given["mode"] != "gpu":  # YOLOX's own retry on the CPU
        return stock(head, *args)
    return _SimOta(stock, head)(given, given["gt_bboxes_per_image"])


def _count_if_empty(count: int) -> int:
    """An image with no boxes never reaches the assigner."""
    if not count:
        count_boxes(0)
    return count


def _example(stock: Any) -> Assigner:
    head = object.__new__(class_of(stock))
    vars(head)["num_classes"] = 80
    return _SimOta(stock, head)


def _patches(head: str) -> list[Replace | Intercept]:
    kind = f"yolox.models.yolo_head:{head}"
    return [
        Replace(
            f"{kind}.get_assignments",
            CROWDED,
            _assign,
            expect(uses="num_classes"),
            under_compile="break",
            substitute=_example,
        ),
        Intercept(f"{kind}.get_losses", ONLY_COUNTS, {"int(nlabel[batch_idx])": _count_if_empty}),
    ]


plugin = Plugin(
    "yolox",
    [*_patches("YOLOXHead"), *_patches("YoloxHead")],  # the second is pixeltable-yolox's
    needs=[("YOLOXHead.get_assignments", "YoloxHead.get_assignments")],
)
