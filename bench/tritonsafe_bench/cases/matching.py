"""`match_boxes`, under torchvision's rules for the RPN."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_bench.cases import inputs
from tritonsafe_bench.contest import OURS, Case, Contender, Contest

#: What the matrix and its temporaries take at their peak.
EAGER_BYTES_PER_PAIR = 40


def _iou(boxes: Tensor, anchors: Tensor) -> Tensor:
    areas = [(x[:, 2] - x[:, 0]) * (x[:, 3] - x[:, 1]) for x in (boxes, anchors)]
    low = torch.max(boxes[:, None, :2], anchors[:, :2])
    sides = (torch.min(boxes[:, None, 2:], anchors[:, 2:]) - low).clamp(min=0)
    inter = sides[..., 0] * sides[..., 1]
    return inter / (areas[0][:, None] + areas[1] - inter)


def _reduced(boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    matrix = _iou(boxes, anchors)
    best, box = matrix.max(0)
    return best, box, (matrix == matrix.amax(1, keepdim=True)).any(0)


def _indices(best: Tensor, box: Tensor, tied: Tensor) -> Tensor:
    return torch.where((best >= 0.7) | tied, box, -1 - (best >= 0.3).long())


def _eager(boxes: Tensor, anchors: Tensor) -> Tensor:
    return _indices(*_reduced(boxes, anchors))


def _chunked(boxes: Tensor, anchors: Tensor) -> Tensor:
    rows = max(1, (2**25 if anchors.is_cuda else 2**20) // len(anchors))
    best, box, tied = _reduced(boxes[:rows], anchors)
    for start in range(rows, len(boxes), rows):
        value, row, more = _reduced(boxes[start : start + rows], anchors)
        best, box, tied = best.max(value), torch.where(value > best, row + start, box), tied | more
    return _indices(best, box, tied)


@functools.lru_cache(maxsize=None)
def _compiled() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(_eager)


def _with_compile(boxes: Tensor, anchors: Tensor) -> Tensor:
    torch._dynamo.mark_dynamic(boxes, 0)  # every image has its own number of boxes
    return _compiled()(boxes, anchors)


def _torchvision(boxes: Tensor, anchors: Tensor) -> Any:
    from torchvision.models.detection._utils import Matcher
    from torchvision.ops import box_iou

    return Matcher(0.7, 0.3, True)(box_iou(boxes, anchors))


def _contest(count: int, device: torch.device, quick: bool, kind: str = "ordered") -> Contest:
    boxes = inputs.boxes(count).to(device)
    anchors = inputs.c4_anchors() if kind == "c4" else inputs.fpn_anchors()
    if kind == "shuffled":
        anchors = anchors[torch.randperm(len(anchors), generator=inputs.generator())]
    if kind == "identical":  # every box overlaps them all, so each anchor ties as its best
        anchors = torch.tensor([[0.0, 0, 1344, 1344]]).repeat(70_000, 1)
    anchors = anchors.to(device)
    pairs = len(boxes) * len(anchors)

    def ours(backend: str | None = None) -> tritonsafe.Matches:
        return tritonsafe.match_boxes(
            boxes,
            anchors,
            rules="torchvision",
            thresholds=(0.3, 0.7),
            labels=(-1, -2, 1),
            low_quality="ties",
            backend=backend,
        )

    peers: dict[str, tuple[Callable[[Tensor, Tensor], Any], int]] = {
        "eager torch": (_eager, EAGER_BYTES_PER_PAIR),
        "chunked torch": (_chunked, 0),
    }
    if not quick and importlib.util.find_spec("torchvision"):
        peers["torchvision"] = _torchvision, EAGER_BYTES_PER_PAIR
    if not quick and hasattr(torch, "compile"):
        peers["torch.compile"] = _with_compile, 12
    return Contest(
        [
            Contender(
                OURS,
                ours,
                lambda found: torch.where(found.label == 1, found.box, found.label.long()),
            ),
            *(
                Contender(name, functools.partial(peer, boxes, anchors), needs_bytes=pairs * size)
                for name, (peer, size) in peers.items()
            ),
        ],
        has_backends=True,
    )


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    def case(name: str, count: int, kind: str = "ordered", in_quick: bool = False) -> Case:
        return Case("match_boxes", name, lambda: _contest(count, device, quick, kind), in_quick)

    for count in (7, 100, 1000, 10_000):
        yield case(f"{count:,} boxes x 268,569 anchors", count, in_quick=count in (7, 100))
    yield case("100 boxes x 268,569 shuffled anchors", 100, "shuffled")
    yield case("20 boxes x 70,000 identical anchors", 20, "identical")
    yield case("100 boxes x 63,000 C4 anchors", 100, "c4")
    yield case("35,000 boxes x 63,000 C4 anchors (past 2^31)", 35_000, "c4")
