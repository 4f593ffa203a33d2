"""What the plugins that fuse anchor matching share.

Forks keep their parent's module names and version, so neither is trusted. Before a matcher is
replaced, its structure is checked, and its results are compared with ours on an awkward input.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Optional, Sequence, Tuple

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.plugin import Mismatch, expect, has_kernel, report_repair, verify

#: From boxes and anchors to the tensors that matching yields, the best overlaps among them.
Matcher = Callable[[Tensor, Tensor], Tuple[Optional[Tensor], ...]]

INT_MAX = 2**31 - 1

#: Past this many elements, masks are searched in pieces. Old CUDA builds fail just under INT_MAX.
LARGE = 2**30

#: A box that overlaps nothing makes a whole row of hits, at 16 bytes each.
_SMALL_PIECE = 2**24

#: Below this many pairs, or boxes, the stock code is as quick and its matrix is small.
_FUSE_FROM_PAIRS, _FUSE_FROM_BOXES = 200_000, 3

_STOCK_BYTES_PER_PAIR = 48

_agreements: dict[object, bool] = {}


def is_worth_fusing(boxes: Any, anchors: Any) -> bool:
    return (
        type(boxes) is type(anchors) is Tensor
        and boxes.dim() == anchors.dim() == 2
        and boxes.shape[0] * anchors.shape[0] >= _FUSE_FROM_PAIRS
        and boxes.shape[0] >= _FUSE_FROM_BOXES
        and boxes.device == anchors.device
    )


def stock_while_it_fits(
    stock: Callable[[], Any], boxes: Tensor, anchors: Tensor, suits_kernel: bool
) -> Any:
    """The result of `stock()`, or None if the call is ours to make.

    On a GPU only the kernel is quicker than the stock code. On a CPU ours always is, and running
    out of memory there would kill the process.
    """
    device = anchors.device
    if device.type == "cpu" or len(boxes) * len(anchors) > LARGE:
        return None
    if suits_kernel and has_kernel("match_boxes", device):
        return None
    try:
        return stock()
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        sizes = f"{len(boxes):,} boxes x {len(anchors):,} anchors"
        report_repair("match_boxes", f"{sizes} ran out of memory; matched them in pieces", error)
    return None


def require_stock(function: Any, target: str, only: str | None = None) -> None:
    """Raise `Mismatch` unless `function` is `module:qualname`, and uses no name outside `only`."""
    function = getattr(function, "__func__", function)
    if reason := _difference(function, target, only) if hasattr(function, "__code__") else "it":
        raise Mismatch(f"{getattr(function, '__qualname__', function)} is not {target}: {reason}")


@functools.lru_cache(maxsize=64)
def _difference(function: Any, target: str, only: str | None) -> str | None:
    module, _, qualname = target.partition(":")
    at_home = function.__globals__ is getattr(sys.modules.get(module), "__dict__", None)
    if not at_home or function.__qualname__ != qualname:
        return "it has been overridden or wrapped"
    return expect(only=only)(function)


def _awkward_inputs(columns: int) -> list[tuple[Tensor, Tensor]]:
    """Ties, duplicates and overlaps in every band; then also a box that overlaps nothing."""
    step = torch.arange(160, dtype=torch.float32, device="cpu")
    x, y = step * 1.7 + 0.1, step % 3 * 0.9
    anchors = torch.stack([x, y, x + 30.3 + step % 2, y + 20.7], 1)
    anchors[101] = anchors[100]
    slivers = torch.stack([x, y, x + 4, y + 20], 1)[[5, 100, 140]]
    boxes = torch.cat([anchors[[40, 40, 75]], anchors[[20, 42]] + 1.3, slivers])
    inputs = [(boxes, anchors), (torch.cat([boxes[:2], boxes[:1] + 900, boxes[2:]]), anchors)]
    if columns == 4:
        return inputs

    def rotated(b: Tensor) -> Tensor:
        return torch.cat([(b[:, :2] + b[:, 2:]) / 2, b[:, 2:] - b[:, :2], b[:, :1] * 0 + 0.1], 1)

    return [(rotated(boxes), rotated(anchors)) for boxes, anchors in inputs]


def require_agreement(identity: object, ours: Matcher, stock: Matcher, columns: int = 4) -> None:
    """Raise `Mismatch` unless the two agree. They are compared once for each `identity`."""
    if identity not in _agreements:
        _agreements[identity] = all(
            a is b or (a is not None and b is not None and a.dtype == b.dtype and torch.equal(a, b))
            for args in _awkward_inputs(columns)
            for a, b in zip(ours(*args), stock(*args))
        )
    if not _agreements[identity]:
        raise Mismatch("this copy's matching follows rules of its own")


def run(ours: Matcher, stock: Matcher, boxes: Tensor, anchors: Tensor) -> Sequence[Any]:
    pairs = len(boxes) * len(anchors)
    if pairs >= INT_MAX:
        report_repair(
            "match_boxes",
            f"{len(boxes):,} boxes x {len(anchors):,} anchors make a matrix of over INT_MAX "
            "elements; matched them without building it",
        )
    with torch.no_grad():
        result = ours(boxes, anchors)
        on_host = pairs * _STOCK_BYTES_PER_PAIR * (boxes.device.type == "cpu")
        verify("anchor matching", result, lambda: stock(boxes, anchors), on_host)
    return result


def match_indices(
    matcher: Any, rules: str, low_quality: str | None, boxes: Tensor, anchors: Tensor
) -> tuple[Tensor, Tensor]:
    """For maskrcnn_benchmark's matcher and torchvision's, which descends from it.

    They give each anchor its box, or a negative number for the band that it is in. The best
    overlaps are returned too.
    """
    found = tritonsafe.match_boxes(
        boxes,
        anchors,
        rules=rules,
        thresholds=(matcher.low_threshold, matcher.high_threshold),
        labels=(matcher.BELOW_LOW_THRESHOLD, matcher.BETWEEN_THRESHOLDS, 1),
        low_quality=low_quality,
    )
    # label where it is negative, else box; arithmetic is quicker on a CPU than `where`
    return found.box.mul_(found.label == 1).add_(found.label.clamp_(max=0)), found.iou


def checked_indices(
    iou: Callable[[Tensor, Tensor], Tensor],
    matcher: Any,
    identity: object,
    rules: str,
    low_quality: str | None,
) -> tuple[Matcher, Matcher]:
    """`match_indices` and the stock code in the same form, once they have been seen to agree."""

    def stock(boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        matrix = iou(boxes, anchors)
        return matcher(matrix), matrix.amax(0) + 0

    ours = functools.partial(match_indices, matcher, rules, low_quality)
    thresholds = matcher.low_threshold, matcher.high_threshold
    labels = matcher.BELOW_LOW_THRESHOLD, matcher.BETWEEN_THRESHOLDS
    require_agreement((identity, type(matcher), thresholds, labels, low_quality), ours, stock)
    return ours, stock


def in_row_chunks(stock: Callable[..., None], *args: Any) -> None:
    """For `set_low_quality_matches_(..., matrix)`, which treats each box on its own."""
    *others, matrix = args
    if matrix.numel() <= LARGE:
        return stock(*args)
    if matrix.numel() >= INT_MAX:
        detail = f"the matrix, {tuple(matrix.shape)}, has over INT_MAX elements; took it in pieces"
        report_repair("nonzero", detail)

    def in_pieces(size: int) -> None:
        for rows in matrix.split(max(1, size // matrix.shape[1])):
            stock(*others, rows)

    # On a GPU each piece costs a host sync, so they are as large as will fit.
    if matrix.device.type != "cpu":
        try:
            return in_pieces(LARGE)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
    in_pieces(_SMALL_PIECE)
