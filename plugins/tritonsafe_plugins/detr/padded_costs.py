"""rfdetr's padded costs, from 1.9.2. Its own code checks them and solves them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.experimental import KnownCode, Recognizer, RuleSet, Traits
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.detr.costs import blocks_of
from tritonsafe_plugins.common.detr.matcher import PICKS_FIRST, SortedCosts
from tritonsafe_plugins.detr import matcher
from tritonsafe_plugins.detr.matcher import DetrCall


class PaddedCall(DetrCall):
    """Its result is `(queries, boxes)`, for the boxes of the whole batch."""

    @property
    def recognizer(self) -> Recognizer[Any]:
        return RECOGNIZER

    def pads(self) -> bool:
        return True

    def has_usual_costs(self) -> bool:
        """Not so with a compiled distance, or with targets that the loader has padded."""
        is_padded = self.whole and "valid" in self.whole[1][0]
        return not (is_padded or vars(self.owner).get("_compile_l1_cost"))

    def comparable(self, result: Tensor) -> Any:
        return SortedCosts([result], self.cost_tolerance()) if self.is_sampled() else result

    def join(self, results: list[Tensor]) -> Tensor:
        return torch.cat([x[:, :size] for x, size in zip(results, self.sizes)], 1)


def costs_in_blocks(call: PaddedCall, traits: Traits) -> Tensor:
    if not call.has_usual_costs():
        raise Mismatch("its distance is compiled, or its targets are padded")
    if call.options.get("clamp_target_labels"):
        labels = torch.cat(list(call.labels)).clamp(0, call.logits.shape[-1] - 1)
        call = replace(call, labels=labels.split(call.sizes))
    by_cdist = not hasattr(call.owner, "_resolve_l1_cost")
    return torch.cat(blocks_of(matcher.block_costs(call, traits, by_cdist), call.sizes), 1)


def _rule_sets(call: PaddedCall) -> Iterator[RuleSet]:
    return (rules for rules in matcher.rule_sets(call) if rules["target"][-1:] == [PICKS_FIRST])


RECOGNIZER: Recognizer[PaddedCall] = Recognizer(
    known=KnownCode(__name__, "padded"),
    methods=("_focal_classification_cost", "_resolve_l1_cost"),
    settings=matcher.settings,
    ignored=("box_area", "pad_sequence", "is_compiling", "_L1_COST_COMPILE_KWARGS"),
    rule_sets=_rule_sets,
    probes=matcher.probes,
    probes_on_gpu=True,
)
