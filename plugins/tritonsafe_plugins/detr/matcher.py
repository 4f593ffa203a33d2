"""A matcher that takes a dict of outputs, and a dict of targets for each image."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Callable, Hashable, Iterator, Mapping, Sequence, TypeVar

import numpy as np
import torch
from torch import Tensor

from tritonsafe import Replace
from tritonsafe.experimental import (
    Check,
    KnownCode,
    Recognizer,
    RuleSet,
    Runner,
    Traits,
    reimplement,
)
from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_kernels.block_cost.fallback import Rules
from tritonsafe_plugins.common import batches, rows
from tritonsafe_plugins.common.detr import costs, matcher, notes
from tritonsafe_plugins.common.detr.matcher import (
    CLAMPS,
    FOCAL,
    OF_LOGITS,
    PICKS_FIRST,
    SOLVER,
    Chosen,
    MatcherCall,
    match_by_image,
)
from tritonsafe_plugins.common.installed import class_of, parameters_of
from tritonsafe_plugins.detr.diagonals import EPSILONS, divisor_rules

D = TypeVar("D", bound="DetrCall")

#: A trait: it returns `{"indices": matches}`.
_IN_DICT = "in_dict"

#: The originals' keys, and transformers'.
_LOGITS, _LABELS = ("pred_logits", "logits"), ("labels", "class_labels")

_WEIGHTS = "cost_class", "cost_bbox", "cost_giou", "class_cost", "bbox_cost", "giou_cost"
_ATTRIBUTES = (
    *_WEIGHTS,
    "use_focal_loss",
    "alpha",
    "focal_alpha",
    "gamma",
    "change_matcher",
    "matcher_change_epoch",
    "mask_point_sample_ratio",
)

#: A sample of a call has up to this many of its fullest images, and boxes in each.
_SAMPLED_IMAGES, _SAMPLED_BOXES = 3, 24


def patch(target: str, check: Check | None = None) -> Replace:
    """The row for a matcher's `forward`."""
    return reimplement(
        target,
        reason=rows.WHOLE_BATCH,
        check=check,
        read=DetrCall.read,
        around=with_notes,
        implementations=[match_in_blocks],
        rescue=match_by_image,
        recognizer=RECOGNIZER,
        examples=DetrCall.examples,
    )


def own_costs_patch(target: str) -> Replace:
    """The row for one that is known to have other costs than ours, and so is only rescued.

    RF-DETR's segmentation matcher is not: its number of random points depends on the batch.
    """
    return reimplement(
        target,
        reason=rows.WHOLE_BATCH,
        read=OwnCostsCall.read,
        around=with_notes,
        rescue=match_by_image,
        recognizer=RECOGNIZER,
    )


