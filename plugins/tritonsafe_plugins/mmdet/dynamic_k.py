"""`DynamicSoftLabelAssigner` (RTMDet) and `SimOTAAssigner` (YOLOX)."""

from __future__ import annotations

import abc
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.dynamic_k.costs import cross_entropy, focal, sum_of_classes
from tritonsafe_plugins.common import lists
from tritonsafe_plugins.common.adapter import RuleSet
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.dynamic_k import algorithm as dynamic_k
from tritonsafe_plugins.common.dynamic_k import memory
from tritonsafe_plugins.common.dynamic_k.algorithm import floor_of, is_within
from tritonsafe_plugins.common.rounding import Matrix, vectorised
from tritonsafe_plugins.common.scenes import Scene
from tritonsafe_plugins.mmdet.assigner import MmdetAssigner


class _MmdetCosts(dynamic_k.Costs):
    """`image` holds only the candidates."""

    def __init__(self, adapter: MmdetAssigner, image: Given) -> None:
        self.adapter, self.assigner, self.image = adapter, adapter.owner, image
        self.boxes, self.labels = image.boxes, image.labels
        self.is_odd = lists.is_out_of_range(image.boxes) | lists.is_out_of_range(image.predicted)

    def iou(self, box: Tensor, anchor: Tensor) -> Tensor:
        return self.adapter.iou(self.image.predicted, self.image.boxes, anchor, box)


class _DynamicK(MmdetAssigner):
    helpers, unread = "get_in_gt_and_in_center_info dynamic_k_matching", "EPS INF"
    attributes = "topk candidate_topk center_radius soft_center_radius iou_weight cls_weight"

    @abc.abstractmethod
    def candidates(self, image: Given) -> Tensor: ...

    @abc.abstractmethod
    def owners(self, image: Given) -> Tensor:
        """Each candidate's box, or -1."""

    def stock_bytes(self, image: Given) -> float:
        classes, share = image.scores.shape[-1], self.share_of_candidates(image)
        return self.need.stock(len(image.boxes), len(image.priors), classes, share)

    def probe(self, scene: Scene) -> Given:
        priors = torch.cat([scene.points, scene.strides[:, None].expand(-1, 2)], 1)
        return super().probe(scene).but(priors=priors)

    def share_of_candidates(self, image: Given) -> float:
        """At most."""
        return 1

    def is_exact(self, image: Given) -> bool:
        return dynamic_k.adds_as_stock_does(image.scores.shape[-1], image.scores.device)

    def constant(self, name: str) -> float:
        """The module's own, if it has one of that name."""
        usual = {"EPS": 1e-7, "INF": 1e5 if "penalty_1e5" in self.traits else 1e8}
        return float(self.method.__globals__.get(name, usual[name]))

    def ours(self, original: Given) -> Any:
        image = original.but(boxes=getattr(original.boxes, "tensor", original.boxes))
        self.require_plain(image)
        with torch.no_grad():
            near = self.candidates(original)
            if len(near) == 0:
                raise Mismatch("no prior is near any box")
            names = "priors", "predicted", "scores"
            own = {name: getattr(image, name).index_select(0, near) for name in names}
            owners = self.owners(image.but(**own))
        box = near.new_full((len(image.priors),), -1).index_copy_(0, near, owners)
        overlaps = self.iou(image.predicted, image.boxes, lists.numbered(len(box), box), box.relu())
        return self.result(image, box, overlaps.masked_fill(box < 0, -self.constant("INF")))


class _SoftCosts(_MmdetCosts):
    def __init__(self, adapter: _DynamicK, image: Given, centres: Tensor) -> None:
        super().__init__(adapter, image)
        self.centres, self.eps = centres, adapter.constant("EPS")
        (count, classes), boxes = image.scores.shape, len(image.boxes)
        self.pair_matrix, self.class_matrix = Matrix(count, boxes), Matrix(count, boxes, classes)
        self.chances = vectorised(torch.sigmoid, image.scores)
        self.absent = focal(image.scores, self.chances, image.boxes.new_zeros((count, classes)))

        # A prior that is a stride further from a centre than the soft radius pays 10 for that.
        radius = image.priors[:, 2:3] * max(self.assigner.soft_center_radius + 1, 0)
        self.reach = lists.enclosing(
            image.predicted.float(), lists.around(image.priors[:, :2], radius)
        )
        self.boxes = lists.enclosing(image.boxes, centres)
        no_overlap = self._iou_cost(centres.new_zeros(()))
        self.floor = floor_of(no_overlap + self.absent.sum(1).amin(), 9.9)
        self.is_odd |= lists.is_out_of_range(image.scores) | (image.priors[:, 2] <= 0).any()
        self.is_odd |= lists.is_out_of_range(centres)

    def _iou_cost(self, iou: Tensor) -> Any:
        return -(iou + self.eps).log() * self.assigner.iou_weight

    def cost(self, box: Tensor, anchor: Tensor, iou: Tensor) -> Any:
        priors = self.image.priors.index_select(0, anchor)
        squares = (priors[:, :2] - self.centres.index_select(0, box)).pow(2)
        strides_away = (squares[:, 0] + squares[:, 1]).sqrt() / priors[:, 2]
        beyond = strides_away - self.assigner.soft_center_radius
        distance_cost = self.pair_matrix.apply(lambda x: torch.pow(10, x), beyond, anchor, box)
        return self._class_cost(box, anchor, iou) + self._iou_cost(iou) + distance_cost

    def _class_cost(self, box: Tensor, anchor: Tensor, iou: Tensor) -> Tensor:
        label, scores = self.labels.index_select(0, box), self.image.scores
        present = focal(scores[anchor, label], self.chances[anchor, label], iou)
        terms = self.class_terms(anchor, label, present)
        if (some := self.class_matrix.in_tails(anchor, box)) is not None:
            logits = scores[anchor[some]]
            chances = self.class_matrix.apply(torch.sigmoid, logits, anchor[some], box[some])
            targets = functional.one_hot(label[some], scores.shape[1]) * iou[some, None]
            terms[some] = focal(logits, chances, targets)
        return sum_of_classes(terms)


