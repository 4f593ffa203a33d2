"""Anchor matching without the matrix: each anchor takes the box that it overlaps most."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Callable, ClassVar, Iterator, Literal, TypeVar

import torch
from torch import Tensor

import tritonsafe
from tritonsafe import Fuse, Replace
from tritonsafe.experimental import (
    Call,
    Check,
    Example,
    Traits,
    Workload,
    limits,
    map_pieces,
    pad_to_safe_length,
    risky_lengths,
    run_in_pieces,
    split_rows,
    stock_on_piece,
    stock_or_rescue,
)
from tritonsafe.plugin import report_repair
from tritonsafe_plugins.common import matching_probes, memory
from tritonsafe_plugins.common.assigners import size_in_words

M = TypeVar("M", bound="MatchingCall")

#: For `Recognizer.methods`.
MATCHER_METHODS = "__call__", "set_low_quality_matches_"

#: For each entry of a matrix that is searched. A box that overlaps nothing makes a row of hits.
_BYTES_PER_HIT = 16


@dataclass(eq=False)
class MatchingCall(Call):
    """Its function gives the matrix of IoUs, and its owner is the matcher that reads that."""

    op = "match_boxes"
    model: ClassVar[memory.PerImage] = memory.MATCHER
    #: What the framework adds to each side of a box.
    pad: ClassVar[int] = 0

    #: `(boxes, columns)` and `(anchors, columns)`.
    boxes: Tensor
    anchors: Tensor

    @property
    def columns(self) -> int:
        """The numbers in a box: 4 corners, or 5 if it is rotated."""
        return 4

    def overlaps(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        """The `(boxes, anchors)` matrix, from the installed code."""
        matrix: Tensor = self.function(boxes, anchors)
        return matrix

    def stock(self) -> Any:
        return self.owner(self.overlaps(self.boxes, self.anchors))

    def peak_bytes(self) -> float:
        boxes, anchors = self.boxes, self.anchors
        are_lists = all(isinstance(x, Tensor) and x.dim() == 2 for x in (boxes, anchors))
        if not are_lists or boxes.device != anchors.device:
            return 0
        pairs = len(boxes) * len(anchors)
        has_limit = limits.GPU_SEARCH_HAS_LIMIT and anchors.device.type != "cpu"
        if pairs >= limits.INT_MAX or (has_limit and pairs > limits.LARGE_MASK):
            return math.inf
        return self.model.peak(len(boxes), len(anchors))

    def describe(self) -> str:
        return size_in_words(len(self.boxes), len(self.anchors))

    def box_count(self) -> int:
        return len(self.boxes)

    def comparable(self, result: Any) -> tuple[Tensor | None, ...]:
        """Each is `(anchors,)`."""
        return result if isinstance(result, tuple) else (result,)

    def as_result(self, tensors: list[Tensor | None], like: Any) -> Any:
        """The reverse of `comparable`. `like` is the result for one piece."""
        return tuple(tensors) if isinstance(like, tuple) else tensors[0]


def thresholds(call: MatchingCall) -> tuple[float, ...]:
    """Every threshold and switch that the matcher has, a fork's own among them."""
    found = []
    for value in getattr(call.owner, "__dict__", {}).values():
        items = value if type(value) in (list, tuple) else [value]
        found += [x for x in items if isinstance(x, (float, bool))]
    return tuple(found)


def probes(call: M, _: Traits, __: torch.device) -> Iterator[M]:
    made = matching_probes.boxes_and_anchors(thresholds(call), call.pad, call.columns)
    return (replace(call, boxes=boxes, anchors=anchors) for boxes, anchors in made)


def match_by_anchors(call: MatchingCall) -> Any:
    """The stock code on some anchors at a time. Each box's best joins them, and so stays the best.

    A piece can therefore have twice boxes x boxes pairs, and those must fit.
    """
    boxes, anchors = call.boxes, call.anchors
    avoid = risky_lengths(boxes, [x for x in call.tensors() if x is not anchors])

    def overlaps(some: Tensor, boxes: Tensor) -> Tensor:
        padded = pad_to_safe_length(some, {*avoid, len(boxes)})
        return call.overlaps(boxes, padded).t()[: len(some)]

    best = tritonsafe.match_boxes(anchors, boxes, iou=overlaps).box.unique()

    def attempt(most: int) -> Any:
        kept = []
        for own in torch.arange(len(anchors), device=anchors.device).split(max(most, len(best))):
            chosen, places = torch.cat([own, best]).unique(return_inverse=True)
            result = stock_on_piece(
                replace(call, anchors=anchors[pad_to_safe_length(chosen, avoid)])
            )
            of_own = places[: len(own)]
            kept.append([None if x is None else x[of_own] for x in call.comparable(result)])
        columns: list[Any] = list(zip(*kept))
        return call.as_result([None if x[0] is None else torch.cat(x) for x in columns], result)

    return run_in_pieces(attempt, len(anchors), call.model.peak(len(boxes), 1), anchors.device)


def low_quality(matcher: Any) -> str | None:
    """That option of `match_boxes`."""
    if getattr(matcher, "allow_low_quality_matches", False):
        return "ties"
    return "first" if type(matcher).__name__ == "SSDMatcher" else None


def match_indices(matcher: Any, rules: str, boxes: Tensor, anchors: Tensor) -> Tensor:
    """As maskrcnn_benchmark and torchvision give it: `(anchors,)` boxes, or else bands' numbers."""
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


def patch(
    target: str,
    *,
    iou: str,
    matcher: str,
    match: Callable[..., Any],
    example: Callable[[FunctionType], Example],
    under_compile: Literal["break", "trace"] = "break",
) -> Fuse:
    """The row for a function that gives the matrix from the expression `iou` to `matcher`."""
    return Fuse(
        target,
        reason="the boxes x anchors matrix of a crowded image overflows memory or nonzero",
        producer=iou,
        consumer=matcher,
        fused=match,
        under_compile=under_compile,
        substitute=example,
    )


def low_quality_patch(target: str, check: Check) -> Replace:
    """The row for a matcher's `set_low_quality_matches_`."""
    return Replace(
        target,
        reason="nonzero fails on a ready matrix of over INT_MAX elements",
        replacement=set_low_quality_matches,
        check=check,
        under_compile="break",
    )


def set_low_quality_matches(stock: Callable[..., None], *args: Any) -> None:
    """Its last argument is the `(boxes, anchors)` matrix, and it treats each box on its own."""
    *others, matrix = args
    if matrix.numel() <= limits.LARGE_MASK:
        return stock(*args)
    count, anchors = matrix.shape
    size = f"the matrix, {tuple(matrix.shape)},"
    if limits.refuses_to_search(matrix):
        report_repair(
            "nonzero", f"{size} has over INT_MAX elements; took it in pieces", boxes=count
        )

    def some(rows: slice) -> None:
        stock(*others, matrix[rows])

    def in_small_pieces() -> None:
        map_pieces(some, count, _BYTES_PER_HIT * anchors, matrix.device)

    def in_large_pieces() -> None:
        for rows in split_rows(count, max(1, limits.LARGE_MASK // anchors)):
            some(rows)

    if matrix.device.type == "cpu":
        return in_small_pieces()
    # On a GPU each piece costs a host sync, so they are as large as will fit.
    workload = Workload("nonzero", size, 0, matrix.device, count)
    stock_or_rescue(
        workload, in_large_pieces, in_small_pieces, "took it in small pieces", is_step=True
    )
    return None
