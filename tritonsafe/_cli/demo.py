"""`tritonsafe demo`: each line shown is really run, and so is its outcome."""

from __future__ import annotations

import argparse
import time
from typing import Any, Callable

import torch
from torch import Tensor

import tritonsafe
from tritonsafe._ops import samples
from tritonsafe._status import default_device


def _show(who: str, code: str, run: Callable[[], Any], describe: Callable[[Any], str]) -> Any:
    print(f"  {who:<6} {code}", flush=True)
    start = time.perf_counter()
    try:
        result = run()
        outcome = describe(result)
    except (RuntimeError, IndexError) as error:
        if who == "safe":
            raise
        print(f"         CRASH: {type(error).__name__}: {str(error).splitlines()[0]:.170}")
        return None
    seconds = time.perf_counter() - start
    print(f"         {outcome}{f', in {seconds:.2f} s' if seconds >= 0.01 else ''}")
    return result


def _compare(stock: Any, safe: Tensor) -> None:
    if stock is not None:
        if not torch.equal(stock, safe):
            raise SystemExit(
                "  The results DIFFER. Please report this, with `tritonsafe selftest`."
            )
        print("  The results are identical.")


def _shape(x: Tensor) -> str:
    return f"shape {tuple(x.shape)} on {x.device}"


def _stock_match(boxes: Tensor, anchors: Tensor) -> Tensor:
    low = torch.max(boxes[:, None, :2], anchors[:, :2])
    inter = (torch.min(boxes[:, None, 2:], anchors[:, 2:]) - low).clamp_(min=0).prod(2)
    areas = [(x[:, 2:] - x[:, :2]).prod(1) for x in (boxes, anchors)]
    return (inter / (areas[0][:, None] + areas[1] - inter)).max(0).indices


