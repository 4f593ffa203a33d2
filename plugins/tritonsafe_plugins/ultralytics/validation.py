"""A validator's `_process_batch`, on some predictions and some labels at a time.

The installed code still computes each IoU, so this serves boxes, masks, poses and rotated boxes.
Only the matching is ours, since it looks across rows.
"""

from __future__ import annotations

import copy
import itertools
import math
from functools import partial
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from tritonsafe.experimental import (
    Rows,
    Workload,
    fits,
    join_pieces,
    risky_lengths,
    run_in_pieces,
    split_rows,
    stock_or_rescue,
    take_rows,
    unwatched,
)
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.installed import Function, by_name, with_globals
from tritonsafe_plugins.common.scenes import scrambled
from tritonsafe_plugins.ultralytics.scoring import Claims

#: `match_predictions`: from the classes of predictions and labels, and their IoUs, which are right.
Matcher = Callable[[Tensor, Tensor, Tensor], Any]

_PREDICTED = "preds", "detections", "pred_masks", "pred_kpts"
_LABELLED = "labels", "gt_bboxes", "gt_cls", "gt_masks", "gt_kpts"
_LABELLED_KEYS = "cls", "bboxes", "masks", "keypoints"

#: Stock's bytes for each pair of boxes, of rotated boxes and of keypoints.
_PAIR, _ROTATED_PAIR, _KEYPOINT = 25, 36, 16

#: For each pixel of a label's mask that is made from a map of numbers.
_FROM_A_MAP = 9


class Image:
    """A call's arguments. From 8.3.154 they are two dicts, and before that tensors."""

    def __init__(self, named: dict[str, Any]) -> None:
        self.named, preds, batch = named, named.get("preds"), named.get("batch")
        if preds is not None and batch is not None:
            self.predicted, self.labelled = preds["cls"], batch["cls"]
            self.masks, self.predicted_masks = batch.get("masks"), preds.get("masks")
            self.keypoints, self.is_rotated = batch.get("keypoints"), batch["bboxes"].shape[-1] == 5
        else:
            self.predicted = named["detections"][:, 5]
            self.labelled = named["labels"][:, 0] if "labels" in named else named["gt_cls"]
            self.masks, self.predicted_masks = named.get("gt_masks"), named.get("pred_masks")
            self.keypoints = named.get("gt_kpts")
            self.is_rotated = named["detections"].shape[1] == 7
        self.has_map = self.masks is not None and len(self.masks) == 1 < len(self.labelled)
        #: Stock has floats, so these are from `prepare` or `label_masks`.
        self.has_bools = self.masks is not None and self.masks.dtype == torch.bool
        self.pixels = (
            0 if self.predicted_masks is None else math.prod(self.predicted_masks.shape[1:])
        )
        self.pair_bytes = _ROTATED_PAIR if self.is_rotated else _PAIR
        if self.keypoints is not None:
            self.pair_bytes += _KEYPOINT * self.keypoints.shape[1]

    def peak_bytes(self) -> float:
        labels, predictions = len(self.labelled), len(self.predicted)
        need = labels * predictions * self.pair_bytes
        if need and self.pixels and self.masks is not None:
            if self.has_bools:
                need += self.pixels * labels * 4
            if self.has_map:
                need += self.pixels * labels * _FROM_A_MAP
            if not self.predicted_masks.is_floating_point():
                need += self.pixels * predictions * 4
        return need

    def part(self, predictions: slice, labels: slice) -> list[Any]:
        def labelled(x: Any) -> Any:
            if x is not self.masks:
                return x[labels]
            return x - labels.start if self.has_map else x[labels].float()

        named = dict(self.named)
        for name, x in self.named.items():
            if name == "batch":
                named[name] = {**x, **{key: labelled(x[key]) for key in _LABELLED_KEYS if key in x}}
            elif x is not None and name in (*_PREDICTED, *_LABELLED):
                named[name] = take_rows(x, predictions) if name in _PREDICTED else labelled(x)
        return list(named.values())


def process(stock: Function, validator: Any, /, *args: Any) -> Any:
    function = unwatched(stock)
    if is_piece(validator):
        return stock(validator, *args)
    try:
        image = Image(by_name(function, args))
    except (AttributeError, LookupError, TypeError):
        raise Mismatch("it is given an argument that the plugin does not take") from None
    labels, predictions = len(image.labelled), len(image.predicted)
    size = f"{labels:,} labels x {predictions:,} predictions"
    workload = Workload(
        "match_predictions", size, image.peak_bytes(), image.predicted.device, labels
    )

    def rescue() -> Any:
        """A piece is as many predictions as it has room for, with as many labels' masks."""
        each = labels * image.pair_bytes + image.pixels * (_FROM_A_MAP + 8)
        attempt = partial(_in_blocks, function, validator, image)
        return run_in_pieces(attempt, max(labels, predictions), each, workload.device)

    def whole() -> Any:
        given = image.part(slice(None), slice(0, None)) if image.has_bools else args
        return function(validator, *given)

    return stock_or_rescue(workload, whole, rescue)


def is_piece(validator: Any) -> bool:
    """Whether it is the copy with which a rescue scores a piece."""
    return "match_predictions" in vars(validator)


