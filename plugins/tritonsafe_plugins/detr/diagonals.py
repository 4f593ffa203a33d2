"""`torch.diag(iou(a, b))` without the matrix.

If a prediction and another match's box both have no area, stock's gradient is NaN and ours is
finite. A repair is logged only if one matrix would not fit, though stock keeps one for each layer.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from tritonsafe._patches.hooks import FirstOf
from tritonsafe._patches.pieces.chunking import risky_lengths, runs
from tritonsafe._patches.rescue import has_room
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.adapter import Adapter, RuleSet
from tritonsafe_plugins.common.detr import memory, notes, scenes

#: The side of a block on the diagonal, for code that is not known.
_BLOCK = 128


def diagonal(iou: Any, diag: Any, a: Any, b: Any) -> Any:
    """The fused function of the patch."""
    are_pairs = isinstance(a, Tensor) and isinstance(b, Tensor) and a.dim() == b.dim() == 2
    if not (diag is torch.diag and are_pairs and len(a) == len(b)):
        return NotImplemented
    return Pairs(iou, a, b)(a, b)


@functools.lru_cache(maxsize=16)
def _refuses_inverted_boxes(giou: Any) -> bool:
    box = torch.tensor([[1.0, 1, 0, 0]], device="cpu")
    try:
        giou(box, box)
    except notes.ERRORS:
        return True
    return False


class Pairs(Adapter):
    """Ours has stock's ops on fewer elements, so there is nothing for a trial to find."""

    op, table, unread = "paired_iou", "detr:pairs", "box_area"
    has_trials = False
    #: Below this the matrix costs less than choosing.
    least_bytes = int(memory.diagonal(64, has_gradient=True))

    def __init__(self, iou: Any, *given: Tensor) -> None:
        self.iou, self.given, self.is_giou = iou, given, not isinstance(iou, FirstOf)
        super().__init__(iou if self.is_giou else iou.function)

    def code(self) -> dict[str, Any]:
        return {"generalized_box_iou" if self.is_giou else "box_iou": self.method}

    def rule_sets(self) -> list[RuleSet]:
        return scenes.guards("generalized_box_iou", "box_iou")

    def stock(self, *args: Any) -> Tensor:
        try:
            return torch.diag(self.iou(*args))
        except notes.ERRORS as error:
            notes.explain(error, args[:1])
            raise

    def stock_bytes(self, a: Tensor, b: Tensor) -> float:
        return memory.diagonal(len(a), torch.is_grad_enabled() and a.requires_grad)

    def fits(self, size: float, like: Tensor) -> bool:
        """Trying shows nothing, even on a GPU, because the peak is in the backward pass."""
        return has_room(size, like.device)

    def describe(self, a: Tensor, b: Tensor) -> str:
        return f"{len(a):,} x {len(a):,} matches"

    def box_count(self, *_: Any) -> float:
        return math.inf

    def probes(self) -> Iterator[list[Tensor]]:
        """A fork's function may take other boxes, so it is given some of the call's own."""
        if self._survey.unknown:
            yield [x.detach()[torch.arange(64) * len(x) // 64] for x in self.given]
        else:
            halves = (scenes.boxes(64, seed=seed).split(2, 1) for seed in (1000, 2000))
            yield [torch.cat([centre, centre + size], 1) for centre, size in halves]

    def ours(self, a: Tensor, b: Tensor) -> Tensor:
        """The ops are in stock's order, so that autograd adds up the gradient in that order too."""
        if self._survey.unknown or not a.shape[1] == b.shape[1] == 4:
            raise Mismatch("the plugin does not know this IoU")
        if not self.is_giou:
            return self._iou(self.method, a, b)[0]
        checks = _refuses_inverted_boxes(self.method)
        if checks and not ((a[:, 2:] >= a[:, :2]) & (b[:, 2:] >= b[:, :2])).all():
            return self.stock(a, b)  # which raises before it builds anything
        iou, union = self._iou(self.method.__globals__["box_iou"], a, b)
        low, high = torch.min(a[:, :2], b[:, :2]), torch.max(a[:, 2:], b[:, 2:])
        hull = _area(low, high)
        return iou - (hull - union) / self._guarded(hull)

    def _iou(self, installed: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        own, true = map(installed.__globals__["box_area"], (a, b))
        overlap = _area(torch.max(a[:, :2], b[:, :2]), torch.min(a[:, 2:], b[:, 2:]))
        union = own + true - overlap
        return overlap / self._guarded(union), union

    def _guarded(self, divisor: Tensor) -> Tensor:
        if "floors" in self.traits:
            return divisor.clamp(min=scenes.EPSILONS["floors"])
        return divisor + scenes.EPSILONS["adds"] if "adds" in self.traits else divisor

    def in_pieces(self, stock: Callable[..., Tensor], scratch: int, *args: Tensor) -> Tensor:
        per_pair = self.stock_bytes(*(x[:1] for x in args))
        side = min(_BLOCK, max(1, int(math.sqrt(scratch / per_pair))))
        blocks = runs(len(args[0]), side, avoid=risky_lengths(args))
        return torch.cat([stock(*(x[rows] for x in args)) for rows in blocks])


def _area(low: Tensor, high: Tensor) -> Tensor:
    sides = (high - low).clamp(min=0)
    return sides[:, 0] * sides[:, 1]
