"""`mask_iou` and `encode_masks`, against plain Python and pycocotools."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tritonsafe
from support import odd_masks, processes
from support.compare import assert_same
from tritonsafe._ops.masks import ENCODE_MASKS, MASK_IOU, _iou
from tritonsafe_kernels.masks import fallback, host
from tritonsafe_kernels.masks.windows import windows

SEEDS = st.integers(0, 10**6)
SCRATCH = st.sampled_from([3000, 50_000, 2**28])
NUMPYS = [dtype for dtype in odd_masks.DTYPES if dtype != torch.bfloat16]


@settings(max_examples=8)
@given(SEEDS)
def test_each_backend(backend, device, seed):
    a, b = odd_masks.pair(seed, most=3, sides=(1, 2, 7, 20), dtypes=[torch.bool, torch.float32])
    found = tritonsafe.mask_iou(a.to(device), b.to(device), backend=backend)
    assert_same(found.cpu(), odd_masks.iou(a, b))
    assert tritonsafe.encode_masks(a.to(device), backend=backend) == odd_masks.encoded(a)


@given(SEEDS, SCRATCH)
def test_the_iou_of_each_torch_path_at_any_scratch(seed, scratch):
    a, b = odd_masks.pair(seed)
    assert_same(_iou(fallback.overlaps(a, b, scratch)), odd_masks.iou(a, b))
    a, b = odd_masks.pair(seed, dtypes=NUMPYS)
    assert_same(_iou(host.overlaps(a, b, scratch)), odd_masks.iou(a, b))


@given(SEEDS, SCRATCH, st.booleans())
def test_the_runs_of_each_torch_path_at_any_scratch(seed, scratch, compressed):
    masks, _ = odd_masks.pair(seed, dtypes=NUMPYS)
    expected = odd_masks.encoded(masks, odd_masks.compressed if compressed else list)
    assert repr(host.encode(masks, compressed)) == repr(expected)  # which shows their types too
    assert repr(fallback.encode(masks, compressed, scratch)) == repr(expected)


@given(SEEDS)
def test_a_window_is_the_box_of_the_pixels(seed):
    masks, _ = odd_masks.pair(seed, dtypes=[torch.bool, torch.uint8, torch.int64])
    for mask, window in zip(masks, windows(masks.numpy()).tolist()):
        rows, columns = (x.tolist() for x in mask.nonzero().t())
        box = [min(rows), max(rows) + 1, min(columns), max(columns) + 1] if rows else [0] * 4
        assert window == box


@pytest.mark.needs("pycocotools")
def test_the_bytes_are_pycocotools():
    from pycocotools import mask as coco

    batches = [odd_masks.pair(seed, dtypes=[torch.bool])[0] for seed in range(60)]
    batches.append(torch.rand(9, 200, 300) < 0.5)  # more runs than are compressed at once
    batches.append(torch.zeros(2, 6000, 6000, dtype=torch.bool))  # numbers of six characters
    batches[-1][1, 5:9, [3, 5998]] = True
    for masks in batches:
        expected = coco.encode(np.asfortranarray(masks.permute(1, 2, 0).numpy()))
        assert repr(tritonsafe.encode_masks(masks)) == repr(expected)


def test_a_cpu_works_within_windows_and_its_input_can_still_be_resized():
    masks = torch.eye(4, dtype=torch.bool).repeat(2, 1, 1)
    before = [op.others[1].calls for op in (MASK_IOU, ENCODE_MASKS)]
    tritonsafe.mask_iou(masks, masks), tritonsafe.encode_masks(masks)
    assert [op.others[1].calls - 1 for op in (MASK_IOU, ENCODE_MASKS)] == before
    masks.resize_(9, 9, 9)


def test_bools_whose_bytes_are_255_as_in_pil(backend, device):
    masks = odd_masks.masks(1, 4, 20, 30, [torch.bool]).contiguous()
    of_pil = (masks.byte() * 255).to(device).view(torch.bool)
    found = tritonsafe.mask_iou(of_pil, of_pil, backend=backend)
    assert_same(found.cpu(), odd_masks.iou(masks, masks))
    assert tritonsafe.encode_masks(of_pil, backend=backend) == odd_masks.encoded(masks)


@pytest.mark.needs("linux")
def test_encoding_in_a_process_that_was_forked_after_torch_used_its_threads(tmp_path):
    """With GNU's OpenMP, any op that torch shares among threads hangs there."""
    processes.script(
        tmp_path,
        """
        import multiprocessing, numpy as np, torch, tritonsafe
        from tritonsafe_plugins.common.counting import require_binary

        def encode(share):
            masks = torch.from_numpy((np.random.rand(4, 480, 640) < share).view(np.uint8))
            require_binary(masks)
            return len(tritonsafe.encode_masks(masks))

        torch.set_num_threads(2)
        torch.rand(2000, 2000).relu()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map_async(encode, [1e-4, 0.5]).get(60) == [4, 4]
        """,
    )


