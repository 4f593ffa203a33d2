"""The rows of torchmetrics.

Most programs that import it evaluate no masks, so our code is loaded by the first call that does.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any, Callable

from tritonsafe import Plugin, Replace
from tritonsafe.plugin import expect


def _item_values(stock: Callable[..., Any], /, *args: Any) -> Any:
    settings, item = args[0], args[-2]
    iou_type = getattr(settings, "iou_type", settings)  # a method's first argument is the metric
    if not (type(item) is dict and "masks" in item and "segm" in iou_type):
        return stock(*args)

    from tritonsafe_plugins.torchmetrics import encoding

    return encoding.item_values(stock, *args)


def _examples(function: FunctionType) -> Any:
    from tritonsafe_plugins.torchmetrics import encoding

    return encoding.examples(function)


def _encoding(target: str, settings: str) -> Replace:
    return Replace(
        target,
        reason="it moves whole masks to the host, and transposes and scans every pixel",
        replacement=_item_values,
        check=expect(params=f"{settings} item warn"),
        substitute=_examples,
        announces=False,
    )


plugin = Plugin(
    "torchmetrics",
    [
        _encoding(
            "torchmetrics.detection.helpers:_get_safe_item_values",
            settings="iou_type box_format max_detection_thresholds coco_backend",
        ),
        _encoding(  # until 1.7
            "torchmetrics.detection.mean_ap:MeanAveragePrecision._get_safe_item_values",
            settings="self",
        ),
    ],
    needs=[],  # they are for speed, so a release that they do not suit is at no risk
)
