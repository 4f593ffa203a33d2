import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonsafe
from support import features, matching
from support.compare import assert_same
from tritonsafe._ops.match import MATCH
from tritonsafe_bench.cases import inputs
from tritonsafe_kernels.match import dense, tiled
from tritonsafe_kernels.match.rules import RULES, Options

RPN = {"thresholds": (0.3, 0.7), "labels": (0, -1, 1), "low_quality": "ties"}


def calls(name):
    return next(c["calls"] for c in tritonsafe.status()["ops"]["match_boxes"] if c["name"] == name)


@given(data=st.data())
def test_equals_the_whole_matrix(data, backend, device, monkeypatch):
    # Nearly every example is a new variant, and is quicker to check on itself.
    monkeypatch.setattr(MATCH.others[0], "check_inputs", lambda *args: ())
    boxes, anchors = (x.to(device) for x in data.draw(matching.scenes()))
    options = data.draw(matching.options(anchors))
    found = tritonsafe.match_boxes(boxes, anchors, **options, backend=backend)
    assert_same(found, matching.expected(boxes, anchors, **options))


@pytest.mark.parametrize("path", [dense, tiled], ids=["dense", "tiled"])
@given(data=st.data(), scratch=st.sampled_from([1, 2**14, 2**28]), copies=st.sampled_from([1, 9]))
def test_each_torch_path_at_any_scratch(data, scratch, copies, path, device, monkeypatch):
    boxes, anchors = (
        x.to(device if path is dense else "cpu") for x in data.draw(matching.scenes())
    )
    boxes = torch.cat([boxes + shift % 3 for shift in range(copies)])  # enough to sort the anchors
    options = data.draw(matching.options(anchors))
    packed = Options(**{**options, "rules": RULES[options["rules"]]}, iou=None)
    monkeypatch.setattr(tiled, "_SORT_FROM_PAIRS", 0)
    monkeypatch.setattr(tiled, "_FIRST_BATCH", 2)
    assert_same(
        path.match(boxes, anchors, packed, scratch), matching.expected(boxes, anchors, **options)
    )


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("low_quality", ["ties", "first"])
@pytest.mark.parametrize("oddity", [None, "far away", "zero area"])
def test_many_boxes(rules, low_quality, oddity, device):
    anchors = matching.grid_anchors(40, 400, strides=(16,)).to(device)
    boxes = matching.awkward_boxes(140, 400, anchors.cpu()).to(device)
    boxes[:, 1::2] *= 0.2
    if oddity:
        boxes[133] = torch.tensor(matching.ODDITIES[oddity])
    options = {**RPN, "rules": rules, "low_quality": low_quality}
    found = tritonsafe.match_boxes(boxes, anchors, **options)
    assert_same(found, matching.expected(boxes, anchors, **options))


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_real_size_takes_the_tiled_path(shuffled):
    anchors = matching.grid_anchors(400, 608, strides=(4, 8, 16, 32))
    if shuffled:
        anchors = anchors[torch.randperm(len(anchors), generator=torch.Generator().manual_seed(0))]
    boxes, before = matching.awkward_boxes(60, 400, anchors), calls("tiled")
    found = tritonsafe.match_boxes(boxes, anchors, **RPN)
    assert_same(found, matching.expected(boxes, anchors, "detectron2", **RPN))
    assert calls("tiled") == before + 1


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("low_quality", ["ties", "first", None])
def test_in_a_crowd_pairs_that_cannot_win_are_skipped(rules, low_quality, monkeypatch):
    """On C4 anchors, in whole numbers for the sake of ties."""
    anchors = inputs.c4_anchors().view(50, 84, 15, 4)[:12, :16].reshape(-1, 4).round()
    boxes = matching.random_boxes(2500, 190, most=90).round()
    pairs, stock = [], tiled._Matcher._take_in

    def take_in(self, box, *rest, **named):
        pairs.append(len(box))
        return stock(self, box, *rest, **named)

    monkeypatch.setattr(tiled._Matcher, "_take_in", take_in)
    options = {**RPN, "rules": rules, "low_quality": low_quality}
    found = tritonsafe.match_boxes(boxes, anchors, **options)
    assert_same(found, matching.expected(boxes, anchors, **options))
    touching = (matching.matrix(boxes, anchors, rules) > 0).sum() / tiled.TILE
    assert 0 < sum(pairs) < touching * 0.7


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("anchor_dtype", [None, torch.float32])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(dtype, anchor_dtype, rules, device):
    if dtype != torch.float64 and features.TORCH < (1, 13):
        pytest.skip("this torch lacks half-precision ops on the CPU")
    anchors = matching.grid_anchors(160, 160)
    boxes = matching.awkward_boxes(50, 160, anchors).to(device, dtype)
    anchors = anchors.to(device, anchor_dtype or dtype)
    found = tritonsafe.match_boxes(boxes, anchors, rules=rules, **RPN)
    assert_same(found, matching.expected(boxes, anchors, rules, **RPN))


@pytest.mark.parametrize("rules", RULES)
def test_integer_boxes_with_areas_that_float32_would_round(rules, device):
    anchors = matching.grid_anchors(64, 64)
    boxes, anchors = (
        (x * 999).long().to(device) for x in (matching.awkward_boxes(9, 64, anchors), anchors)
    )
    found = tritonsafe.match_boxes(boxes, anchors, rules=rules, **RPN)
    assert_same(found, matching.expected(boxes, anchors, rules, **RPN))


