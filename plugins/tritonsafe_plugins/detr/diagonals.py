"""`torch.diag(iou(a, b))` without the matrix.

If a prediction and another match's box both have no area, stock's gradient is NaN and ours is
finite. A repair is logged only if one matrix would not fit, though stock keeps one for each layer.
"""

from __future__ import annotations

import ast
import functools
import math
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe.experimental import (
    Call,
    Diagonals,
    FirstOf,
    KnownCode,
    Recognizer,
    RuleSet,
    Runner,
    Traits,
    diagonals,
    risky_lengths,
    run_in_pieces,
    scratch_bytes,
    split_rows,
    stock_on_piece,
)
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common import memory
from tritonsafe_plugins.common.detr import notes
from tritonsafe_plugins.common.detr.matcher import probe_boxes

#: Traits: how the IoU keeps a divisor from zero. IDEA's DINO adds a number, and rfdetr has a floor.
ADDS, FLOORS = "adds", "floors"
EPSILONS = {ADDS: 1e-6, FLOORS: 1e-7}

#: The side of a block on the diagonal, for code that is not known.
_BLOCK = 128


def patch(target: str) -> Diagonals:
    """The row for a function that takes `torch.diag` of a matrix of IoUs."""
    return Diagonals(
        target,
        reason="it builds a matches x matches matrix for its diagonal",
        producer="iou",
        consumer="torch.diag",
        fused=diagonal,
        under_compile="break",
    )


def is_in(function: ast.FunctionDef) -> bool:
    return bool(diagonals(function, "iou", "torch.diag"))


def diagonal(iou: Any, diag: Any, a: Any, b: Any) -> Any:
    are_pairs = isinstance(a, Tensor) and isinstance(b, Tensor) and a.dim() == b.dim() == 2
    if not (diag is torch.diag and are_pairs and len(a) == len(b)):
        return NotImplemented
    is_giou = not isinstance(iou, FirstOf)
    return _RUNNER.run(DiagonalCall(iou if is_giou else iou.function, None, a, b, is_giou))


@dataclass(eq=False)
class DiagonalCall(Call):
    op = "paired_iou"
    #: Below this the matrix costs less than choosing.
    min_bytes = memory.detr_diagonal(64, has_gradient=True)

    #: `(matches, 4)` corners each: the predictions, and their boxes.
    a: Tensor
    b: Tensor
    #: Whether the function is `generalized_box_iou`. `box_iou` also returns the unions.
    is_giou: bool

    def stock(self) -> Tensor:
        try:
            found = self.function(self.a, self.b)
        except notes.ERRORS as error:
            notes.explain(error, [self.a])
            raise
        return torch.diag(found if self.is_giou else found[0])

    def peak_bytes(self) -> float:
        return memory.detr_diagonal(len(self.a), torch.is_grad_enabled() and self.a.requires_grad)

    def describe(self) -> str:
        return f"{len(self.a):,} x {len(self.a):,} matches"

    def box_count(self) -> float:
        return math.inf


def paired_iou(call: DiagonalCall, traits: Traits) -> Tensor:
    """`(matches,)`. The ops are in stock's order, so autograd adds the gradients in that too."""
    a, b = call.a, call.b
    if not (_RECOGNIZER.is_known(call) and a.shape[1] == b.shape[1] == 4):
        raise Mismatch("the plugin does not know this IoU")
    if not call.is_giou:
        return _iou_and_union(call.function, traits, a, b)[0]
    checks = _refuses_inverted_boxes(call.function)
    if checks and not ((a[:, 2:] >= a[:, :2]) & (b[:, 2:] >= b[:, :2])).all():
        return call.stock()  # which raises before it builds anything
    iou, union = _iou_and_union(call.function.__globals__["box_iou"], traits, a, b)
    hull = _area(torch.min(a[:, :2], b[:, :2]), torch.max(a[:, 2:], b[:, 2:]))
    return iou - (hull - union) / _kept_from_zero(hull, traits)


def _iou_and_union(
    box_iou: FunctionType, traits: Traits, a: Tensor, b: Tensor
) -> tuple[Tensor, Tensor]:
    """From corners of `(matches, 4)` each, to `(matches,)` each."""
    own, true = map(box_iou.__globals__["box_area"], (a, b))
    overlap = _area(torch.max(a[:, :2], b[:, :2]), torch.min(a[:, 2:], b[:, 2:]))
    union = own + true - overlap
    return overlap / _kept_from_zero(union, traits), union


def _area(low: Tensor, high: Tensor) -> Tensor:
    """From two `(n, 2)` corners to `(n,)`."""
    sides = (high - low).clamp(min=0)
    return sides[:, 0] * sides[:, 1]


def _kept_from_zero(divisor: Tensor, traits: Traits) -> Tensor:
    if FLOORS in traits:
        return divisor.clamp(min=EPSILONS[FLOORS])
    return divisor + EPSILONS[ADDS] if ADDS in traits else divisor


@functools.lru_cache(maxsize=16)
def _refuses_inverted_boxes(giou: FunctionType) -> bool:
    box = torch.tensor([[1.0, 1, 0, 0]], device="cpu")
    try:
        giou(box, box)
    except notes.ERRORS:
        return True
    return False


def iou_by_blocks(call: DiagonalCall) -> Tensor:
    """The stock code on square blocks along the diagonal."""
    a, b, avoid = call.a, call.b, risky_lengths(call.a, call.b)

    def attempt(most: int) -> Tensor:
        blocks = split_rows(len(a), most, avoid=avoid)
        return torch.cat([stock_on_piece(replace(call, a=a[x], b=b[x])) for x in blocks])

    pair_bytes = replace(call, a=a[:1], b=b[:1]).peak_bytes()
    side = min(_BLOCK, max(1, int(math.sqrt(scratch_bytes() / pair_bytes))))
    return run_in_pieces(attempt, side, side * pair_bytes, a.device)


def divisor_rules() -> list[RuleSet]:
    """For `Recognizer.rule_sets`."""
    return [{"generalized_box_iou": x, "box_iou": x} for x in ([], [ADDS], [FLOORS])]


def _probes(call: DiagonalCall, _: Traits, __: torch.device) -> Iterator[DiagonalCall]:
    """A fork's function may take other boxes, so it is given some of the call's own."""
    if _RECOGNIZER.is_known(call):
        halves = (probe_boxes(64, seed=seed).split(2, 1) for seed in (1000, 2000))
        a, b = (torch.cat([centre, centre + size], 1) for centre, size in halves)
    else:
        rows = torch.arange(64) * len(call.a) // 64
        a, b = call.a.detach()[rows], call.b.detach()[rows]
    yield replace(call, a=a, b=b)


_RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "pairs"),
    functions=lambda call: {"generalized_box_iou" if call.is_giou else "box_iou": call.function},
    ignored=("box_area",),
    rule_sets=lambda _: divisor_rules(),
    probes=_probes,
)

# Ours has stock's ops on fewer elements, so there is nothing for a trial to find.
_RUNNER = Runner([paired_iou], rescue=iou_by_blocks, recognizer=_RECOGNIZER, has_trials=False)
