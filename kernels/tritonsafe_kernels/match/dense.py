"""Matching on the real matrix, a few rows at a time. Exact for any input."""

from __future__ import annotations

import torch
from torch import Tensor

from tritonsafe_kernels.match.rules import Options, band_labels, overlap, reassigns

#: The temporaries of one pair at their peak: in our own float32 arithmetic, and in any other.
_BYTES_PER_FLOAT32_PAIR, _BYTES_PER_PAIR = 32, 64

#: On a CPU, larger chunks only leave the cache.
_CPU_PAIRS = 2**20


def match(
    boxes: Tensor, anchors: Tensor, options: Options, scratch: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each anchor's box, label and best overlap. There is at least one box and one anchor."""
    is_float32 = options.iou is None and boxes.dtype == anchors.dtype == torch.float32
    pairs = scratch // (_BYTES_PER_FLOAT32_PAIR if is_float32 else _BYTES_PER_PAIR)
    if anchors.device.type == "cpu":
        pairs = min(pairs, _CPU_PAIRS)
    rows = max(1, pairs // len(anchors))
    iou, box, claim = _reduce(boxes[:rows], anchors, options, 0)
    for start in range(rows, len(boxes), rows):
        value, row, later = _reduce(boxes[start : start + rows], anchors, options, start)
        # Like max: the first of equals wins, and so does the first NaN.
        better = (value > iou) | (value.isnan() & ~iou.isnan())
        iou, box = torch.where(better, value, iou), torch.where(better, row + start, box)
        if claim is not None and later is not None:
            claim = torch.max(claim, later)
    return _labelled(iou, box, claim, options)


def match_whole(boxes: Tensor, anchors: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """As `match` with no loop, for graph capture; there may also be no boxes or no anchors."""
    if boxes.shape[0] and anchors.shape[0]:
        return _labelled(*_reduce(boxes, anchors, options, 0), options)
    dtype = anchors.dtype if options.iou else overlap(boxes[:0], anchors[:0], options).dtype
    iou = anchors.new_zeros(anchors.shape[0], dtype=dtype)
    if options.ignore is not None:
        iou = iou.masked_fill(options.ignore, -1)
    box = torch.zeros_like(iou, dtype=torch.int64)
    return box, torch.full_like(iou, options.labels[0], dtype=torch.int8), iou


def _reduce(
    boxes: Tensor, anchors: Tensor, options: Options, start: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    if options.iou is None:
        matrix = overlap(boxes[:, None], anchors, options)
    else:
        matrix, expected = options.iou(boxes, anchors), (boxes.shape[0], anchors.shape[0])
        got = matrix.shape if isinstance(matrix, Tensor) else type(matrix).__name__
        if got != expected:
            raise ValueError(f"iou must return a tensor of shape {expected}, got {got}")
    if options.ignore is not None:
        matrix = matrix.masked_fill(options.ignore, -1)
    iou, box = matrix.max(0)
    return iou, box, _claims(matrix, start, options) if options.low_quality else None


def _claims(matrix: Tensor, start: int, options: Options) -> Tensor:
    """For each anchor, one more than the last box whose best anchor it is; else 0."""
    if options.low_quality == "ties":
        best = matrix.amax(1, keepdim=True)
        chosen = matrix == best
    else:
        best, first = matrix.max(1, keepdim=True)
        chosen = first == torch.arange(matrix.shape[1], device=matrix.device)
    nan_claims = options.rules.nan_label == 1
    eligible = ~(best < options.min_iou) if nan_claims else best >= options.min_iou
    number = torch.arange(matrix.shape[0], dtype=torch.int32, device=matrix.device) + (start + 1)
    return (chosen * (number[:, None] * eligible)).amax(0)


def _labelled(
    iou: Tensor, box: Tensor, claim: Tensor | None, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    label = band_labels(iou, options).masked_fill(iou.isnan(), options.rules.nan_label)
    if claim is not None:
        claimed = claim > 0
        label = label.masked_fill(claimed, 1)
        if reassigns(options):
            box = torch.where(claimed, claim.long() - 1, box)
    return box, label, iou + 0  # -0.0 becomes 0.0, as it is wherever a pair is skipped
