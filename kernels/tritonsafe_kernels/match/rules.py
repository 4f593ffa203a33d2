"""What each framework means by overlap and by a match."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

#: The most thresholds that the kernel takes.
MAX_THRESHOLDS = 3


class Rules(NamedTuple):
    name: str
    #: Added to every width and height.
    pad: int = 0
    #: Boxes are converted to float32 first.
    float32: bool = False
    #: Sides narrower than 32 bits are widened before they are multiplied.
    widen: bool = False
    #: The overlap is 0 unless the intersection is positive, so 0/0 is 0.
    zero_if_disjoint: bool = False
    #: The least denominator; 0 for no limit.
    floor: float = 0.0
    #: The label of an anchor whose overlap is NaN.
    nan_label: int = 1
    #: An anchor that ties as a box's best is given that box, in place of its own best.
    reassign: bool = False


RULES = {
    rules.name: rules
    for rules in (
        Rules("detectron2", float32=True, zero_if_disjoint=True),
        Rules("torchvision", widen=True),
        Rules("mmdet", floor=1e-6, nan_label=-1, reassign=True),
        Rules("maskrcnn_benchmark", pad=1, float32=True),
    )
}


class Options(NamedTuple):
    """The arguments of `tritonsafe.match_boxes`, validated."""

    rules: Rules
    thresholds: Sequence[float]
    labels: Sequence[int]
    low_quality: str | None
    min_iou: float
    ignore: Tensor | None
    over: str
    iou: Callable[[Tensor, Tensor], Tensor] | None


def reassigns(options: Options) -> bool:
    """Whether a low-quality match also changes the anchor's box.

    This is no property of `Options`, because torch 2.4 could not trace that.
    """
    return options.rules.reassign or options.low_quality == "first"


def _widened(x: Tensor) -> Tensor:
    return x if x.element_size() >= 4 else x.float() if x.is_floating_point() else x.int()


def _side(low: Tensor, high: Tensor, rules: Rules) -> Tensor:
    return high - low + rules.pad if rules.pad else high - low


def area(corners: Sequence[Tensor], rules: Rules) -> Tensor:
    x1, y1, x2, y2 = map(_widened, corners) if rules.widen else corners
    return _side(x1, x2, rules).mul_(_side(y1, y2, rules))


def overlap(boxes: Tensor, anchors: Tensor, options: Options) -> Tensor:
    """The overlap of `(..., 4)` tensors that broadcast, rounded at each step as stock rounds it."""
    rules, a, b = options.rules, boxes.unbind(-1), anchors.unbind(-1)

    def common(axis: int) -> Tensor:
        side = _side(torch.max(a[axis], b[axis]), torch.min(a[axis + 2], b[axis + 2]), rules)
        clamped = _widened(side).clamp(min=0)  # old CPU builds cannot clamp half precision
        return clamped if rules.widen else clamped.to(side.dtype)

    inter = common(0) * common(1)
    if options.over == "union":
        whole = area(a, rules) + area(b, rules) - inter
    else:
        whole = area(a if options.over == "box" else b, rules)
    if rules.floor:
        whole = torch.max(whole, whole.new_full((1,), rules.floor))
    result = inter / whole
    return (
        torch.where(inter > 0, result, result.new_zeros(())) if rules.zero_if_disjoint else result
    )


def band_labels(iou: Tensor, options: Options) -> Tensor:
    """The int8 label of the band between thresholds that each overlap falls in."""
    label = torch.full(iou.shape, options.labels[0], dtype=torch.int8, device=iou.device)
    for threshold, below, above in zip(options.thresholds, options.labels, options.labels[1:]):
        step = (above - below + 128) % 256 - 128  # int8 sums wrap around to the right value
        label.add_((iou >= threshold).to(torch.int8), alpha=step)
    return label
