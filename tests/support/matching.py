"""Each framework's matching, stated plainly on the whole matrix, and inputs that are hard for it.

The plugins' tests compare with the frameworks themselves. These let the op be tested without them.
"""

import math

import torch
from hypothesis import strategies as st


def matrix(boxes, anchors, rules, over="union"):
    pad = int(rules == "maskrcnn_benchmark")
    if rules in ("detectron2", "maskrcnn_benchmark"):
        boxes, anchors = boxes.float(), anchors.float()

    def widened(x):
        return x.float() if rules == "torchvision" and x.element_size() == 2 else x

    def area(x):
        sides = widened(x)[:, 2:] - widened(x)[:, :2] + pad
        return sides[:, 0] * sides[:, 1]

    high, low = (
        torch.min(boxes[:, None, 2:], anchors[:, 2:]),
        torch.max(boxes[:, None, :2], anchors[:, :2]),
    )
    sides = widened(high - low + pad)
    sides = sides.double().clamp(min=0).to(sides.dtype)
    inter = sides[..., 0] * sides[..., 1]
    whole = {
        "union": area(boxes)[:, None] + area(anchors) - inter,
        "box": area(boxes)[:, None],
        "anchor": area(anchors)[None],
    }[over]
    if rules == "mmdet":
        whole = torch.max(whole, whole.new_tensor([1e-6]))
    iou = inter / whole
    return torch.where(inter > 0, iou, torch.zeros_like(iou)) if rules == "detectron2" else iou


def expected(
    boxes, anchors, rules, thresholds, labels, low_quality, min_iou=0.0, ignore=None, over="union"
):
    overlaps = matrix(boxes, anchors, rules, over)
    if ignore is not None:
        overlaps[:, ignore] = -1
    iou, box = overlaps.max(0)
    label = torch.full_like(box, -1 if rules == "mmdet" else 1, dtype=torch.int8)
    for value, low, high in zip(labels, [-math.inf, *thresholds], [*thresholds, None]):
        label[(iou >= low) & (high is None or iou < high)] = value
    for number, row in enumerate(overlaps if low_quality else ()):
        best, first = row.max(0)
        if best >= min_iou or (best.isnan() and rules != "mmdet"):
            chosen = row == best if low_quality == "ties" else first
            label[chosen] = 1
            if rules == "mmdet" or low_quality == "first":
                box[chosen] = number
    return box, label, iou + 0


def grid_anchors(height, width, strides=(8, 16)):
    """Three shapes at each place of each level, in the order that detectors keep them."""
    levels = []
    for stride in strides:
        ys, xs = (torch.arange(0, side, stride).float() for side in (height, width))
        centres = torch.cartesian_prod(ys, xs).flip(1).repeat(1, 2)
        half = torch.tensor([[2.83, 1.41], [2.0, 2.0], [1.41, 2.83]]) * stride
        levels.append((centres[:, None] + torch.cat([-half, half], 1)).view(-1, 4))
    return torch.cat(levels)


def random_boxes(count, side, seed=0, least=4, most=60):
    low, size = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(seed))
    low = low * (side - least)
    return torch.cat([low, low + least + size * (most - least)], 1)


def awkward_boxes(count, side, anchors, seed=0):
    """Random boxes, then a duplicate, an anchor itself, and a small one that many anchors tie for."""
    boxes = random_boxes(count, side, seed)
    return torch.cat(
        [boxes, boxes[:1], anchors[len(anchors) // 3][None], torch.tensor([[30.0, 30, 34, 34]])]
    )


ODDITIES = {
    "zero area": [20, 20, 20, 30],
    "a point": [0, 0, 0, 0],
    "far away": [900, 900, 930, 930],
    "inverted": [40, 40, 10, 20],
    "half inverted": [40, 10, 10, 20],
    "tiny": [16, 16, 16.0001, 16.0001],
    "huge": [-1e20, -1e20, 1e20, 1e20],
    "nan": [5, math.nan, 30, 30],
    "inf": [5, 5, math.inf, 30],
}


@st.composite
def scenes(draw):
    anchors = grid_anchors(draw(st.sampled_from([16, 48, 72])), 64)
    seed = draw(st.integers(0, 999))
    if draw(st.booleans()):
        anchors = anchors[
            torch.randperm(len(anchors), generator=torch.Generator().manual_seed(seed))
        ]
    boxes = awkward_boxes(draw(st.sampled_from([1, 4, 9])), 64, anchors, seed)
    if draw(st.booleans()):  # whole numbers make many more ties
        boxes, anchors = boxes.round(), anchors.round()
    for x, most in ((boxes, 2), (anchors, 1)):
        for name in draw(st.lists(st.sampled_from(sorted(ODDITIES)), max_size=most)):
            x[draw(st.integers(0, len(x) - 1))] = torch.tensor(ODDITIES[name])
    return boxes, anchors


@st.composite
def options(draw, anchors):
    thresholds, labels = draw(
        st.sampled_from(
            [((0.3, 0.7), (0, -1, 1)), ((0.5,), (0, 1)), ((0.0, 0.25, 0.5), (-1, 0, -128, 127))]
        )
    )
    every = draw(st.sampled_from([None, None, 1, 2, 7]))
    return {
        "rules": draw(
            st.sampled_from(["detectron2", "torchvision", "mmdet", "maskrcnn_benchmark"])
        ),
        "thresholds": thresholds,
        "labels": labels,
        "low_quality": draw(st.sampled_from(["ties", "first", None])),
        "min_iou": draw(st.sampled_from([0.0, 0.3])),
        "ignore": every and (torch.arange(len(anchors), device=anchors.device) % every == 0),
        "over": draw(st.sampled_from(["union", "union", "anchor", "box"])),
    }
