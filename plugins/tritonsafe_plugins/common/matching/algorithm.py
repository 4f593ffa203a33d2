"""Matching without the matrix, and the stock code in pieces."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor

import tritonsafe
from tritonsafe._dispatch import limits
from tritonsafe._dispatch.limits import GPU_SEARCH_HAS_LIMIT, INT_MAX, LARGE_MASK
from tritonsafe._patches.pieces.chunking import padded, risky_lengths
from tritonsafe.plugin import report_repair
from tritonsafe_kernels.errors import is_out_of_memory
from tritonsafe_plugins.common.adapter import Adapter
from tritonsafe_plugins.common.matching import memory, probes

#: A box that overlaps nothing makes a whole row of hits, at 16 bytes each.
_SMALL_PIECE = 2**24


class Matching(Adapter):
    """An IoU function and a matcher. The arguments are tensors: boxes, anchors, and any others."""

    op = "match_boxes"
    need, helpers = memory.USUAL, "__call__ set_low_quality_matches_"
    #: What the framework adds to each side of a box, and the numbers in one: 5 if it is rotated.
    pad, columns = 0, 4

    def settings(self) -> tuple[Any, ...]:
        """Every threshold and switch that the matcher has, a fork's own among them."""
        values = getattr(self.owner, "__dict__", {}).values()
        items = (
            x for value in values for x in (value if type(value) in (list, tuple) else [value])
        )
        return tuple(x for x in items if isinstance(x, (float, bool)))

    def overlaps(self, boxes: Tensor, anchors: Tensor, *_: Any) -> Any:
        return self.method(boxes, anchors)

    def stock(self, boxes: Tensor, anchors: Tensor, *_: Any) -> Any:
        return self.owner(self.overlaps(boxes, anchors))

    def stock_bytes(self, boxes: Any, anchors: Any, *_: Any) -> float:
        are_lists = all(isinstance(x, Tensor) and x.dim() == 2 for x in (boxes, anchors))
        if not are_lists or boxes.device != anchors.device:
            return 0
        pairs = len(boxes) * len(anchors)
        is_unsafe = pairs > LARGE_MASK and GPU_SEARCH_HAS_LIMIT and anchors.device.type != "cpu"
        return (
            math.inf if pairs >= INT_MAX or is_unsafe else self.need.stock(len(boxes), len(anchors))
        )

    def describe(self, boxes: Tensor, anchors: Tensor, *_: Any) -> str:
        return f"{len(boxes):,} boxes x {len(anchors):,} anchors"

    def box_count(self, boxes: Tensor, *_: Any) -> int:
        return len(boxes)

    def probes(self) -> Iterable[Sequence[Any]]:
        return probes.matching(self.settings(), self.pad, self.columns)

    def in_pieces(
        self, stock: Any, scratch: int, boxes: Tensor, anchors: Tensor, *rest: Any
    ) -> Any:
        """Some anchors at a time. Each box's best anchor joins them, so that it stays the best.

        A piece can therefore have twice boxes x boxes pairs, and those must fit.
        """
        avoid = risky_lengths(boxes, rest)

        def overlaps(some: Tensor, boxes: Tensor) -> Tensor:
            found: Tensor = self.overlaps(boxes, padded(some, {*avoid, len(boxes)}), *rest)
            return found.t()[: len(some)]

        best = tritonsafe.match_boxes(anchors, boxes, iou=overlaps).box.unique()
        step = max(len(best), int(scratch // self.need.stock(len(boxes), 1)))
        kept = []
        for own in torch.arange(len(anchors), device=anchors.device).split(step):
            chosen, places = torch.cat([own, best]).unique(return_inverse=True)
            result = stock(boxes, anchors[padded(chosen, avoid)], *rest)
            kept.append(
                [x if x is None else x[places[: len(own)]] for x in self.comparable(result)]
            )
        return self.joined([x[0] if x[0] is None else torch.cat(x) for x in zip(*kept)], result)

    def comparable(self, result: Any) -> Any:
        return result if isinstance(result, tuple) else (result,)

    def joined(self, tensors: list[Any], like: Any) -> Any:
        """The reverse of `comparable`. `like` is the result for one piece."""
        return tuple(tensors) if isinstance(like, tuple) else tensors[0]


def low_quality(matcher: Any) -> str | None:
    if getattr(matcher, "allow_low_quality_matches", False):
        return "ties"
    return "first" if type(matcher).__name__ == "SSDMatcher" else None


def match_indices(matcher: Any, rules: str, boxes: Tensor, anchors: Tensor) -> Tensor:
    """As maskrcnn_benchmark and torchvision give it: each anchor's box, or its band's number."""
    found = tritonsafe.match_boxes(
        boxes.detach(),
        anchors.detach(),
        rules=rules,
        thresholds=(matcher.low_threshold, matcher.high_threshold),
        labels=(matcher.BELOW_LOW_THRESHOLD, matcher.BETWEEN_THRESHOLDS, 1),
        low_quality=low_quality(matcher),
    )
    # label where it is negative, else box; arithmetic is quicker on a CPU than `where`
    return found.box.mul_(found.label == 1).add_(found.label.clamp_(max=0))


def in_row_chunks(stock: Callable[..., None], *args: Any) -> None:
    """For `set_low_quality_matches_(..., matrix)`, which treats each box on its own."""
    *others, matrix = args
    if matrix.numel() <= LARGE_MASK:
        return stock(*args)
    if limits.refuses_to_search(matrix):
        detail = f"the matrix, {tuple(matrix.shape)}, has over INT_MAX elements; took it in pieces"
        report_repair("nonzero", detail, boxes=len(matrix))

    def in_pieces(size: int) -> None:
        for rows in matrix.split(max(1, size // matrix.shape[1])):
            stock(*others, rows)

    # On a GPU each piece costs a host sync, so they are as large as will fit.
    if matrix.device.type != "cpu":
        try:
            return in_pieces(LARGE_MASK)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            detail = (
                f"the matrix, {tuple(matrix.shape)}, ran out of memory; took it in small pieces"
            )
            report_repair("nonzero", detail, error, boxes=len(matrix))
    in_pieces(_SMALL_PIECE)