def test_counts_are_exact_where_floats_are_not():
    masks = torch.ones(1, 1, 1, dtype=torch.bool).expand(1, 4099, 4099)  # an odd area past 2^24
    with torch.autocast("cpu"):
        for path in (host.overlaps, fallback.overlaps):
            assert [x.item() for x in path(masks, masks, 2**30)] == [4099**2] * 3


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)])
def test_no_masks_and_no_pixels(shape):
    masks, others = torch.ones(shape), torch.ones(3, *shape[1:])
    assert_same(tritonsafe.mask_iou(masks, others), torch.zeros(len(masks), 3))
    assert_same(tritonsafe.mask_iou(others, masks), torch.zeros(3, len(masks)))
    assert tritonsafe.encode_masks(masks) == [{"size": [*shape[1:]], "counts": b"0"}] * len(masks)


def test_masks_that_require_a_gradient():
    masks = torch.eye(3)[None].requires_grad_()
    assert_same(tritonsafe.mask_iou(masks, masks), torch.ones(1, 1))
    assert tritonsafe.encode_masks(masks, compressed=False)[0]["counts"] == [0, 1, 3, 1, 3, 1]


@pytest.mark.parametrize(
    ("masks", "error", "message"),
    [
        (np.ones((1, 2, 2)), TypeError, "must be a tensor, got ndarray"),
        (torch.ones(2, 2), ValueError, r"shape \(masks, height, width\), got \(2, 2\)"),
        (torch.ones(1, 2, 2) * 1j, TypeError, "got torch.complex64"),
        (torch.ones(1, 2, 2).to_sparse(), TypeError, "got torch.sparse_coo"),
        (torch.ones(1).expand(1, 2**16, 2**15), ValueError, "at most 2,147,483,647 pixels"),
    ],
    ids=["array", "one mask", "complex", "sparse", "too large"],
)
def test_bad_masks(masks, error, message):
    with pytest.raises(error, match=message):
        tritonsafe.encode_masks(masks)
    with pytest.raises(error, match=message):
        tritonsafe.mask_iou(torch.ones(1, 2, 2), masks)


def test_masks_of_other_sizes():
    with pytest.raises(ValueError, match=r"one height and width, got shapes \(1, 2, 3\) and"):
        tritonsafe.mask_iou(torch.ones(1, 2, 3), torch.ones(1, 3, 2))


@pytest.mark.needs("torchscript")
def test_a_traced_iou_holds_for_other_sizes():
    traced = torch.jit.trace(lambda a, b: tritonsafe.mask_iou(a, b), tuple(odd_masks.pair(0)))
    a, b = odd_masks.pair(5)
    assert_same(traced(a, b), odd_masks.iou(a, b))


@pytest.mark.needs("dynamo")
def test_under_torch_compile():
    def both(a, b):
        return tritonsafe.mask_iou(a > 0, b > 0) * 2, tritonsafe.encode_masks(a > 0)

    a, b = odd_masks.pair(3, dtypes=[torch.uint8])
    assert_same(torch.compile(both, backend="eager")(a, b), both(a, b))