def _in_blocks(function: Function, validator: Any, image: Image, most: int) -> Any:
    count = len(image.labelled)
    avoid = risky_lengths(image.named)
    labels = split_rows(count, most if image.pixels else count, avoid=avoid)
    avoid.update(some.stop - some.start for some in labels)
    is_greedy, device = _find_rule(function, validator, image.predicted.device)
    thresholds = validator.iouv.cpu().numpy()
    claims: dict[int, Claims] = {}

    def score(predictions: slice) -> Any:
        """Each metric's IoUs are gathered. With the last labels, its matches are returned."""
        blocks: dict[int, list[Tensor]] = {}

        def match(predicted: Tensor, labelled: Tensor, iou: Tensor) -> Tensor:
            metric = next(metrics)
            blocks.setdefault(metric, []).append(iou * (labelled[:, None] == predicted))
            if len(blocks[metric]) < len(labels):
                return torch.zeros(len(predicted), len(thresholds), dtype=torch.bool, device=device)
            claims.setdefault(metric, Claims(count, thresholds, is_greedy))
            taken = claims[metric].of(torch.cat(blocks.pop(metric)).cpu().numpy())
            return torch.from_numpy(taken >= 0).to(device)

        for some in labels:
            metrics = itertools.count()
            result = _with_matcher(match, function, validator, image.part(predictions, some))
        if blocks or not claims:
            raise Mismatch("the installed code does its own matching")
        return result

    found = [score(some) for some in split_rows(len(image.predicted), most, avoid=avoid)]
    if isinstance(found[0], dict):
        return {key: np.concatenate([x[key] for x in found]) for key in found[0]}
    return torch.cat(found)


def _with_matcher(match: Matcher, function: Function, validator: Any, args: list[Any]) -> Any:
    if hasattr(validator, "match_predictions"):
        validator = copy.copy(validator)
        validator.match_predictions = match
        return function(validator, *args)
    found = []  # before 8.0.151 the matching is written out, after one call for the IoUs

    def noting(iou: Any) -> Any:
        def call(*args: Any, **options: Any) -> Any:
            found.append(iou(*args, **options))
            return found[-1]

        return call

    names = {"box_iou", "mask_iou", "kpt_iou"} & function.__globals__.keys()
    with_globals(function, {x: noting(function.__globals__[x]) for x in names})(validator, *args)
    return match(args[0][:, 5], args[1][:, 0], *found)


def _find_rule(
    function: Function, validator: Any, device: torch.device
) -> tuple[bool, torch.device]:
    """Whether the installed matching is greedy, as from 8.4.176, and its result's device."""
    order = scrambled(12 * 20, seed=0).argsort().view(12, 20)
    iou, thresholds = (0.3 + 0.7 * order / order.numel()).to(device), validator.iouv.cpu().numpy()
    iou[0, 0] = iou[:, 0].zero_()[0] + float(thresholds[0])
    labelled, predicted = ((torch.arange(x, device=device) % 3).float() for x in iou.shape)
    if hasattr(validator, "match_predictions"):
        expected = validator.match_predictions(predicted, labelled, iou.clone())
    else:
        given = with_globals(function, {"box_iou": lambda *_: iou.clone()})
        expected = given(validator, predicted[:, None].repeat(1, 6), labelled[:, None].repeat(1, 5))
    offers = (iou * (labelled[:, None] == predicted)).cpu().numpy()
    for is_greedy in (True, False):
        found = Claims(len(iou), thresholds, is_greedy).of(offers) >= 0
        if np.array_equal(found, expected.cpu().numpy()):
            return is_greedy, expected.device
    raise Mismatch("the installed code follows rules of its own")


def has_native_masks(validator: Any) -> bool:
    """Whether its masks have the size of the input, as for `save_json`."""
    return getattr(validator.process, "__name__", "") == "process_mask_native"


def bytes_per_label(validator: Any, batch: dict[str, Any]) -> int:
    """Stock's, in `_prepare_batch`."""
    pixels: int = math.prod(batch["masks"].shape[1:])
    if has_native_masks(validator):
        pixels = max(pixels, math.prod(batch["img"].shape[2:]))
    return _FROM_A_MAP * pixels


def prepare(stock: Function, validator: Any, image: int, batch: dict[str, Any]) -> Any:
    """From 8.3.193 it makes floats of every label's mask. A rescue keeps them as bools."""
    function, masks, images = unwatched(stock), batch["masks"], batch["batch_idx"]
    # The image's own count takes a host sync, so the batch's stands for it while there is room.
    count, each = len(images), bytes_per_label(validator, batch)
    if not fits(count * each, masks.device):
        count = int((images == image).sum())

    def rescue() -> Any:
        own = (images == image).nonzero()[:, 0]
        return join_pieces(
            lambda rows: part(own, rows), len(own), each, masks.device, advice="Lower imgsz"
        )

    def part(own: Tensor, rows: Rows) -> Any:
        some = {**batch, "batch_idx": torch.full_like(images, -1).index_fill_(0, own[rows], image)}
        if validator.args.overlap_mask:
            numbers = masks.new_zeros(len(own) + 1)
            numbers[1:][rows] = torch.arange(1, len(own[rows]) + 1).to(numbers)
            some["masks"] = {image: numbers[masks[image].long()]}
        prepared = function(validator, image, some)
        return {**prepared, "masks": prepared["masks"].bool()}

    workload = Workload("prepare_masks", f"{count:,} masks", count * each, masks.device, count)
    return stock_or_rescue(workload, lambda: function(validator, image, batch), rescue)
