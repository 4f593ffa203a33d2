"""A matcher that takes a dict of outputs, and a dict of targets for each image."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_kernels.block_cost.fallback import Rules
from tritonsafe_plugins.common import batches
from tritonsafe_plugins.common.adapter import RuleSet
from tritonsafe_plugins.common.arguments import Given, class_of, parameters_of
from tritonsafe_plugins.common.detr import notes, scenes
from tritonsafe_plugins.common.detr.matcher import Matcher, order_of_sum, sizes_of

#: The originals' names, and transformers'.
_LOGITS, _LABELS = ("pred_logits", "logits"), ("labels", "class_labels")

#: A sample of a call has up to this many of its fullest images, and boxes in each.
_IMAGES, _BOXES = 3, 24


def _first(among: Mapping[str, Any], *names: str, default: Any = None) -> Any:
    return next((among[name] for name in names if name in among), default)


def _given(outputs: Any, targets: Any, **fields: Any) -> Given:
    """A fork may have other keys, which matter only to its own code."""
    tensors = (x for x in outputs.values() if isinstance(x, Tensor) and x.dim() > 2)
    labels = [_first(x, *_LABELS) for x in targets]
    return Given(
        predicted=outputs["pred_boxes"] if "pred_boxes" in outputs else next(tensors, None),
        logits=_first(outputs, *_LOGITS),
        labels=labels,
        boxes=[x.get("boxes", own) for x, own in zip(targets, labels)],
        outputs=outputs,
        targets=targets,
        **fields,
    )


def _rows(x: Any, count: int, rows: list[int]) -> Any:
    """Of everything in `x` that has `count` of them."""
    if isinstance(x, Mapping):
        return {key: _rows(value, count, rows) for key, value in x.items()}
    if isinstance(x, Tensor) and x.shape[:1] == (count,):
        return x[rows]
    is_list = isinstance(x, (list, tuple)) and not all(isinstance(y, Mapping) for y in x)
    return [x[n] for n in rows] if is_list and len(x) == count else x


class DetrMatcher(Matcher):
    table = "detr:matcher"
    attributes = (
        "cost_class cost_bbox cost_giou class_cost bbox_cost giou_cost "
        "use_focal_loss alpha focal_alpha gamma "
        "change_matcher matcher_change_epoch mask_point_sample_ratio"
    )
    unread = (
        "linear_sum_assignment box_area logger is_torch_tensor is_tf_tensor "
        "_center_to_corners_format_numpy _center_to_corners_format_tf "
        # These are for masks and keypoints, which ours does not take.
        "point_sample batch_sigmoid_ce_loss batch_dice_loss compute_keypoint_matching_cost"
    )

    #: The call, if there is one, and its arguments after the targets.
    given: Given | None = None
    rest: Sequence[Any] = ()
    extra: Mapping[str, Any] = {}

    @classmethod
    def call(cls, row: str, stock: Any, owner: Any, /, *args: Any, **extra: Any) -> Any:
        targets = args[1] if len(args) > 1 else None
        is_list = isinstance(targets, (list, tuple)) and targets
        if is_list and all(isinstance(x, Mapping) for x in (args[0], *args[1])):
            given = _given(*args[:2])
            if all(isinstance(x, Tensor) and x.dim() for x in (given.predicted, *given.boxes)):
                matcher = cls(stock, owner)
                matcher.given, matcher.rest, matcher.extra = given, args[2:], extra
                if boxes := matcher.box_count(given):
                    count_boxes(boxes)
                return matcher(given)
        return stock(owner, *args, **extra)

    @classmethod
    def example(cls, row: str, stock: Any) -> Any:
        """It raises for code that needs more than the probes have, so that `status` says so."""
        kind = class_of(stock)
        owner = kind.__new__(kind)
        torch.nn.Module.__init__(owner)
        weights = (name for name in cls.attributes.split() if "cost" in name)
        vars(owner).update(dict.fromkeys(weights, 2), alpha=0.25, focal_alpha=0.25, gamma=2)
        vars(owner).update(use_focal_loss=True, change_matcher=False, _compile_l1_cost=False)
        matcher = cls(stock, owner)
        matcher.rest = [2] * (parameters_of(stock)[2:3] == ("group_detr",))
        matcher.comparable(matcher.stock(*next(matcher.probes())))
        return matcher

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """The matcher's attributes, and the call's options, as far as it has them."""
        found = {name: getattr(self.owner, name, None) for name in self.attributes.split()}
        found.update(zip(parameters_of(self.method)[2:], self.rest))
        return {name: x for name, x in found.items() if x is not None}

    def has_usual_costs(self) -> bool:
        """Not with masks or keypoints, D-FINE's several matches a box, or DEIMv2's last epochs."""
        values, given = self.values, self.given
        has_changes = values.get("change_matcher")
        if has_changes and values.get("epoch", 0) >= values["matcher_change_epoch"]:
            return False
        if given and "mask_point_sample_ratio" in values:  # it is rfdetr's
            return not ("masks" in given.targets[0] or "pred_keypoints" in given.outputs)
        return not values.get("return_topk")

    def settings(self) -> Any:
        values = map(self.values.get, self.attributes.split())
        return type(self.owner), self.has_usual_costs(), repr([*values])

    def is_exact(self, given: Given) -> bool:
        """LW-DETR rounds the distances of 16-bit boxes, and ours does not."""
        is_narrow = given.predicted.dtype != torch.float32 and "group_detr" in self.values
        return self.has_usual_costs() and not is_narrow and super().is_exact(given)

    def rule_sets(self) -> Iterator[RuleSet]:
        for classes in ("focal", "", "focal of_logits", "focal of_logits picks_first"):
            for guard in scenes.guards("generalized_box_iou", "box_iou"):
                for result in ("", " in_dict"):
                    for corners in ("clamps", ""):
                        yield {"target": classes + result, "box_cxcywh_to_xyxy": corners, **guard}

    def rules(self, given: Given) -> Rules:
        l1, giou = (_first(self.values, f"cost_{x}", f"{x}_cost") for x in ("bbox", "giou"))
        guard = next((x for x in scenes.EPSILONS if x in self.traits), "none")
        order = order_of_sum(given.predicted.device, self.uses_cdist())
        return Rules(l1, giou, guard, scenes.EPSILONS.get(guard, 0), "clamps" in self.traits, order)

    def uses_cdist(self) -> bool:
        return True

    def class_weight(self) -> Any:
        return _first(self.values, "cost_class", "class_cost")

    def focal(self) -> tuple[float, float] | None:
        values = self.values
        if "focal" in self.traits and values.get("use_focal_loss", True):
            return _first(values, "alpha", "focal_alpha", default=0.25), values.get("gamma", 2.0)
        return None

    def stock(self, *args: Any) -> Any:
        (given,) = args
        rest = [given.groups, *self.rest[1:]] if given.groups else self.rest
        arguments = given.outputs, given.targets, *rest
        try:
            return self.installed(given)(self.owner, *arguments, **self.extra)
        except notes.ERRORS as error:
            whole = self.given or given  # this may be a piece
            images = zip(batches.names_of(whole.targets), whole.boxes)
            notes.explain(error, [whole.predicted, whole.logits], images)
            raise

    def ours(self, given: Given) -> Any:
        if not self.has_usual_costs():
            raise Mismatch("it has other costs than those of classes and boxes")
        found = self.matches(given, given.groups or self.values.get("group_detr", 1))
        return {"indices": found} if "in_dict" in self.traits else found

    def _is_sampled(self) -> bool:
        return bool(self.given and (self._survey.unknown or not self.has_usual_costs()))

    def cost_tolerance(self) -> float:
        """A sample's pieces round differently, and may be in half precision."""
        return 2e-3 * self._is_sampled()

    def probes(self) -> Iterator[tuple[Given]]:
        """Code that ours does not stand for may need any input, so it gets some of the call's."""
        if self.given and self._is_sampled():
            sizes = sizes_of(self.given)
            fullest = np.argsort(sizes)[-_IMAGES:].tolist()
            chosen = [(n, [*range(_BOXES)] if sizes[n] > _BOXES else None) for n in fullest]
            yield (self.images(self.given, chosen).but(is_probe=True),)
            return
        groups = 2 if "group_detr" in self.values else None
        for (x,) in super().probes():
            outputs = {**dict.fromkeys(_LOGITS, x.logits), "pred_boxes": x.predicted}
            targets = [{**dict.fromkeys(_LABELS, a), "boxes": b} for a, b in zip(x.labels, x.boxes)]
            yield (_given(outputs, targets, is_probe=True, groups=groups),)

    def images(self, given: Given, chosen: Sequence[tuple[int, list[int] | None]]) -> Given:
        sizes = sizes_of(given)
        outputs = _rows(given.outputs, len(sizes), [image for image, _ in chosen])
        targets = [
            given.targets[n] if rows is None else _rows(given.targets[n], sizes[n], rows)
            for n, rows in chosen
        ]
        return _given(outputs, targets, is_probe=given.is_probe, groups=given.groups)

    def joined(self, given: Given, results: list[Any]) -> Any:
        first = results[0]
        if isinstance(first, dict):
            return {key: self.joined(given, [x[key] for x in results]) for key in first}
        if isinstance(first, tuple):
            return tuple(self.joined(given, list(part)) for part in zip(*results))
        if not (isinstance(first, list) and 1 <= len(first) <= 2):
            raise Mismatch("its result is not a list with an item for each image")
        return [x[0] for x in results]


class OwnCosts(DetrMatcher):
    """One that is known to have other costs, and so has no fast tier to lose.

    RF-DETR's segmentation matcher is not rescued: its number of random points depends on the batch.
    """

    def has_usual_costs(self) -> bool:
        return False