def _scene(count: int, side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Boxes of 16 to 48 px, and a 32 px anchor every 8 px, in a square image."""
    steps = torch.arange(0, side, 8.0)
    corners = torch.cartesian_prod(steps, steps).flip(1)
    generator = torch.Generator().manual_seed(0)
    low, size = torch.rand(2, count, 2, generator=generator)
    boxes = torch.cat([low * side, low * side + 16 + size * 32], 1)
    return boxes.to(device), torch.cat([corners, corners + 32], 1).to(device)


def _is_refused(size: int, device: torch.device) -> bool:
    try:
        torch.empty(size, dtype=torch.uint8, device=device)  # never touched
    except RuntimeError:
        return True
    return False


def _crowded(device: torch.device) -> None:
    for count, side in ((300, 2400), (30_000, 8000)):
        boxes, anchors = _scene(count, side, device)
        print(f"\nA crowded image: {len(boxes):,} boxes, {len(anchors):,} anchors")
        stock, size = None, len(boxes) * len(anchors) * 8
        if size < 2**30 or _is_refused(size, device):
            run = lambda: _stock_match(boxes, anchors)  # noqa: B023, E731
            stock = _show("stock", "iou_matrix(boxes, anchors).max(0)", run, _shape)
        else:
            print(
                f"  stock  not run: this machine cannot show the crash safely. It would grant the "
                f"first {size / 1e9:.0f} GB, and may kill a process when they are used."
            )
        run = lambda: tritonsafe.match_boxes(boxes, anchors).box  # noqa: B023, E731
        _compare(stock, _show("safe", "tritonsafe.match_boxes(boxes, anchors)", run, _shape))


def _aligned(boxes: Tensor, predicted: Tensor, scores: Tensor) -> Tensor:
    """Score times IoU, for pairs that are listed or broadcast."""
    low = torch.max(boxes[..., :2], predicted[..., :2])
    inter = (torch.min(boxes[..., 2:], predicted[..., 2:]) - low).clamp_(min=0).prod(-1)
    areas = [(x[..., 2:] - x[..., :2]).prod(-1) for x in (boxes, predicted)]
    return scores * inter / (areas[0] + areas[1] - inter)


def _stock_top_k(boxes: Tensor, points: Tensor, predicted: Tensor, scores: Tensor) -> Tensor:
    """Each box claims its 10 best points inside it, and each point takes its best claim, or -1."""
    is_inside = ((points > boxes[:, None, :2]) & (points < boxes[:, None, 2:])).all(2)
    metric = _aligned(boxes[:, None], predicted, scores) * is_inside
    top = metric.topk(10)
    best = torch.zeros_like(metric).scatter_(1, top.indices, top.values).max(0)
    return best.indices.masked_fill(best.values == 0, -1)


def _safe_top_k(boxes: Tensor, points: Tensor, predicted: Tensor, scores: Tensor) -> Tensor:
    box, point = tritonsafe.box_pairs(boxes, points)
    metric = _aligned(boxes[box], predicted[point], scores[point])
    claims = tritonsafe.top_pairs(box, metric, 10, len(boxes))
    claims = claims[claims >= 0]
    best = tritonsafe.best_pairs(point[claims], metric[claims], len(points))
    return box[claims[best]].masked_fill(best < 0, -1)


def _top_k(device: torch.device) -> None:
    boxes, predicted = _scene(600, 1024, device)
    points = (predicted[:, :2] + predicted[:, 2:]) / 2
    scores = torch.rand(len(points), generator=torch.Generator().manual_seed(1)).to(device)
    given = boxes, points, predicted, scores
    print(f"\nA top-k assigner, like YOLO's: {len(boxes):,} boxes, {len(points):,} anchors")

    def assigned(box: Tensor) -> str:
        return f"{int((box >= 0).sum()):,} anchors have a box"

    code = "metric_matrix(boxes, predictions).topk(10), then max(0)"
    stock = _show("stock", code, lambda: _stock_top_k(*given), assigned)
    code = "tritonsafe.box_pairs(boxes, points), then top_pairs and best_pairs"
    _compare(stock, _show("safe", code, lambda: _safe_top_k(*given), assigned))


def _large_mask(device: torch.device) -> None:
    roomy = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory > 2**33
    masks = torch.zeros(2100 if roomy else 64, 1024, 1024, dtype=torch.bool, device=device)
    masks[:, 500, 500:504] = True
    print(f"\nMany masks: {masks.numel():,} elements")
    stock = _show("stock", "masks.nonzero()", masks.nonzero, _shape)
    safe = _show("safe", "tritonsafe.nonzero(masks)", lambda: tritonsafe.nonzero(masks), _shape)
    _compare(stock, safe)
    if stock is not None:
        print("  This machine cannot show the crash, which needs an older torch on a GPU.")


def _flatten(features: Tensor) -> Tensor:
    return features.view(features.size(0), -1)


def _empty(device: torch.device) -> None:
    print("\nA batch with no objects")
    features = torch.zeros(0, 2048, 1, 1, device=device)
    _show("stock", "features.view(0, -1)", lambda: _flatten(features), _shape)
    _show(
        "safe",
        "tritonsafe.view(features, (0, -1))",
        lambda: tritonsafe.view(features, (0, -1)),
        _shape,
    )


def _other_device(device: torch.device) -> None:
    print("\nAn index on another device")
    points = torch.arange(6)
    mask = (points % 2 == 0).to(device)
    stock = _show("stock", f"points_on_cpu[mask_on_{device.type}]", lambda: points[mask], str)
    safe = _show(
        "safe", "tritonsafe.index(points, mask)", lambda: tritonsafe.index(points, mask), str
    )
    _compare(stock, safe)
    if stock is not None:
        print("  This machine cannot show the crash, which needs a GPU and torch 1.13 or later.")


def _ragged(device: torch.device) -> None:
    print("\nImages with 3, 0 and 7 boxes")
    boxes = [samples.boxes(count, seed=0).to(device) for count in (3, 0, 7)]
    _show("stock", "torch.stack(boxes)", lambda: torch.stack(boxes), _shape)
    _show(
        "safe",
        "tritonsafe.stack(boxes)",
        lambda: tritonsafe.stack(boxes),
        lambda padded: f"{_shape(padded.data)}, with lengths {padded.sizes[:, 0].tolist()}",
    )


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.parse_args(argv)
    device = default_device()
    where = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU (no GPU found)"
    )
    print(f"torch {torch.__version__} beside tritonsafe {tritonsafe.__version__}, on {where}")
    for scene in (_crowded, _top_k, _large_mask, _empty, _other_device, _ragged):
        scene(device)
    print("\nThe plugins and the guard make these calls for you. See `tritonsafe status`.")
    return 0
