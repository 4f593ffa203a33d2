"""The kernels that search and move data, as compiled PTX, beside their fallbacks."""

import pytest
import torch

import tritonsafe as ts
from support import gpu_costs, pairs, strategies
from support.compare import assert_same
from tritonsafe._ops.table import OPS

pytestmark = pytest.mark.needs("every_kernel", "gcc")


def values(*shape, dtype=torch.float32, density=0.6):
    return strategies.filled(shape, dtype, 0, density)


def mask(*shape, density=0.01):
    found = values(*shape, dtype=torch.bool, density=density)
    found.view(-1)[[0, -1]] = True
    return found


def rows(count, below):
    return torch.randperm(below, generator=torch.Generator().manual_seed(0))[:count]


def images(dtype):
    return [values(3, 200 - 7 * n, 336 - 13 * n, dtype=dtype) for n in range(3)]


#: An op, and a function that makes its arguments. No length is a multiple of a block.
CALLS = {
    "nonzero, masks": ("nonzero", lambda: [mask(3, 801, 1333, density=1e-3)]),
    "nonzero, dense": ("nonzero", lambda: [mask(268_569, density=0.5)]),
    "nonzero, unaligned": ("nonzero", lambda: [mask(268_570)[1:]]),
    "nonzero, half": ("nonzero", lambda: [values(301, 333, dtype=torch.float16)]),
    "nonzero, transposed": ("nonzero", lambda: [values(301, 333).t()]),
    "nonzero, complex": ("nonzero", lambda: [values(101, 333, dtype=torch.complex128)]),
    "masked_select": ("masked_select", lambda: [values(268_569), mask(268_569)]),
    "masked_select, broadcast": ("masked_select", lambda: [values(30_001, 4), mask(30_001, 1)]),
    "reshape, wide rows": ("reshape", lambda: [values(301, 3, 64).transpose(0, 1), (-1, 64)]),
    "reshape, bytes": ("reshape", lambda: [values(301, 333, dtype=torch.uint8).t(), (-1,)]),
    "index": ("index", lambda: [values(268_569, 4), rows(50_001, 268_569) - 268_569]),
    "index, two axes": ("index", lambda: [values(99, 7, 101), (rows(77, 99), ..., rows(77, 101))]),
    "index_put_": (
        "index_put_",
        lambda: [values(268_569, 4), rows(50_001, 268_569), values(50_001, 4)],
    ),
    "index_put_, a number": (
        "index_put_",
        lambda: [values(9_001, 5)[:, 1:], rows(999, 9_001), 3.0],
    ),
    "gather": ("gather", lambda: [values(1001, 81), 1, rows(3003, 9999).view(1001, 3) % 81]),
    "index_select": ("index_select", lambda: [values(268_569, 4), 0, rows(50_001, 268_569).int()]),
    "stack, boxes": ("stack", lambda: [[values(n, 4) for n in (7, 0, 3001, 1, 129)]]),
    "stack, images": ("stack", lambda: [images(torch.uint8)]),
    "pack": ("pack", lambda: [[values(n, 6, dtype=torch.int64)[:, 1:] for n in (7, 0, 3001)]]),
    "box_pairs": ("box_pairs", lambda: pairs.crowd(31, 352, most=100)),
    "top_pairs": ("top_pairs", lambda: [torch.arange(3001) // 301, values(3001), 13, 11]),
    "mask_iou": ("mask_iou", lambda: [mask(17, 101, 133), mask(3, 101, 133, density=0.5)]),
    "encode_masks": ("encode_masks", lambda: [mask(3, 101, 133)]),
    "best_pairs": ("best_pairs", lambda: [rows(3001, 3001) % 1025, values(3001), 1027]),
}


def run(name, backend):
    op, arguments = CALLS[name]
    return getattr(ts, op)(*arguments(), backend=backend)


def test_every_op_has_a_case():
    assert {op for op, _ in CALLS.values()} == {x for x in OPS if OPS[x].is_public} - {
        "match_boxes"
    }


@pytest.mark.parametrize("name", CALLS)
def test_equals_the_fallback_and_is_checked_on_the_same_variants(name, gpu):
    OPS[CALLS[name][0]].others[0].checked.clear()
    expected = run(name, "torch")
    assert not gpu.launches
    assert_same(run(name, "triton"), expected)
    first, gpu.launches, gpu.order = [launch.ptx for launch in gpu.launches], [], "reversed"
    assert_same(run(name, "triton"), expected)
    again = [launch.ptx for launch in gpu.launches]
    assert again and first == again * 2


def test_nonzero_with_no_room_for_its_bits(gpu):
    from tritonsafe_kernels.nonzero import kernel

    x = mask(301, 333)
    assert_same(kernel.nonzero(x, scratch=0), torch.nonzero(x))


def test_repeated_indices_do_not_fail_the_first_use_check(gpu):
    OPS["index_put_"].others[0].checked.clear()
    key, new = torch.arange(3000) % 2, torch.arange(1.0, 12_001).view(3000, 4)
    x = ts.index_put_(torch.zeros(3, 4), key, new, backend="triton")
    assert x.sign().tolist() == [[1] * 4, [1] * 4, [0] * 4] and len(gpu.launches) == 2


@pytest.mark.parametrize(
    ("name", "launches", "ops", "syncs"),
    [
        ("nonzero, masks", 2, 1, 1),
        ("masked_select", 2, 1, 1),
        ("reshape, wide rows", 1, 0, 0),
        ("gather", 1, 1, 1),
        ("index_select", 1, 1, 1),
    ],
)
def test_launches_and_syncs(name, launches, ops, syncs, gpu):
    """A GPU would also upload a table or two, without waiting."""
    op, arguments = getattr(ts, CALLS[name][0]), CALLS[name][1]()
    op(*arguments, backend="triton")
    gpu.launches.clear()
    with gpu_costs.counting() as counts:
        op(*arguments, backend="triton")
    assert (len(gpu.launches), counts.ops, counts.syncs) == (launches, ops, syncs)


def test_stack_is_one_launch_that_writes_each_byte_once(gpu):
    from tritonsafe_kernels.stack import kernel

    tensors = images(torch.float32)
    with gpu_costs.counting() as counts:
        out = kernel.stack(tensors, (3, 200, 336), 0)
    assert [launch.written for launch in gpu.launches] == [out.numel() * 4]
    assert counts.syncs == 1  # no real one: it is `tolist` of the padding value, on the host


def test_nonzero_reads_its_input_once(gpu):
    x = torch.zeros(2**18)
    x[5] = 1
    ts.nonzero(x, backend="triton")
    count, emit = gpu.launches[-2:]
    # Each thread of the second pass reads two counts, from the cache.
    assert count.read == x.numel() * 4 and emit.read < emit.instructions.size * 32 * 17


def test_index_select_reads_only_the_rows_asked_for(gpu):
    ts.index_select(torch.ones(10_000, 64), 0, torch.tensor([5, 900]), backend="triton")
    assert gpu.launches[-1].read < 10_000 * 64 * 4 / 100
