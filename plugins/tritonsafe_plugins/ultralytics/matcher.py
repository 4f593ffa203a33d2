"""RT-DETR's matcher, which is given the batch's boxes in one tensor."""

from __future__ import annotations

import itertools
from typing import Any, Iterator, Sequence

import torch

from tritonsafe_kernels.block_cost.fallback import Rules
from tritonsafe_plugins.common.adapter import RuleSet
from tritonsafe_plugins.common.arguments import Given, has_text
from tritonsafe_plugins.common.detr.matcher import Matcher, order_of_sum, sizes_of


class YoloMatcher(Matcher):
    table, unread = "ultralytics:matcher", "linear_sum_assignment"
    attributes = "cost_gain use_fl alpha gamma with_mask"

    @classmethod
    def call(cls, row: str, stock: Any, owner: Any, /, *args: Any, **extra: Any) -> Any:
        if len(args) < 5 or extra or getattr(owner, "with_mask", False):
            return stock(owner, *args, **extra)
        predicted, logits, boxes, labels, sizes = args[:5]
        given = Given(predicted=predicted, logits=logits, boxes=boxes.split(sizes))
        given.labels = labels.split(sizes)
        return cls(stock, owner)(given, as_called=lambda: stock(owner, *args))

    @property
    def pads(self) -> bool:  # type: ignore[override]
        return has_text(getattr(self.method, "__func__", self.method), "pad_sequence")

    def is_exact(self, given: Given) -> bool:
        return given.logits.is_contiguous() and super().is_exact(given)

    def rule_sets(self) -> list[RuleSet]:
        return [{"target": "widens"}, {"target": ""}]

    def rules(self, given: Given) -> Rules:
        gain, order = self.owner.cost_gain, order_of_sum(given.predicted.device, False)
        return Rules(gain["bbox"], gain["giou"], "yolo", 1e-7, partner=order)

    def class_weight(self) -> Any:
        return self.owner.cost_gain["class"]

    def focal(self) -> tuple[float, float] | None:
        return (self.owner.alpha, self.owner.gamma) if self.owner.use_fl else None

    def probes(self) -> Iterator[tuple[Given]]:
        (first,), *others = super().probes()
        yield from ((first,), *others)
        yield (first.but(predicted=first.predicted.bfloat16()),)

    def stock(self, *args: Any) -> Any:
        (given,) = args
        truth = torch.cat(given.boxes), torch.cat(given.labels), sizes_of(given)
        return self.installed(given)(self.owner, given.predicted, given.logits, *truth)

    def ours(self, given: Given) -> Any:
        if "widens" in self.traits:
            given = given.but(predicted=given.predicted.float(), logits=given.logits.float())
        return self.joined(given, [[pair] for pair in self.matches(given)])

    def images(self, given: Given, chosen: Sequence[tuple[int, list[int] | None]]) -> Given:
        numbers = [image for image, _ in chosen]
        boxes, labels = (
            [each[image] if rows is None else each[image][rows] for image, rows in chosen]
            for each in (given.boxes, given.labels)
        )
        predicted, logits = given.predicted[numbers], given.logits[numbers]
        return given.but(predicted=predicted, logits=logits, boxes=boxes, labels=labels)

    def joined(self, given: Given, results: list[Any]) -> Any:
        """A box is numbered within the batch."""
        starts = itertools.accumulate([0, *sizes_of(given)])
        return [(queries, boxes + start) for ((queries, boxes), *_), start in zip(results, starts)]
