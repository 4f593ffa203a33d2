"""`encode_mask_results`, which encodes the masks that mmdet evaluates or saves."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonsafe.experimental import occurrences, reimplement
from tritonsafe_plugins.common import checks, encoding, unmoved
from tritonsafe_plugins.common.encoding import Encoded, EncodingCall
from tritonsafe_plugins.common.installed import Function, syntax_tree


@dataclass(eq=False)
class StackCall(EncodingCall):
    """mmdet 3's, for one stack of masks."""

    def stock(self) -> Any:
        return self.function(self.stacks[0].cpu().numpy())

    def result_with(self, encoded: list[Encoded]) -> Any:
        return encoded[0]

    def probe(self, masks: Tensor) -> StackCall:
        return replace(self, stacks=[masks])


@dataclass(eq=False)
class ByClassCall(EncodingCall):
    """mmdet 2's. Each mask is a stack of its own."""

    #: A list of arrays for each class, or a tuple of those lists and the masks' scores.
    results: Any

    def stock(self) -> Any:
        return self.function(self.results)

    def result_with(self, encoded: list[Encoded]) -> Any:
        rles = itertools.chain.from_iterable(encoded)
        by_class = [[next(rles) for _ in masks] for masks in _without_scores(self.results)]
        return (by_class, self.results[1]) if isinstance(self.results, tuple) else by_class

    def probe(self, masks: Tensor) -> ByClassCall:
        first, *others = masks.numpy()
        return replace(self, stacks=masks.split(1), results=[[first], [], others])

    def comparable(self, result: Any) -> Any:
        return _without_scores(result)


def _without_scores(results: Any) -> Any:
    return results[0] if isinstance(results, tuple) and len(results) == 2 else results


def _on_host(masks: Any) -> Tensor | None:
    """A tensor with the memory of that array or CPU tensor, if there can be one."""
    if isinstance(masks, Tensor):
        return masks if masks.device.type == "cpu" else None
    if type(masks) is not np.ndarray or masks.dtype not in (np.bool_, np.uint8):
        return None
    can_share = masks.flags.writeable and all(stride >= 0 for stride in masks.strides)
    return torch.from_numpy(masks) if can_share else None


def _read(function: FunctionType, masks: Any) -> EncodingCall | None:
    return encoding.if_covered(StackCall(function, None, [masks]))


def _read_on_host(function: FunctionType, masks: Any) -> EncodingCall | None:
    return _read(function, _on_host(masks))


def _read_by_class(function: FunctionType, results: Any) -> EncodingCall | None:
    by_class = _without_scores(results)
    if type(by_class) is not list or any(type(masks) is not list for masks in by_class):
        return None
    stacks = []
    for array in itertools.chain.from_iterable(by_class):
        if (mask := _on_host(array)) is None:
            return None
        stacks.append(mask[None])
    return encoding.if_covered(ByClassCall(function, None, stacks, results))


_DETACHED = "pred['masks'].detach()"


def _only_encodes_its_masks(process: Function) -> str | None:
    if reason := checks.contains(f"encode_mask_results({_DETACHED}.cpu().numpy())")(process):
        return reason
    if len(occurrences(syntax_tree(process), _DETACHED)) > 1:
        return "it does more with its masks than encode them"
    return None


_RECOGNIZER = encoding.recognizer(__name__)

PATCHES = [
    reimplement(
        "mmdet.structures.mask.utils:encode_mask_results",
        reason=encoding.REASON,
        read=_read_on_host,
        implementations=[encoding.encode],
        recognizer=_RECOGNIZER,
        examples=lambda function: [StackCall.example(function)],
    ),
    reimplement(
        "mmdet.core.mask.utils:encode_mask_results",
        reason=encoding.REASON,
        read=_read_by_class,
        implementations=[encoding.encode],
        recognizer=encoding.recognizer(__name__, "encoder_by_class"),
        examples=lambda function: [ByClassCall.example(function)],
    ),
    *(
        unmoved.patch(
            f"mmdet.evaluation.metrics.{metric}.process",
            value=_DETACHED,
            encoder="encode_mask_results",
            read=_read,
            recognizer=_RECOGNIZER,
            check=_only_encodes_its_masks,
        )
        for metric in ("coco_metric:CocoMetric", "lvis_metric:LVISMetric")
    ),
]
