"""`nms_rotated`, and from 8.3.190 `TorchNMS.fast_nms`, without the boxes x boxes matrix.

A box goes if any better box overlaps it, kept or not, so each column of the matrix stands alone.
Ours has the installed IoU compute blocks of it, and leaves out those that cannot decide anything:
below the diagonal, between boxes that are far apart, and for boxes that have already gone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Iterator

import numpy as np
import torch
from torch import Tensor

from tritonsafe.experimental import (
    Call,
    KnownCode,
    Recognizer,
    Traits,
    pad_to_safe_length,
    risky_lengths,
    run_in_pieces,
    scratch_bytes,
    stock_on_piece,
)
from tritonsafe_plugins.common.installed import parameters_of
from tritonsafe_plugins.common.memory import Array
from tritonsafe_plugins.ultralytics import nms_neighbours

#: Traits: what becomes of a box whose overlap is exactly the threshold, or is NaN.
_DROPS_EQUAL, _DROPS_NAN = "drops_equal", "drops_nan"

#: The stock code's peak for each pair is this many numbers, as measured.
_MATRICES = 6

#: A tile's boxes, and a block's pairs. On a CPU a block stays in one thread's cache. On a GPU it is
#: large enough to cover its launches. The last two are not tuned on a GPU.
_CPU_TILE, _CPU_BLOCK = 128, 2**16
_GPU_TILE, _GPU_BLOCK = 2048, 2**23


@dataclass(eq=False)
class NmsCall(Call):
    op = "nms"

    #: `(boxes, 4 or 5)` and `(boxes,)`.
    boxes: Tensor
    scores: Tensor
    threshold: float
    options: dict[str, Any]

    @property
    def iou(self) -> Any:
        """The function that gives the matrix. A fork may have none."""
        return self.options.get("iou_func") or self.function.__globals__.get("batch_probiou")

    def stock(self) -> Any:
        return self.function(self.boxes, self.scores, self.threshold, **self.options)

    def peak_bytes(self) -> float:
        return len(self.boxes) ** 2 * _MATRICES * self.boxes.element_size()

    def describe(self) -> str:
        return f"{len(self.boxes):,} boxes"


def read(function: FunctionType, boxes: Any, /, *args: Any, **keywords: Any) -> NmsCall | None:
    if len(args) < 2:
        return None
    scores, threshold, *rest = args
    options = {**dict(zip(parameters_of(function)[2:], rest)), **keywords}
    is_usual = (
        options.get("use_triu", True)  # the other form is for export, and writes to the scores
        and isinstance(boxes, Tensor)
        and isinstance(scores, Tensor)
        and isinstance(threshold, (int, float, np.floating))
        and boxes.dim() == 2
        and scores.shape == boxes.shape[:1]
    )
    return NmsCall(function, None, boxes, scores, threshold, options) if is_usual else None


def examples(function: FunctionType) -> list[NmsCall]:
    options = {}
    if "iou_func" in parameters_of(function):
        options["iou_func"] = function.__globals__.get("batch_probiou")
    return [NmsCall.example(function, boxes=torch.zeros(0, 5), threshold=0.7, options=options)]


@torch.no_grad()
def suppress_in_blocks(call: NmsCall, traits: Traits) -> Tensor:
    """The indices of the boxes that are kept, the best first."""
    order = call.scores.argsort(descending=True)
    boxes = call.boxes[order]
    if boxes.dtype in (torch.float32, torch.float64) and RECOGNIZER.is_known(call):
        corners = nms_neighbours.reach(boxes.cpu().numpy(), call.threshold)
    else:  # half precision overflows, and another IoU may reach farther
        corners = nms_neighbours.everywhere(len(boxes))
    tile_size, block_size = _sizes(boxes)
    is_kept = np.zeros(len(boxes), bool)
    for left, near in nms_neighbours.tiles(corners, tile_size):
        while len(left) and len(near):
            rows, near = np.split(near, [max(1, block_size // len(left))])
            left = left[~_is_dropped(call, traits, boxes, rows, left)]
            if len(near):  # the boxes before it have met every better one
                done, left = np.split(left, [left.searchsorted(near[0])])
                is_kept[done] = True
        is_kept[left] = True
    return order[torch.from_numpy(is_kept.nonzero()[0]).to(order.device)]


def _sizes(boxes: Tensor) -> tuple[int, int]:
    """A tile's boxes, and a block's pairs."""
    most = scratch_bytes() // (boxes.element_size() * (_MATRICES + 1))
    if boxes.device.type == "cpu":
        return _CPU_TILE, min(_CPU_BLOCK * torch.get_num_threads(), most)
    return _GPU_TILE, min(_GPU_BLOCK, most)


def _is_dropped(call: NmsCall, traits: Traits, boxes: Tensor, rows: Array, columns: Array) -> Any:
    """`(columns,)`: whether one of `rows` drops each. Both are indices in the sorted `boxes`."""
    ranks = torch.from_numpy(np.concatenate([rows, columns])).to(boxes.device)
    chosen, split, threshold = boxes.index_select(0, ranks), len(rows), call.threshold
    overlaps = call.iou(chosen[:split], chosen[split:])
    # Stock compares these zeros too, so a threshold of 0 can drop every box.
    overlaps = overlaps.masked_fill_(ranks[:split, None] >= ranks[split:], 0)
    if _DROPS_NAN in traits:
        drops = ~(overlaps < threshold if _DROPS_EQUAL in traits else overlaps <= threshold)
    else:
        drops = overlaps >= threshold if _DROPS_EQUAL in traits else overlaps > threshold
    return drops.any(0).cpu().numpy()


def suppress_by_rank(call: NmsCall) -> Tensor:
    """Each run of ranks goes to the stock code alone, and then behind each better run."""
    boxes, order = call.boxes, call.scores.argsort(descending=True)
    avoid = risky_lengths(boxes)

    def survivors(rivals: Tensor, some: Tensor) -> Tensor:
        count = len(rivals) + len(some)
        both = pad_to_safe_length(torch.cat([rivals, some]), avoid)  # the last drop no others
        # Pieces could break a tie in opposite ways, so these scores have none.
        untied = torch.linspace(1, 0.5, len(both), device=call.scores.device)
        kept = stock_on_piece(replace(call, boxes=boxes[both], scores=untied))
        return both[kept[(kept >= len(rivals)) & (kept < count)]]

    def attempt(most: int) -> Tensor:
        runs, found = order.split(most), []
        for number, run in enumerate(runs):
            left = survivors(run[:0], run)
            for better in runs[:number]:
                left = survivors(better, left) if len(left) else left
            found.append(left)
        return torch.cat(found)

    # Two runs make one square matrix.
    pair_bytes = 4 * _MATRICES * boxes.element_size()
    side = max(1, int(math.sqrt(scratch_bytes() / pair_bytes)))
    return run_in_pieces(attempt, side, side * pair_bytes, boxes.device)


def _probes(call: NmsCall, _: Traits, __: torch.device) -> Iterator[NmsCall]:
    """Three tiles of boxes in chains, with twins and tied scores. Then with odd boxes too.

    Last come two boxes whose overlap is on the threshold, and on either side of it.
    """
    step = torch.arange(300, dtype=torch.float32, device="cpu")
    x, y = step % 50 * (1 + step // 50), step // 50 * 40 + step % 3
    width, height = 14 + step % 7 * 2, 9 + step % 5 * 3
    if call.boxes.shape[1] == 4:
        boxes = torch.stack([x, y, x + width, y + height], 1)
    else:
        boxes = torch.stack([x, y, width, height, step % 11 / 7], 1)
    boxes[201] = boxes[200]
    scores = (step * 37 % 101 + 1) / 102
    yield replace(call, boxes=boxes, scores=scores)

    odd = boxes.clone()
    odd[5, 2], odd[60, 2:4], odd[11, 0] = 0, 1e-3, math.nan
    yield replace(call, boxes=odd, scores=scores, threshold=0.3)

    pair = boxes[[290, 291]]
    overlap = call.iou(pair, pair)[0, 1].item() if call.iou else 0.1
    for threshold in (overlap, overlap * 0.99, overlap * 1.01):
        yield replace(call, boxes=pair, scores=scores[:2].flip(0), threshold=threshold)


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "nms"),
    functions=lambda call: {"target": call.function, "batch_probiou": call.iou},
    settings=lambda call: call.boxes.shape[1],
    rule_sets=lambda _: [
        {"target": [_DROPS_EQUAL]},
        {"target": [_DROPS_EQUAL, _DROPS_NAN]},
        {"target": []},
        {"target": [_DROPS_NAN]},
    ],
    probes=_probes,
)
