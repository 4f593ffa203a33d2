"""rfdetr's padded costs, from 1.9.2. Its own code checks them and solves them."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.adapter import RuleSet
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.detr.matcher import Costs, blocks_of, sizes_of
from tritonsafe_plugins.detr.matcher import DetrMatcher


class PaddedCosts(DetrMatcher):
    table, pads = "detr:padded", True
    helpers = "_focal_classification_cost _resolve_l1_cost"
    unread = "box_area pad_sequence is_compiling _L1_COST_COMPILE_KWARGS"

    def has_usual_costs(self) -> bool:
        """Not so with a compiled distance, or with targets that the loader has padded."""
        is_padded = self.given and "valid" in self.given.targets[0]
        return not (is_padded or vars(self.owner).get("_compile_l1_cost"))

    def uses_cdist(self) -> bool:
        return not hasattr(self.owner, "_resolve_l1_cost")

    def rule_sets(self) -> Iterator[RuleSet]:
        return (x for x in super().rule_sets() if x["target"].endswith("picks_first"))

    def ours(self, given: Given) -> Tensor:
        if not self.has_usual_costs():
            raise Mismatch("its distance is compiled, or its targets are padded")
        sizes = sizes_of(given)
        if self.extra.get("clamp_target_labels"):
            labels = torch.cat(given.labels).clamp(0, given.logits.shape[-1] - 1)
            given = given.but(labels=labels.split(sizes))
        return torch.cat(blocks_of(self.costs(given), sizes), 1)

    def comparable(self, result: Tensor) -> Any:
        return Costs([result], self.cost_tolerance()) if self._is_sampled() else result

    def joined(self, given: Given, results: list[Tensor]) -> Tensor:
        return torch.cat([x[:, :size] for x, size in zip(results, sizes_of(given))], 1)
