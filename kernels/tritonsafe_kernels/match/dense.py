"""Matching on the real matrix, a few rows at a time. Exact for any input."""

from __future__ import annotations

import torch
from torch import Tensor

from tritonsafe_kernels.match.rules import Options, band_labels, overlap

#: The temporaries of one float64 pair, at their peak.
_BYTES_PER_PAIR = 64

#: On a CPU, larger chunks only leave the cache.
_CPU_PAIRS = 2**20


def match(
    boxes: Tensor, anchors: Tensor, options: Options, scratch: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each anchor's box, label and best overlap. There is at least one box and one anchor."""
    pairs = scratch // _BYTES_PER_PAIR
    if anchors.device.type == "cpu":
        pairs = min(pairs, _CPU_PAIRS)
    rows = max(1, pairs // len(anchors))
    claim = torch.zeros(len(anchors), dtype=torch.int64, device=anchors.device)  # box number + 1

    for start in range(0, len(boxes), rows):
        some = boxes[start : start + rows]
        if options.iou is None:
            matrix = overlap(some[:, None], anchors, options)
        else:
            matrix = options.iou(some, anchors)
        if options.ignore is not None:
            matrix = matrix.masked_fill(options.ignore, -1)

        value, row = matrix.max(0)
        if start == 0:
            iou, box = value, row
        else:  # like max: the first of equals wins, and so does the first NaN
            better = (value > iou) | (value.isnan() & ~iou.isnan())
            iou, box = torch.where(better, value, iou), torch.where(better, row + start, box)
        if options.low_quality:
            claim = torch.max(claim, _claims(matrix, start, options))

    label = band_labels(iou, options).masked_fill_(iou.isnan(), options.rules.nan_label)
    if options.low_quality:
        claimed = claim > 0
        label.masked_fill_(claimed, 1)
        if options.reassigns:
            box = torch.where(claimed, claim - 1, box)
    return box, label, iou


def _claims(matrix: Tensor, start: int, options: Options) -> Tensor:
    """For each anchor, one more than the last box whose best anchor it is; else 0."""
    best, first = matrix.max(1, keepdim=True)
    if options.low_quality == "ties":
        chosen = matrix == best
    else:
        chosen = first == torch.arange(matrix.shape[1], device=matrix.device)
    nan_claims = options.rules.nan_label == 1
    eligible = ~(best < options.min_iou) if nan_claims else best >= options.min_iou
    number = torch.arange(start + 1, start + 1 + len(matrix), device=matrix.device)
    return (chosen * (number[:, None] * eligible)).amax(0)
