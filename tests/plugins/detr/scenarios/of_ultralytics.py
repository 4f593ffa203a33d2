"""The matcher of ultralytics' RT-DETR."""

import importlib

import torch

from plugins.common.scenarios.stages import both_ways
from plugins.detr.scenarios import batches as made


def matcher(use_fl=True):
    """Older releases have none."""
    kind = importlib.import_module("ultralytics.models.utils.ops").HungarianMatcher
    return kind({"class": 2, "bbox": 5, "giou": 2}, use_fl)


def arguments(logits, predicted, truth):
    joined = (torch.cat([x[key] for x in truth]) for key in ("boxes", "labels"))
    return predicted.contiguous(), logits.contiguous(), *joined, [len(x["boxes"]) for x in truth]


def _matched(dtype=torch.float32):
    return [
        made.solved(matcher(use_fl), (arguments(*x) for x in made.batches(dtype=dtype)))
        for use_fl in (True, False)
    ]


def case_matchers():
    return _matched()


def case_matchers_under_autocast():
    with made.autocast() as dtype:
        return _matched(dtype)


def case_crowd():
    given = arguments(
        torch.randn(8, 300, made.CLASSES), made.boxes(8, 300), made.targets([2000, *[7] * 7])
    )
    return both_ways(70, lambda: [torch.stack(x).tolist() for x in matcher()(*given)])
