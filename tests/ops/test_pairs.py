"""`box_pairs`, `top_pairs` and `best_pairs`, against plain Python and the whole mask."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tritonsafe
from support import memory, pairs
from support.compare import assert_same
from tritonsafe._ops.pairs import BOX_PAIRS, TOP_PAIRS
from tritonsafe_kernels.pairs import fallback, host

SEEDS = st.integers(0, 10**6)
MARGINS = st.sampled_from([0.0, 1e-9, 1.0, -1.0, -1e-37])
FEW = settings(max_examples=12)


@FEW
@given(SEEDS, MARGINS)
def test_box_pairs_is_the_nonzero_of_the_mask(backend, device, seed, margin):
    boxes, anchors = (x.to(device) for x in pairs.odd_scene(seed, most_boxes=3))
    found = tritonsafe.box_pairs(boxes, anchors, margin=margin, backend=backend)
    assert_same(found, pairs.meeting(boxes, anchors, margin))


@pytest.mark.parametrize("path", [fallback.box_pairs, host.box_pairs])
@given(SEEDS, MARGINS, st.sampled_from([1, 3000, 20_000, 2**28]))
def test_each_torch_path_finds_them_at_any_scratch(path, seed, margin, scratch):
    boxes, anchors = pairs.odd_scene(seed)
    batched = (x if x.dim() == 3 else x[None] for x in (boxes, anchors))
    assert_same(path(*batched, margin, scratch), pairs.meeting(boxes, anchors, margin))


@FEW
@given(SEEDS, st.integers(1, 4))
def test_top_and_best_are_those_of_a_stable_sort(backend, device, seed, k):
    groups, values, count = pairs.odd_list(seed, most_groups=4)
    found = tritonsafe.best_pairs(groups.to(device), values.to(device), count, backend=backend)
    assert_same(found.cpu(), pairs.top(groups, values, 1, count)[:, 0])
    groups = groups.sort().values
    found = tritonsafe.top_pairs(groups.to(device), values.to(device), k, count, backend=backend)
    assert_same(found.cpu(), pairs.top(groups, values, k, count))


@given(SEEDS, st.integers(1, 20), st.sampled_from([1, 3000, 2**28]))
def test_padding_groups_changes_nothing(seed, k, scratch):
    groups, values, count = pairs.odd_list(seed)
    groups = groups.sort().values
    found = host.top_pairs(groups, values.float(), k, count, scratch)
    assert_same(found, pairs.top(groups, values, k, count))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_differences_round_as_in_the_promoted_dtype(dtype):
    boxes, points = pairs.crowd(40, 256)
    for left, right in ((boxes, points.to(dtype)), (boxes.to(dtype), points.to(dtype))):
        assert_same(tritonsafe.box_pairs(left, right, margin=3.1), pairs.meeting(left, right, 3.1))


def test_nothing_to_do(backend, device):
    boxes, points = (x.to(device) for x in pairs.crowd(2, 64))
    none = torch.zeros(0, dtype=torch.int64, device=device)
    for arguments in ((boxes[:0], points), (boxes, points[:0]), (boxes + 999, points)):
        assert_same(tritonsafe.box_pairs(*arguments, backend=backend), (none, none))
    assert tritonsafe.top_pairs(none, none.float(), 2, 1, backend=backend).tolist() == [[-1, -1]]
    assert tritonsafe.best_pairs(none, none.float(), 2, backend=backend).tolist() == [-1, -1]


@pytest.mark.needs("linux")
def test_a_crowd_takes_the_quick_paths_and_no_room_for_the_mask():
    boxes, points = pairs.crowd(5000, 1280, most=40)  # a mask of 168 million
    paths = BOX_PAIRS.others[1], TOP_PAIRS.others[1]
    before = [path.calls for path in paths]
    with memory.peak() as used:
        box, anchor = tritonsafe.box_pairs(boxes, points)
        tritonsafe.top_pairs(box, anchor.float(), 10, len(boxes))
    assert used.bytes < 50e6 and [path.calls - 1 for path in paths] == before


BOXES, GROUPS, VALUES = torch.zeros(3, 4), torch.arange(3), torch.zeros(3)
HUGE = (2**31,)

BAD = {
    "boxes must be a tensor": lambda: tritonsafe.box_pairs([], BOXES),
    r"boxes must have shape .*got \(3, 2\)": lambda: tritonsafe.box_pairs(BOXES[:, :2], BOXES),
    "anchors must have shape .*2 or 4": lambda: tritonsafe.box_pairs(BOXES, BOXES[:, :3]),
    "floating dtype": lambda: tritonsafe.box_pairs(BOXES.long(), BOXES),
    "same number of images": lambda: tritonsafe.box_pairs(BOXES, BOXES[None]),
    "one device": lambda: tritonsafe.box_pairs(BOXES, BOXES.to("meta")),
    "margin must be a finite": lambda: tritonsafe.box_pairs(BOXES, BOXES, margin=math.nan),
    "at most .* anchors": lambda: tritonsafe.box_pairs(BOXES, BOXES[0].expand(*HUGE, 4)),
    "ascending": lambda: tritonsafe.top_pairs(GROUPS.flip(0), VALUES, 1, 3),
    "one length": lambda: tritonsafe.top_pairs(GROUPS, VALUES[:2], 1, 3),
    "k must be from 0": lambda: tritonsafe.top_pairs(GROUPS, VALUES, -1, 3),
    "count must be an integer": lambda: tritonsafe.best_pairs(GROUPS, VALUES, 2.5),
    "groups must be int64": lambda: tritonsafe.best_pairs(GROUPS.int(), VALUES, 3),
    "got torch.float64": lambda: tritonsafe.best_pairs(GROUPS, VALUES.double(), 3),
    "at most .* pairs": lambda: tritonsafe.best_pairs(
        GROUPS[0].expand(HUGE), VALUES[0].expand(HUGE), 3
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()


@pytest.mark.needs("custom_ops")
def test_under_torch_compile_they_are_custom_ops():
    def best_of_top(boxes, points):
        box, anchor = tritonsafe.box_pairs(boxes, points)
        top = tritonsafe.top_pairs(box, points[:, 0][anchor], 3, boxes.shape[0])
        return top, tritonsafe.best_pairs(anchor, boxes[:, 0][box], points.shape[0])

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    torch._dynamo.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(best_of_top, backend=backend, fullgraph=True, dynamic=True)
        for count in (5, 9):
            assert_same(compiled(*pairs.crowd(count, 64)), best_of_top(*pairs.crowd(count, 64)))
    assert len(graphs) == 1 and graphs[0].count("torch.ops.tritonsafe.") == 3
    boxes, points = pairs.crowd(5, 64)
    ops = torch.ops.tritonsafe
    torch.library.opcheck(ops.box_pairs, (boxes[None], points[None], 0.0, None))
    torch.library.opcheck(ops.top_pairs, (GROUPS, VALUES, 2, 3, None))
    torch.library.opcheck(ops.best_pairs, (GROUPS, VALUES, 3, None))
