"""`CocoEvaluator.prepare_for_coco_segmentation`, which encodes a batch's masks.

From 1.6, rfdetr's training leaves that to torchmetrics, which has a plugin of its own.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tritonsafe import Replace
from tritonsafe.experimental import reimplement
from tritonsafe_plugins.common import checks, encoding
from tritonsafe_plugins.common.encoding import Encoded, EncodingCall
from tritonsafe_plugins.common.installed import with_globals

#: The evaluator's methods that find a label's category, as they are for a probe.
_CATEGORIES = {
    "_should_use_raw_category_ids": lambda labels: True,
    "_resolve_category_id": lambda label, is_raw: label,
}


@dataclass(eq=False)
class BatchCall(EncodingCall):
    #: By image: a dict whose masks are `(masks, 1, height, width)`, or an empty one.
    predictions: dict[Any, dict[str, Any]]

    def stock(self) -> Any:
        return self.function(self.owner, self.predictions)

    def result_with(self, encoded: list[Encoded]) -> Any:
        """The installed code runs on masks of one pixel, and its encoder hands out ours in turn."""
        rles = itertools.chain.from_iterable(encoded)
        encoder = SimpleNamespace(encode=lambda mask: [next(rles)])
        blanks = {
            image: {**found, "masks": torch.zeros(len(found["masks"]), 1, 1, 1, device="cpu")}
            for image, found in self.predictions.items()
            if found
        }
        return with_globals(self.function, {"mask_util": encoder})(self.owner, blanks)

    def probe(self, masks: Tensor) -> BatchCall:
        numbers = torch.arange(len(masks), device="cpu")
        found = {"masks": masks[:, None], "scores": numbers / 8, "labels": numbers}
        return replace(
            self,
            owner=SimpleNamespace(**_CATEGORIES),
            stacks=[masks, masks],
            predictions={7: found, 8: {}, 9: found},
        )

    def comparable(self, result: Any) -> Any:
        return list(map(repr, result))  # so that a score of NaN equals itself


def _read(function: FunctionType, evaluator: Any, predictions: Any) -> EncodingCall | None:
    if type(predictions) is not dict or any(type(x) is not dict for x in predictions.values()):
        return None
    stacks = []
    for found in filter(None, predictions.values()):
        masks = found.get("masks")
        if not (isinstance(masks, Tensor) and masks.dim() == 4 and masks.shape[1] == 1):
            return None
        stacks.append(masks[:, 0])
    return encoding.if_covered(BatchCall(function, evaluator, stacks, predictions))


_RECOGNIZER = encoding.recognizer(__name__, methods=tuple(_CATEGORIES))


def patch(module: str) -> Replace:
    return reimplement(
        f"{module}:CocoEvaluator.prepare_for_coco_segmentation",
        reason=encoding.REASON,
        read=_read,
        implementations=[encoding.encode],
        recognizer=_RECOGNIZER,
        examples=lambda function: [BatchCall.example(function)],
        check=checks.contains("mask_util"),  # 1.13 has another encoder
    )
