"""The match kernels as compiled PTX, on whichever Triton is installed."""

import itertools

import pytest
import torch

import tritonsafe
from support import features, gpu_costs, matching, ptx
from support.compare import assert_same
from tritonsafe._ops.match import MATCH
from tritonsafe_bench.cases import inputs

pytestmark = pytest.mark.needs("match_kernel", "gcc")

BANDS = {"thresholds": (0.3, 0.7), "labels": (0, -1, 1)}
RPN = {**BANDS, "rules": "torchvision", "low_quality": "ties"}

#: What the plugins ask for. Each is a compilation of its own.
VARIANTS = {
    "detectron2": {"rules": "detectron2", "low_quality": "ties"},
    "torchvision": RPN,
    "roi heads": {"rules": "torchvision", "low_quality": None},
    "ssd": {"rules": "torchvision", "low_quality": "first"},
    "mmdet": {"rules": "mmdet", "low_quality": "ties", "min_iou": 0.3, "ignore": True},
    "mmdet, first": {"rules": "mmdet", "low_quality": "first", "ignore": True},
    "mmdet, iof": {"rules": "mmdet", "low_quality": None, "over": "anchor"},
    "mmdet, iof of boxes": {"rules": "mmdet", "low_quality": None, "over": "box"},
    "maskrcnn_benchmark": {"rules": "maskrcnn_benchmark", "low_quality": "ties"},
}


def options_for(variant, anchors):
    options = {**BANDS, **VARIANTS[variant]}
    if "ignore" in options:
        options["ignore"] = torch.arange(len(anchors)) % 7 == 0
    return options


def on_kernel(gpu, boxes, anchors, options):
    gpu.launches.clear()
    found = tritonsafe.match_boxes(boxes, anchors, **options, backend="triton")
    assert [launch.name for launch in gpu.launches[-2:]] == ["best_kernel", "label_kernel"]
    return found


@pytest.mark.parametrize("variant", VARIANTS)
def test_at_full_size(variant, gpu):
    anchors = inputs.fpn_anchors().cuda()
    boxes = torch.cat([inputs.boxes(37).cuda(), matching.awkward_boxes(5, 800, anchors)])
    options = options_for(variant, anchors)
    expected = tritonsafe.match_boxes(boxes, anchors, **options, backend="torch")
    assert len(anchors) == 268_569
    assert_same(on_kernel(gpu, boxes, anchors, options), expected)


def hard_scenes():
    anchors = matching.grid_anchors(72, 64)
    shuffled = anchors[torch.randperm(len(anchors), generator=inputs.generator())]
    for count in (1, 70):  # one program for a tile, and several
        boxes = matching.awkward_boxes(count, 64, anchors)
        yield boxes[:1], anchors[:1]
        yield boxes, shuffled
        yield boxes.round(), anchors.round()
        for corners in matching.ODDITIES.values():
            odd = torch.tensor([corners], dtype=torch.float32)
            yield torch.cat([boxes[:2], odd, boxes[2:]]), anchors
            yield torch.cat([boxes, odd]), torch.cat([anchors[:150], odd, anchors[150:]])


@pytest.mark.parametrize("variant", VARIANTS)
def test_hard_input_in_every_order(variant, gpu):
    for (boxes, anchors), gpu.order in zip(hard_scenes(), itertools.cycle(ptx.ORDERS)):
        options = options_for(variant, anchors)
        expected = matching.expected(boxes, anchors, **options)
        assert_same(on_kernel(gpu, boxes, anchors, options), expected)


@pytest.mark.parametrize("variant", ["detectron2", "torchvision", "mmdet, iof of boxes"])
@pytest.mark.parametrize(
    ("x", "y", "shrunk"),
    [(2.0**-70, 2.0**-70, 1), (2.0**-140, 2.0**40, 1), (1, 1, 2.0**-66)],
    ids=["areas", "corners", "overlaps"],
)
def test_subnormal_numbers(variant, x, y, shrunk, gpu):
    """Before Triton 3.6, the plain way to write each of these flushes them to zero."""
    scale, anchors = torch.tensor([x, y, x, y]), matching.grid_anchors(72, 64)
    boxes, anchors = matching.awkward_boxes(9, 64, anchors) * scale * shrunk, anchors * scale
    options = options_for(variant, anchors)
    expected = matching.expected(boxes, anchors, **options)
    assert (expected[2] > 0).any()
    assert_same(on_kernel(gpu, boxes, anchors, options), expected)


def test_unaligned_and_strided_input_after_aligned(gpu):
    anchors = matching.grid_anchors(32, 32)
    boxes = matching.awkward_boxes(3, 32, anchors)
    shifted = torch.cat([boxes.new_zeros(1), boxes.flatten()])[1:].view(-1, 4)
    expected = matching.expected(boxes, anchors, **RPN)
    assert_same(on_kernel(gpu, boxes, anchors, RPN), expected)
    assert_same(on_kernel(gpu, shifted, anchors.t().contiguous().t(), RPN), expected)


@pytest.mark.parametrize(
    ("count", "most", "warps"),
    [
        (7, 2_199, 2_099),
        (100, 8_000, 8_396),
        pytest.param(1000, 30_000, 16_792, marks=pytest.mark.slow),
    ],
)
def test_the_work_is_even(count, most, warps, gpu):
    """A launch cannot end before its longest warp does. These are instructions, not time."""
    boxes, anchors = inputs.boxes(count).cuda(), inputs.fpn_anchors().cuda()
    expected = tritonsafe.match_boxes(boxes, anchors, **RPN, backend="torch")
    assert_same(on_kernel(gpu, boxes, anchors, RPN), expected)
    best, label = (launch.instructions for launch in gpu.launches[-2:])
    assert best.size >= warps
    features.assert_figure(best.max() + label.max() <= most, (best.max(), label.max()))


@pytest.mark.parametrize(("count", "fills"), [(7, 1), (100, 2)])
def test_two_launches_and_no_sync(count, fills, gpu):
    boxes, anchors = inputs.boxes(count).cuda(), inputs.fpn_anchors().cuda()[-5000:]
    on_kernel(gpu, boxes, anchors, RPN)  # the first-use check does wait
    with gpu_costs.counting() as counts:
        on_kernel(gpu, boxes, anchors, RPN)
    assert (len(gpu.launches), counts.ops, counts.syncs) == (2, fills, 0)


@pytest.mark.parametrize("variant", ["detectron2", "mmdet, first"])
def test_the_first_use_check_runs_the_callers_variant_and_no_other(variant, gpu):
    MATCH.others[0].checked.clear()
    anchors = inputs.fpn_anchors().cuda()[-3001:]
    on_kernel(gpu, inputs.boxes(16).cuda(), anchors, options_for(variant, anchors))
    *checks, best, label = (launch.ptx for launch in gpu.launches)
    assert checks == [best, label] * 2

    for count in (1, 48, 133):  # nor does another size check or compile anything
        on_kernel(
            gpu, inputs.boxes(count).cuda(), anchors[count:], options_for(variant, anchors[count:])
        )
        assert [launch.ptx for launch in gpu.launches] == [best, label]