@dataclass(eq=False)
class DetrCall(MatcherCall):
    outputs: Mapping[str, Any]
    targets: Sequence[Mapping[str, Any]]
    #: The arguments after the targets, and the keywords.
    rest: Sequence[Any]
    options: dict[str, Any]
    #: The caller's own outputs and targets, of which this may be a piece. An example has None.
    whole: tuple[Mapping[str, Any], Sequence[Mapping[str, Any]]] | None

    @classmethod
    def read(
        cls: type[D], function: FunctionType, owner: Any, /, *args: Any, **options: Any
    ) -> D | None:
        if len(args) < 2 or not (isinstance(args[1], (list, tuple)) and args[1]):
            return None
        outputs, targets, *rest = args
        if not all(isinstance(x, Mapping) for x in (outputs, *targets)):
            return None
        fields = _fields_of(outputs, targets)
        if not all(
            isinstance(x, Tensor) and x.dim() for x in (fields["predicted"], *fields["boxes"])
        ):
            return None
        whole = outputs, targets
        call = cls(function, owner, **fields, solved=None, rest=rest, options=options, whole=whole)
        if boxes := call.box_count():
            count_boxes(boxes)
        return call

    @classmethod
    def examples(cls: type[D], function: FunctionType) -> list[D]:
        """It raises for code that needs more than the probes have, so that `status` says so."""
        kind = class_of(function)
        owner = kind.__new__(kind)
        torch.nn.Module.__init__(owner)
        vars(owner).update(dict.fromkeys(_WEIGHTS, 2), alpha=0.25, focal_alpha=0.25, gamma=2)
        vars(owner).update(use_focal_loss=True, change_matcher=False, _compile_l1_cost=False)
        rest = [2] if parameters_of(function)[2:3] == ("group_detr",) else []
        call = cls.example(function, owner, rest=rest, options={})
        next(probes(call, frozenset(), torch.device("cpu"))).stock()
        return [call]

    @property
    def recognizer(self) -> Recognizer[Any]:
        return RECOGNIZER

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """The matcher's attributes, and the call's options, as far as it has them."""
        found = {name: getattr(self.owner, name, None) for name in _ATTRIBUTES}
        found.update(zip(parameters_of(self.function)[2:], self.rest))
        return {name: x for name, x in found.items() if x is not None}

    def has_usual_costs(self) -> bool:
        """Not with masks or keypoints, D-FINE's several matches a box, or DEIMv2's last epochs."""
        values = self.values
        if (
            values.get("change_matcher")
            and values.get("epoch", 0) >= values["matcher_change_epoch"]
        ):
            return False
        if self.whole and "mask_point_sample_ratio" in values:  # it is rfdetr's
            outputs, targets = self.whole
            return not ("masks" in targets[0] or "pred_keypoints" in outputs)
        return not values.get("return_topk")

    def is_sampled(self) -> bool:
        """Code that ours does not stand for may need any input, so its probes are of the call's."""
        return bool(self.whole and not (self.is_known() and self.has_usual_costs()))

    def stock(self) -> Any:
        arguments = self.outputs, self.targets, *self.rest
        try:
            return self.installed()(self.owner, *arguments, **self.options)
        except notes.ERRORS as error:
            whole = _fields_of(*(self.whole or (self.outputs, self.targets)))
            images = zip(batches.names_of(whole["targets"]), whole["boxes"])
            notes.explain(error, [whole["predicted"], whole["logits"]], images)
            raise

    def is_exact(self) -> bool:
        """LW-DETR rounds the distances of 16-bit boxes, and ours does not."""
        is_narrow = self.predicted.dtype != torch.float32 and "group_detr" in self.values
        return self.has_usual_costs() and not is_narrow and super().is_exact()

    def focal(self, traits: Traits) -> tuple[float, float] | None:
        values = self.values
        if FOCAL in traits and values.get("use_focal_loss", True):
            return _first(values, "alpha", "focal_alpha", default=0.25), values.get("gamma", 2.0)
        return None

    def cost_tolerance(self) -> float:
        """A sample's pieces round differently, and may be in half precision."""
        return 2e-3 if self.is_sampled() else 0

    def with_images(self: D, chosen: Sequence[Chosen]) -> D:
        sizes = self.sizes
        outputs = _rows(self.outputs, len(sizes), [image for image, _ in chosen])
        targets = [
            self.targets[n] if some is None else _rows(self.targets[n], sizes[n], list(some))
            for n, some in chosen
        ]
        return replace(self, **_fields_of(outputs, targets))

    def join(self, results: list[Any]) -> Any:
        first = results[0]
        if isinstance(first, dict):
            return {key: self.join([x[key] for x in results]) for key in first}
        if isinstance(first, tuple):
            return tuple(self.join(list(part)) for part in zip(*results))
        if not (isinstance(first, list) and 1 <= len(first) <= 2):
            raise Mismatch("its result is not a list with an item for each image")
        return [x[0] for x in results]


class OwnCostsCall(DetrCall):
    def has_usual_costs(self) -> bool:
        return False


def _first(among: Mapping[str, Any], *names: str, default: Any = None) -> Any:
    return next((among[name] for name in names if name in among), default)


