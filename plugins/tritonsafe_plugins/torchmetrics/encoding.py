"""`_get_safe_item_values`, which encodes the masks that `MeanAveragePrecision.update` is given."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib.util import find_spec
from types import FunctionType
from typing import Any, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import Example, Runner, unwatched
from tritonsafe_plugins.common import encoding
from tritonsafe_plugins.common.encoding import Encoded, EncodingCall
from tritonsafe_plugins.common.installed import Function, class_of, with_globals

_WARN = "_warning_on_too_many_detections"


@dataclass(eq=False)
class ItemCall(EncodingCall):
    """Until 1.7 the function is a method of the metric."""

    #: The arguments before `item`: the metric, or else its settings, which end with its backend.
    leading: Sequence[Any]
    item: dict[str, Any]
    warn: bool
    #: It warns of too many detections only once, though a trial runs it twice.
    is_quiet: bool = False

    def _run(self, item: dict[str, Any]) -> Any:
        function = self.function
        if self.is_quiet:
            function = with_globals(function, {_WARN: lambda limit: None})
        result = function(*self.leading, item, self.warn)
        self.is_quiet = True
        return result

    def stock(self) -> Any:
        return self._run(self.item)

    def result_with(self, encoded: list[Encoded]) -> Any:
        """The installed code converts the boxes and warns, given masks of one pixel."""
        state = tuple((tuple(rle["size"]), rle["counts"]) for rle in encoded[0])
        blanks = torch.zeros(len(state), 1, 1, dtype=torch.uint8, device="cpu")
        result = self._run({**self.item, "masks": blanks})
        return [result[0], state] if isinstance(result, list) else state  # 1.0 gives masks alone

    def probe(self, masks: Tensor) -> ItemCall:
        item = {"boxes": torch.ones(len(masks), 4, device="cpu"), "masks": masks}
        return replace(self, stacks=[masks], item=item, is_quiet=True)

    def mask_module(self) -> Any:
        """Until 1.2 there is no choice of backend."""
        holder = self.leading[-1]
        return self.function.__globals__.get("mask_utils") or getattr(holder, "mask_utils", None)


# These play no part in encoding, and the installed code still calls them.
_IGNORED = (_WARN, "_fix_empty_tensors", "box_convert")
_RUNNER = Runner([encoding.encode], recognizer=encoding.recognizer(__name__, ignored=_IGNORED))


def item_values(stock: Function, /, *args: Any) -> Any:
    *leading, item, warn = args
    call = ItemCall(unwatched(stock), None, [item["masks"]], leading, item, warn)
    return _RUNNER.run(call) if encoding.if_covered(call) else stock(*args)


def examples(function: FunctionType) -> list[Example]:
    backend = next(filter(find_spec, ("pycocotools", "faster_coco_eval")), None)
    if backend is None:  # the metric cannot be made
        return []
    if "." in function.__qualname__:
        options = {} if backend == "pycocotools" else {"backend": backend}
        leading = [class_of(function)(iou_type="segm", **options)]
    else:
        leading = [("segm",), "xyxy", [1, 10, 100], function.__globals__["CocoBackend"](backend)]
    return [Example(_RUNNER, ItemCall.example(function, leading=leading, warn=False))]