class SoftLabel(_DynamicK):
    table, need = "mmdet:soft_label", memory.RTMDET

    def probe(self, scene: Scene) -> Given:
        return super().probe(scene._replace(scores=scene.scores.logit()))

    def share_of_candidates(self, image: Given) -> float:
        """A box holds no more than its share of a grid, if it is grown by the largest stride."""
        boxes = getattr(image.boxes, "tensor", image.boxes)
        if boxes.device.type != "cpu" or boxes.shape[1:] != (4,) or not image.priors.numel():
            return 1  # on a GPU, looking would be a host sync
        width, height, stride = image.priors[:, :3].amax(0).tolist()
        grown = (boxes[:, 2:] - boxes[:, :2]).float().abs() + stride
        return min(1, grown.prod(1).sum().item() / max(1, width * height))

    def candidates(self, image: Given) -> Tensor:
        points, boxes = image.priors[:, :2], getattr(image.boxes, "tensor", image.boxes)

        def is_inside(box: Tensor, anchor: Tensor) -> Any:
            if boxes is image.boxes:
                return is_within(
                    points.index_select(0, anchor), *boxes.index_select(0, box).split(2, 1)
                )
            return image.boxes[box].find_inside_points(points[anchor], is_aligned=True)

        reach = lists.around(points, points.new_ones(()))  # a box object includes its edges
        return dynamic_k.candidates(boxes, reach, is_inside, self.scratch)

    def owners(self, image: Given) -> Tensor:
        if self.owner.iou_weight < 0:
            raise Mismatch("iou_weight is negative")
        costs = _SoftCosts(self, image, self.centres(image))
        return dynamic_k.match(costs, self.owner.topk, self.scratch)

    def centres(self, image: Given) -> Any:
        if image.masks is None:
            return (image.boxes[:, :2] + image.boxes[:, 2:]) / 2
        centre_of_mass, masks = self.method.__globals__["center_of_mass"], image.masks
        # Sums of whole numbers are the same in any order.
        size = len(masks) if masks.is_floating_point() else self.scratch // (16 * masks[0].numel())
        eps = self.constant("EPS")
        return torch.cat([centre_of_mass(some, eps=eps) for some in masks.split(max(1, size))])


def _is_in_box_and_at_centre(
    image: Given, radius: float, box: Tensor, anchor: Tensor
) -> tuple[Tensor, Tensor]:
    points, strides = image.priors.index_select(0, anchor).split(2, 1)
    low, high = image.boxes.index_select(0, box).split(2, 1)
    centre, reach = (low + high) / 2, radius * strides
    return is_within(points, low, high), is_within(points, centre - reach, centre + reach)


class _OtaCosts(_MmdetCosts):
    def __init__(self, adapter: SimOta, image: Given) -> None:
        super().__init__(adapter, image)
        self.penalty = adapter.constant("INF")
        self.eps = adapter.constant("EPS") if image.eps is None else image.eps
        self.chances = image.scores.float()
        if "takes_root_of_scores" in adapter.traits:
            self.chances = self.chances.sqrt()
        self.absent = cross_entropy(self.chances, 0)
        self.reach = lists.enclosing(image.predicted.float(), image.priors[:, :2].float())
        self.floor = floor_of(self._iou_cost(image.boxes.new_zeros(())), self.penalty)

    def _iou_cost(self, iou: Tensor) -> Any:
        return -(iou + self.eps).log() * self.assigner.iou_weight

    def cost(self, box: Tensor, anchor: Tensor, iou: Tensor) -> Any:
        assigner, label = self.assigner, self.labels.index_select(0, box)
        terms = self.class_terms(anchor, label, cross_entropy(self.chances[anchor, label], 1))
        class_cost = sum_of_classes(terms).to(self.image.scores.dtype) * assigner.cls_weight
        in_box, at_centre = _is_in_box_and_at_centre(
            self.image, assigner.center_radius, box, anchor
        )
        return class_cost + self._iou_cost(iou) + ~(in_box & at_centre) * self.penalty


class SimOta(_DynamicK):
    table, need = "mmdet:sim_ota", memory.SIM_OTA

    def rule_sets(self) -> list[RuleSet]:
        root = "takes_root_of_scores"
        return [{"target": x} for x in ("penalty_1e5", f"penalty_1e5 {root}", root, "")]

    def is_exact(self, image: Given) -> bool:
        return super().is_exact(image) and dynamic_k.has_float32_penalties()

    def candidates(self, image: Given) -> Tensor:
        if not isinstance(image.boxes, Tensor):
            raise Mismatch("the boxes are not a tensor")
        radius = self.owner.center_radius

        def is_near(box: Tensor, anchor: Tensor) -> Tensor:
            return torch.logical_or(*_is_in_box_and_at_centre(image, radius, box, anchor))

        reach = lists.around(image.priors[:, :2], (radius * image.priors[:, 2:]).abs())
        upright = lists.enclosing(image.boxes, image.boxes.roll(2, 1))
        return dynamic_k.candidates(upright, reach, is_near, self.scratch)

    def owners(self, image: Given) -> Tensor:
        if min(self.owner.iou_weight, self.owner.cls_weight) < 0:
            raise Mismatch("a weight is negative")
        return dynamic_k.match(_OtaCosts(self, image), self.owner.candidate_topk, self.scratch)