def _fields_of(outputs: Mapping[str, Any], targets: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Those of a `DetrCall`. A fork may have other keys, which matter only to its own code."""
    tensors = (x for x in outputs.values() if isinstance(x, Tensor) and x.dim() > 2)
    labels = [_first(x, *_LABELS) for x in targets]
    return {
        "predicted": outputs["pred_boxes"] if "pred_boxes" in outputs else next(tensors, None),
        "logits": _first(outputs, *_LOGITS),
        "boxes": [x.get("boxes", own) for x, own in zip(targets, labels)],
        "labels": labels,
        "outputs": outputs,
        "targets": targets,
    }


def _rows(x: Any, count: int, some: list[int]) -> Any:
    """`some` rows of everything in `x` that has `count` of them."""
    if isinstance(x, Mapping):
        return {key: _rows(value, count, some) for key, value in x.items()}
    if isinstance(x, Tensor) and x.shape[:1] == (count,):
        return x[some]
    is_list = isinstance(x, (list, tuple)) and not all(isinstance(y, Mapping) for y in x)
    return [x[n] for n in some] if is_list and len(x) == count else x


def with_notes(runner: Runner[D], call: D, _: Callable[[], Any]) -> Any:
    """For `around`. `call.stock` makes the caller's own call, and also explains its errors."""
    return runner.run(call)


def match_in_blocks(call: DetrCall, traits: Traits) -> Any:
    if not call.has_usual_costs():
        raise Mismatch("it has other costs than those of classes and boxes")
    matches = costs.solve(call, block_costs(call, traits), call.values.get("group_detr", 1))
    return {"indices": matches} if _IN_DICT in traits else matches


def block_costs(call: DetrCall, traits: Traits, by_cdist: bool = True) -> Tensor:
    """`(boxes, queries)`, with the installed matcher's weights."""
    costs.require_known(call)
    values = call.values
    guard = next((trait for trait in EPSILONS if trait in traits), "none")
    rules = Rules(
        _first(values, "cost_bbox", "bbox_cost"),
        _first(values, "cost_giou", "giou_cost"),
        guard,
        EPSILONS.get(guard, 0),
        CLAMPS in traits,
        costs.order_of_sum(call.predicted.device, by_cdist),
    )
    return costs.block_costs(call, traits, rules, _first(values, "cost_class", "class_cost"))


def settings(call: DetrCall) -> Hashable:
    return call.has_usual_costs(), repr([call.values.get(name) for name in _ATTRIBUTES])


def rule_sets(call: DetrCall) -> Iterator[RuleSet]:
    """Ours takes only known code, so these serve to add a release."""
    if not call.is_known():
        return
    class_costs = [[FOCAL], [], [FOCAL, OF_LOGITS], [FOCAL, OF_LOGITS, PICKS_FIRST]]
    results, conversions = [[], [_IN_DICT]], [[CLAMPS], []]
    for of_classes, of_divisors, of_result, of_conversion in itertools.product(
        class_costs, divisor_rules(), results, conversions
    ):
        target = [*of_classes, *of_result]
        yield {"target": target, "box_cxcywh_to_xyxy": of_conversion, **of_divisors}


def probes(call: D, traits: Traits, device: torch.device) -> Iterator[D]:
    if call.is_sampled():
        sizes, some = call.sizes, range(_SAMPLED_BOXES)
        fullest = np.argsort(sizes)[-_SAMPLED_IMAGES:].tolist()
        sample = call.with_images([(n, some if sizes[n] > len(some) else None) for n in fullest])
        yield replace(sample, solved=[])
        return
    rest = [2, *call.rest[1:]] if "group_detr" in call.values else call.rest
    for small in matcher.probes(call, traits, device):
        outputs = {**dict.fromkeys(_LOGITS, small.logits), "pred_boxes": small.predicted}
        targets = [
            {**dict.fromkeys(_LABELS, labels), "boxes": boxes}
            for labels, boxes in zip(small.labels, small.boxes)
        ]
        yield replace(small, outputs=outputs, targets=targets, rest=rest)


RECOGNIZER: Recognizer[DetrCall] = Recognizer(
    known=KnownCode(__name__, "matcher"),
    settings=settings,
    ignored=(
        SOLVER,
        "box_area",
        "logger",
        "is_torch_tensor",
        "is_tf_tensor",
        "_center_to_corners_format_numpy",
        "_center_to_corners_format_tf",
        # These are for masks and keypoints, which ours does not take.
        "point_sample",
        "batch_sigmoid_ce_loss",
        "batch_dice_loss",
        "compute_keypoint_matching_cost",
    ),
    rule_sets=rule_sets,
    probes=probes,
    probes_on_gpu=True,
)