def test_autocast_changes_nothing(backend, device):
    anchors = matching.grid_anchors(160, 160).to(device)
    boxes = matching.awkward_boxes(50, 160, anchors.cpu()).to(device)
    with torch.autocast(device.type):
        found = tritonsafe.match_boxes(boxes, anchors, **RPN, backend=backend)
    assert_same(found, matching.expected(boxes, anchors, "detectron2", **RPN))


def test_strided_and_unaligned_input(backend, device):
    anchors = matching.grid_anchors(32, 32).to(device)
    boxes = matching.awkward_boxes(3, 32, anchors.cpu()).to(device)
    shifted = torch.cat([boxes.new_zeros(1), boxes.flatten()])[1:].view(-1, 4)
    found = tritonsafe.match_boxes(shifted, anchors.t().contiguous().t(), **RPN, backend=backend)
    assert_same(found, matching.expected(boxes, anchors, "detectron2", **RPN))


def test_no_boxes_or_no_anchors(backend, device):
    some = matching.random_boxes(3, 50).to(device)
    box, label, iou = tritonsafe.match_boxes(some[:0], some, labels=(-1, 1), backend=backend)
    assert (box.tolist(), label.tolist(), iou.tolist()) == ([0] * 3, [-1] * 3, [0] * 3)
    found = tritonsafe.match_boxes(some, some[:0], backend=backend)
    assert [(x.shape, x.dtype) for x in found] == [
        ((0,), d) for d in (torch.int64, torch.int8, torch.float32)
    ]


def test_a_custom_iou_sees_a_few_boxes_at_a_time(configure):
    configure(scratch_mb=1)
    anchors, rows = matching.grid_anchors(256, 256), []
    boxes = matching.awkward_boxes(30, 256, anchors)

    def iou(some, anchors):
        rows.append(len(some))
        return matching.matrix(some, anchors, "detectron2")

    found = tritonsafe.match_boxes(boxes, anchors, iou=iou, **RPN)
    assert_same(found, matching.expected(boxes, anchors, "detectron2", **RPN))
    assert sum(rows) == len(boxes) and max(rows) <= 4


@pytest.mark.parametrize("rules", ["torchvision", "mmdet"])
def test_iou_has_the_gradient_of_the_matrix(rules, backend, device):
    boxes = matching.random_boxes(5, 30, seed=1).to(device).requires_grad_()
    anchors = matching.random_boxes(40, 30, seed=2).to(device).requires_grad_()
    ours = tritonsafe.match_boxes(boxes, anchors, rules=rules, **RPN, backend=backend).iou
    stock = matching.matrix(boxes, anchors, rules).max(0).values
    assert_same(ours, stock)
    for pair in zip(*(torch.autograd.grad(x.sum(), [boxes, anchors]) for x in (ours, stock))):
        assert torch.allclose(*pair, atol=1e-6)


BOXES = torch.zeros(2, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"boxes": [[0, 0, 1, 1]]}, TypeError, "boxes must be a tensor, got list"),
        (
            {"anchors": torch.zeros(2, 5)},
            ValueError,
            r"anchors must have shape \(n, 4\), got \(2, 5\)",
        ),
        ({"boxes": BOXES.bool()}, TypeError, "boxes must have a real or integer dtype"),
        ({"boxes": BOXES.to("meta")}, ValueError, "boxes must be on the anchors' device"),
        ({"rules": "yolo"}, ValueError, "rules must be one of 'detectron2', "),
        ({"thresholds": 0.5}, TypeError, "thresholds must be a sequence"),
        ({"thresholds": (0.7, 0.3)}, ValueError, "thresholds must be one or more ascending"),
        ({"thresholds": (float("nan"),)}, ValueError, "thresholds must be one or more ascending"),
        ({"labels": (0, 1, 2)}, ValueError, "labels must have 2 entries"),
        ({"labels": (0, 300)}, ValueError, "labels must be from -128 to 127"),
        ({"low_quality": True}, ValueError, "low_quality must be one of None, 'ties'"),
        ({"min_iou": -1}, ValueError, "min_iou must be"),
        ({"ignore": torch.zeros(2)}, ValueError, "ignore must be a torch.bool tensor"),
        ({"iou": lambda a, b: a}, ValueError, r"iou must return a tensor of shape \(2, 2\)"),
        ({"backend": "cuda"}, ValueError, "backend must be None, 'auto', 'triton' or 'torch'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        tritonsafe.match_boxes(**{"boxes": BOXES, "anchors": BOXES, **arguments})


@pytest.mark.parametrize("low_quality", ["ties", "first"])
def test_identical_anchors_need_none_of_numpys_slow_scatters(low_quality):
    """Before NumPy 1.25, `ufunc.at` made this slower than stock. The bench has the time."""
    boxes, anchors = (
        matching.random_boxes(20, 64),
        torch.tensor([[0.0, 0, 200, 200]]).repeat(7000, 1),
    )
    options, called = {"thresholds": (0.5,), "labels": (0, 1), "low_quality": low_quality}, set()
    sys.setprofile(lambda _, event, function: event == "c_call" and called.add(function.__name__))
    try:
        found = tritonsafe.match_boxes(boxes, anchors, rules="mmdet", **options)
    finally:
        sys.setprofile(None)
    assert_same(found, matching.expected(boxes, anchors, "mmdet", **options))
    assert "max_pool2d_with_indices" in called and "at" not in called  # tiled, and with no scatter
