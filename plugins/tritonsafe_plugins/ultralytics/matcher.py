"""RT-DETR's matcher, which is given the batch's boxes in one tensor."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import KnownCode, Recognizer, Traits
from tritonsafe_kernels.block_cost.fallback import Rules
from tritonsafe_plugins.common.detr import costs, matcher
from tritonsafe_plugins.common.detr.matcher import SOLVER, Chosen, MatcherCall
from tritonsafe_plugins.common.installed import class_of, has_text

#: A trait: it makes float32 of the predictions.
_WIDENS = "widens"


@dataclass(eq=False)
class YoloMatcherCall(MatcherCall):
    @property
    def recognizer(self) -> Recognizer[YoloMatcherCall]:
        return RECOGNIZER

    def stock(self) -> Any:
        truth = torch.cat(list(self.boxes)), torch.cat(list(self.labels)), self.sizes
        return self.installed()(self.owner, self.predicted, self.logits, *truth)

    def pads(self) -> bool:
        return has_text(self.function, "pad_sequence")

    def is_exact(self) -> bool:
        return self.logits.is_contiguous() and super().is_exact()

    def focal(self, traits: Traits) -> tuple[float, float] | None:
        return (self.owner.alpha, self.owner.gamma) if self.owner.use_fl else None

    def with_images(self, chosen: Sequence[Chosen]) -> YoloMatcherCall:
        def picked(each: Sequence[Tensor]) -> list[Tensor]:
            return [each[image] if rows is None else each[image][rows] for image, rows in chosen]

        images = [image for image, _ in chosen]
        return replace(
            self,
            predicted=self.predicted[images],
            logits=self.logits[images],
            boxes=picked(self.boxes),
            labels=picked(self.labels),
        )

    def join(self, results: list[Any]) -> list[tuple[Tensor, Tensor]]:
        """A box is numbered within the batch."""
        starts = itertools.accumulate([0, *self.sizes])
        return [(queries, boxes + start) for ((queries, boxes), *_), start in zip(results, starts)]


def read(
    function: FunctionType, owner: Any, /, *args: Any, **options: Any
) -> YoloMatcherCall | None:
    if len(args) < 5 or options or getattr(owner, "with_mask", False):
        return None
    predicted, logits, boxes, labels, sizes = args[:5]
    boxes, labels = boxes.split(sizes), labels.split(sizes)
    return YoloMatcherCall(function, owner, predicted, logits, boxes, labels, solved=None)


def examples(function: FunctionType) -> list[YoloMatcherCall]:
    return [YoloMatcherCall.example(function, class_of(function)())]


def match_in_blocks(call: YoloMatcherCall, traits: Traits) -> list[tuple[Tensor, Tensor]]:
    costs.require_known(call)
    if _WIDENS in traits:
        call = replace(call, predicted=call.predicted.float(), logits=call.logits.float())
    gain, order = call.owner.cost_gain, costs.order_of_sum(call.predicted.device, by_cdist=False)
    rules = Rules(gain["bbox"], gain["giou"], "yolo", 1e-7, partner=order)
    matches = costs.solve(call, costs.block_costs(call, traits, rules, gain["class"]))
    return call.join([[pair] for pair in matches])


def _probes(
    call: YoloMatcherCall, traits: Traits, device: torch.device
) -> Iterator[YoloMatcherCall]:
    first, *others = matcher.probes(call, traits, device)
    yield from (first, *others)
    yield replace(first, predicted=first.predicted.bfloat16())


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "matcher"),
    attributes=("cost_gain", "use_fl", "alpha", "gamma", "with_mask"),
    ignored=(SOLVER,),
    rule_sets=lambda _: [{"target": [_WIDENS]}, {"target": []}],
    probes=_probes,
    probes_on_gpu=True,
)
