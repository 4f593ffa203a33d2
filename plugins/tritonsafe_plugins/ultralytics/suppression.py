"""Suppression in blocks.

A box goes if any better box overlaps it, kept or not, so each column of the matrix stands alone.
Ours has the installed IoU compute blocks of it, and leaves out those that cannot decide anything:
below the diagonal, between boxes that are far apart, and for boxes that have already gone.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from tritonsafe._patches.pieces.chunking import padded, risky_lengths
from tritonsafe_plugins.common.adapter import Adapter, RuleSet
from tritonsafe_plugins.ultralytics import neighbours

Function = Callable[..., Any]

#: The stock code's peak for each pair is this many numbers, as measured.
_MATRICES = 6

#: A tile's boxes, and a block's pairs. On a CPU a block stays in one thread's cache. On a GPU it is
#: large enough to cover its launches. The last two are not tuned on a GPU.
_CPU_TILE, _CPU_BLOCK = 128, 2**16
_GPU_TILE, _GPU_BLOCK = 2048, 2**23


class Nms(Adapter):
    """The arguments are boxes, scores and the threshold."""

    op = "nms"

    def __init__(
        self, method: Function, iou: Any, options: dict[str, Any], threshold: float, columns: int
    ) -> None:
        super().__init__(method)
        self.iou, self.options, self.threshold, self.columns = iou, options, threshold, columns

    def code(self) -> dict[str, Any]:
        return {"target": self.method, "batch_probiou": self.iou}

    def settings(self) -> int:
        return self.columns

    def rule_sets(self) -> list[RuleSet]:
        """Releases differ on an overlap that is exactly the threshold, and on NaN."""
        return [{"target": x} for x in ("drops_equal", "drops_equal drops_nan", "", "drops_nan")]

    def stock(self, *args: Any) -> Any:
        return self.method(*args, **self.options)

    def stock_bytes(self, boxes: Tensor, *_: Any) -> float:
        return len(boxes) ** 2 * _MATRICES * boxes.element_size()

    def describe(self, boxes: Tensor, *_: Any) -> str:
        return f"{len(boxes):,} boxes"

    def probes(self) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Three tiles of boxes in chains, with twins and tied scores. Then with odd boxes too.

        Last come two boxes whose overlap is on the threshold, and on either side of it.
        """
        step = torch.arange(300, dtype=torch.float32, device="cpu")
        x, y = step % 50 * (1 + step // 50), step // 50 * 40 + step % 3
        width, height = 14 + step % 7 * 2, 9 + step % 5 * 3
        if self.columns == 4:
            boxes = torch.stack([x, y, x + width, y + height], 1)
        else:
            boxes = torch.stack([x, y, width, height, step % 11 / 7], 1)
        boxes[201] = boxes[200]
        scores = (step * 37 % 101 + 1) / 102
        yield boxes, scores, self.threshold
        odd = boxes.clone()
        odd[5, 2], odd[60, 2:4], odd[11, 0] = 0, 1e-3, math.nan
        yield odd, scores, 0.3
        pair = boxes[[290, 291]]
        overlap = self.iou(pair, pair)[0, 1].item() if self.iou else 0.1  # a fork may have none
        for threshold in (overlap, overlap * 0.99, overlap * 1.01):
            yield pair, scores[:2].flip(0), threshold

    @torch.no_grad()
    def ours(self, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        order = scores.argsort(descending=True)
        boxes = boxes[order]
        if boxes.dtype in (torch.float32, torch.float64) and self.is_known():
            corners = neighbours.reach(boxes.cpu().numpy(), threshold)
        else:  # half precision overflows, and another IoU may reach farther
            corners = neighbours.everywhere(len(boxes))

        tile_size, block_size = self._sizes(boxes)
        is_kept = np.zeros(len(boxes), bool)
        for left, near in neighbours.tiles(corners, tile_size):
            while len(left) and len(near):
                rows, near = np.split(near, [max(1, block_size // len(left))])
                left = left[~self._goes(boxes, rows, left, threshold)]
                if len(near):  # the boxes before it have met every better one
                    done, left = np.split(left, [left.searchsorted(near[0])])
                    is_kept[done] = True
            is_kept[left] = True
        return order[torch.from_numpy(is_kept.nonzero()[0]).to(order.device)]

    def _sizes(self, boxes: Tensor) -> tuple[int, int]:
        most = self.scratch // (boxes.element_size() * (_MATRICES + 1))
        if boxes.device.type == "cpu":
            return _CPU_TILE, min(_CPU_BLOCK * torch.get_num_threads(), most)
        return _GPU_TILE, min(_GPU_BLOCK, most)

    def _goes(self, boxes: Tensor, rows: Any, columns: Any, threshold: float) -> Any:
        """Whether one of `rows` drops each of `columns`. Both are ranks."""
        ranks = torch.from_numpy(np.concatenate([rows, columns])).to(boxes.device)
        chosen, split = boxes.index_select(0, ranks), len(rows)
        overlaps = self.iou(chosen[:split], chosen[split:])
        # Stock compares these zeros too, so a threshold of 0 can drop every box.
        overlaps = overlaps.masked_fill_(ranks[:split, None] >= ranks[split:], 0)
        if "drops_nan" in self.traits:
            drops = ~(
                overlaps < threshold if "drops_equal" in self.traits else overlaps <= threshold
            )
        else:
            drops = overlaps >= threshold if "drops_equal" in self.traits else overlaps > threshold
        return drops.any(0).cpu().numpy()

    def in_pieces(self, stock: Function, scratch: int, *args: Any) -> Tensor:
        """Each run of ranks goes to the stock code alone, and then behind each better run."""
        boxes, scores, threshold = args
        size = max(1, int(math.sqrt(scratch / self.stock_bytes(boxes[:2]))))
        avoid = risky_lengths(boxes)

        def survivors(rivals: Tensor, some: Tensor) -> Tensor:
            count = len(rivals) + len(some)
            both = padded(torch.cat([rivals, some]), avoid)  # the last ranks drop no others
            # Pieces could break a tie in opposite ways, so these scores have none.
            untied = torch.linspace(1, 0.5, len(both), device=scores.device)
            kept = stock(boxes[both], untied, threshold)
            return both[kept[(kept >= len(rivals)) & (kept < count)]]

        runs, found = scores.argsort(descending=True).split(size), []
        for number, run in enumerate(runs):
            left = survivors(run[:0], run)
            for better in runs[:number]:
                left = survivors(better, left) if len(left) else left
            found.append(left)
        return torch.cat(found)
