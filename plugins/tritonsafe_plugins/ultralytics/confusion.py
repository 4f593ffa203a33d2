"""`ConfusionMatrix.process_batch`, with the IoUs of some detections at a time."""

from __future__ import annotations

import copy
import itertools
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonsafe.experimental import (
    OWN_CODE,
    Workload,
    risky_lengths,
    run_in_pieces,
    split_rows,
    stock_or_rescue,
    take_rows,
    unwatched,
)
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.installed import Function, by_name
from tritonsafe_plugins.common.memory import Array
from tritonsafe_plugins.common.scenes import scrambled
from tritonsafe_plugins.ultralytics.scoring import Claims

_PAIR_BYTES = 36

_USUAL_CONFIDENCE = 0.25


class _Counting(NamedTuple):
    """The rules in which releases differ."""

    #: From 8.4.184 the most confident detection chooses first. Before, the best IoU wins.
    is_greedy: bool
    #: From 8.3.154 to 8.4.102 a validator's default confidence stands for the usual one.
    raises_confidence: bool
    #: Before 8.3.55 an image with no match counts no false detections.
    needs_a_match: bool


class _Image(NamedTuple):
    """Views of a call's tensors. From 8.3.154 those are in dicts."""

    #: `(detections, 4)`, and `(detections, 0 or 1)`.
    boxes: Tensor
    angles: Tensor
    #: `(detections,)` each.
    scores: Tensor
    classes: Tensor
    #: `(labels, 4 or 5)`, and `(labels,)`.
    true_boxes: Tensor
    true_classes: Tensor

    @classmethod
    def of(cls, named: dict[str, Any]) -> _Image:
        found = named["detections"]
        if "batch" in named:
            boxes, batch = found["bboxes"], named["batch"]
            own = boxes[:, :4], boxes[:, 4:], found["conf"], found["cls"]
            return cls(*own, batch["bboxes"], batch["cls"])
        labels = named.get("labels")
        truth = (
            (named["gt_bboxes"], named["gt_cls"])
            if labels is None
            else (labels[:, 1:], labels[:, 0])
        )
        angles = found[:, 6 : truth[0].shape[1] + 2]
        return cls(found[:, :4], angles, found[:, 4], found[:, 5], *truth)


def process(stock: Function, matrix: Any, /, *args: Any) -> Any:
    function = unwatched(stock)
    named = by_name(function, args)
    try:
        image = _Image.of(named)
    except (AttributeError, LookupError, TypeError):  # there are no detections, or no labels
        return stock(matrix, *args)

    def rescue() -> None:
        if getattr(matrix, "matches", None) is not None:
            raise Mismatch("visualize=True keeps each match")
        counts = partial(_counts, function, matrix, named, _find_rules(function, matrix, named))
        matrix.matrix += run_in_pieces(counts, detections, labels * _PAIR_BYTES, workload.device)

    labels, detections = len(image.true_classes), len(image.classes)
    size, need = f"{labels:,} labels x {detections:,} detections", labels * detections * _PAIR_BYTES
    workload = Workload("confusion_matrix", size, need, image.boxes.device, labels)
    return stock_or_rescue(workload, lambda: function(matrix, *args), rescue, OWN_CODE)


def _counts(
    function: Function, matrix: Any, named: dict[str, Any], rules: _Counting, most: int = 16
) -> Array:
    image, limits = _Image.of(named), {**vars(matrix), **named}
    least = _USUAL_CONFIDENCE if rules.raises_confidence else limits["conf"]
    kept = (image.scores > least).nonzero()[:, 0]
    kept = kept[image.scores[kept].sort(descending=True, stable=True).indices]
    boxes, labels = torch.cat([image.boxes, image.angles], 1)[kept], len(image.true_classes)
    overlaps = function.__globals__["batch_probiou" if boxes.shape[1] == 5 else "box_iou"]

    above = np.nextafter(np.array([limits["iou_thres"]], np.float32), np.float32(2))
    claims = Claims(labels, above, is_greedy=True)
    label, best = np.full(len(kept), -1), np.zeros(len(kept))
    for some in split_rows(len(kept), most, avoid=risky_lengths(image.true_boxes)):
        iou = overlaps(image.true_boxes, boxes[some]).cpu().numpy()
        best[some] = iou.max(0)
        is_above = best[some] >= above
        label[some] = (
            claims.of(iou)[:, 0] if rules.is_greedy else np.where(is_above, iou.argmax(0), -1)
        )
    matched = np.flatnonzero(label >= 0)
    matched = matched[np.argsort(-best[matched], kind="stable")]
    matched = matched[np.unique(label[matched], return_index=True)[1]]

    classes, true = (x.long().cpu().numpy() for x in (image.classes[kept], image.true_classes))
    counts: Array = np.zeros_like(matrix.matrix)
    np.add.at(counts, (classes[matched], true[label[matched]]), 1)
    np.add.at(counts[matrix.nc], np.delete(true, label[matched]), 1)
    if len(matched) or not rules.needs_a_match:
        np.add.at(counts[:, matrix.nc], np.delete(classes, matched), 1)
    return counts


def _find_rules(function: Function, matrix: Any, named: dict[str, Any]) -> _Counting:
    """Those that count as the installed code does, in a crowd and in an image with no match."""
    fitting = list(itertools.starmap(_Counting, itertools.product((False, True), repeat=3)))
    for distance in (0, 1000):
        probe, trying = _probe(named, distance), copy.copy(matrix)
        trying.nc, trying.matrix = 5, np.zeros((6, 6))
        function(trying, *probe.values())
        fitting = [
            x for x in fitting if (_counts(function, trying, probe, x) == trying.matrix).all()
        ]
    if not fitting:
        raise Mismatch("the installed code follows rules of its own")
    return fitting[0]


def _probe(named: dict[str, Any], distance: float) -> dict[str, Any]:
    """Copies of the call's first rows, filled with boxes that make sense in either format."""
    probe, rows = dict(named), [0] * 40
    for name in {"detections", "labels", "gt_bboxes", "gt_cls"} & named.keys():
        probe[name] = take_rows(named[name], rows)
    if "batch" in named:
        probe["batch"] = {key: named["batch"][key][rows] for key in ("cls", "bboxes")}
    image = _Image.of(probe)
    values = scrambled(40, 11, seed=0).to(image.boxes.device)
    base = values.new_tensor([0, 0, 30, 30])
    image.boxes.copy_(base + 20 * values[:, :4] + distance * values.new_tensor([1, 0, 0, 0]))
    image.true_boxes[:, :4] = base + 20 * values[:, 4:8]
    image.scores.copy_(values[:, 8] ** 3)
    image.classes.copy_((values[:, 9] * 5).floor())
    image.true_classes.copy_((values[:, 10] * 5).floor())
    return probe
