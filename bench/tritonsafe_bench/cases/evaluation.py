"""Each installed framework's evaluation of one image's masks, patched and stock."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_bench.cases.encoding import Masks, noise, ragged_objects
from tritonsafe_bench.cases.frameworks import missing
from tritonsafe_bench.cases.masks import small_objects
from tritonsafe_bench.contest import OURS, Case, Contender, Contest

Run = Callable[[], Any]

#: A trial takes up to this many calls.
_TRIAL_CALLS = 4


def _detections(masks: Tensor) -> dict[str, Tensor]:
    count = len(masks)
    return {
        "masks": masks,
        "boxes": masks.new_ones((count, 4), dtype=torch.float32),
        "scores": torch.linspace(1, 0.1, count, device=masks.device),
        "labels": masks.new_zeros(count, dtype=torch.int64),
    }


def _with_truth(masks: Tensor) -> tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]:
    """As many true masks, a few pixels away. They are bytes, as data sets give them."""
    return [_detections(masks)], [_detections(masks.roll((2, 3), (1, 2)).to(torch.uint8))]


def _torchmetrics(masks: Tensor) -> Run:
    metric = import_module("torchmetrics.detection").MeanAveragePrecision(iou_type="segm")
    metric.warn_on_many_detections = False
    found, truth = _with_truth(masks)

    def update() -> Any:
        metric.update(found, truth)
        return metric.detection_mask.pop(), metric.groundtruth_mask.pop()

    return update


def _detectron2(masks: Tensor) -> Run:
    from detectron2.evaluation import COCOEvaluator
    from detectron2.structures import Boxes, Instances

    evaluator = object.__new__(COCOEvaluator)  # its constructor reads a data set
    evaluator._cpu_device, found = torch.device("cpu"), _detections(masks)
    instances = Instances(
        masks.shape[1:],
        pred_boxes=Boxes(found["boxes"]),
        scores=found["scores"],
        pred_classes=found["labels"],
        pred_masks=masks,
    )

    def process() -> Any:
        evaluator.reset()
        evaluator.process([{"image_id": 0}], [{"instances": instances}])
        return evaluator._predictions

    return process


def _mmdet(masks: Tensor) -> Run:
    if import_module("mmdet").__version__.startswith("2."):
        arrays = list(masks.cpu().numpy())  # as its heads return them
        return partial(import_module("mmdet.core").encode_mask_results, [arrays])

    metric, found = import_module("mmdet.evaluation").CocoMetric(metric="segm"), _detections(masks)
    image = {"img_id": 0, "ori_shape": masks.shape[1:], "instances": []}
    image["pred_instances"] = {**found, "bboxes": found["boxes"]}

    def process() -> Any:
        metric.process({}, [image])
        return metric.results.pop()[1]["masks"]

    return process


def _rfdetr(masks: Tensor) -> Run:
    match = import_module("rfdetr.evaluation.matching").build_matching_data
    found, truth = _with_truth(masks)
    return lambda: match(found, truth, iou_type="segm")[0]["matches"].tolist()


_STEPS = [
    ("torchmetrics", "MeanAveragePrecision.update", _torchmetrics),
    ("detectron2", "COCOEvaluator.process", _detectron2),
    ("mmdet", "encode_mask_results", _mmdet),
    ("rfdetr", "build_matching_data", _rfdetr),
]

_INPUTS: list[tuple[str, Masks, int, int]] = [
    ("small masks", small_objects, 200, 1024),
    ("large masks", ragged_objects, 7, 640),
    ("masks of noise", noise, 7, 1024),
]


def _contest(
    step: Callable[[Tensor], Run], make: Masks, count: int, side: int, device: torch.device
) -> Contest:
    run = step(make((count, side, side), device))

    def patch() -> None:
        tritonsafe.activate()
        run()  # a first call runs the probes

    for _ in range(_TRIAL_CALLS):
        patch()
    stock = Contender("stock", run, prepare=tritonsafe.deactivate)
    return Contest([Contender(OURS, run, prepare=patch), stock], least_rounds=5)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for package, name, step in _STEPS:
        if find_spec(package) is None:
            yield Case("evaluation", f"{package} {name}", partial(missing, package))
            continue
        for kind, make, count, side in _INPUTS:
            yield Case(
                "evaluation",
                f"{package} {name}, {count} {kind}, {side} px",
                partial(_contest, step, make, count, side, device),
                needs_bytes=12 * count * side**2,  # with the floats that rfdetr makes
            )
