"""Offsets past 2^31 and 2^32, on memory that is reserved but barely touched, and memory traffic."""

import pytest
import torch

from support import matching
from support.compare import assert_same
from tritonsafe_kernels.match.rules import RULES, Options

pytestmark = pytest.mark.needs("interpreter", "linux")

PAST = pytest.mark.parametrize("size", [2**31 + 4099, 2**32 + 4099], ids=["2^31", "2^32"])
CPU, SCRATCH = torch.device("cpu"), 2**30
TAIL = torch.arange(1, 101, dtype=torch.int8)


def checked(programs=None):
    from support import interpreter

    return interpreter.checked(programs)


def last(count):
    return range(max(0, count - 3), count)


def kernels(family):
    return __import__(f"tritonsafe_kernels.{family}.kernel", fromlist=["kernel"])


def ending_in_tail(size):
    x = torch.empty(size, dtype=torch.int8)
    x[-8192:] = 0
    x[-100:] = TAIL
    return x


@PAST
def test_nonzero(size):
    x, nonzero = ending_in_tail(size), kernels("nonzero")
    with checked(last):
        flat = nonzero.nonzero(x, SCRATCH)
        rows = nonzero.nonzero(x[3:].view(-1, 64), scratch=0)
        values = nonzero.masked_select(x, x.view(torch.bool), SCRATCH)
    assert flat[:, 0].tolist() == list(range(size - 100, size))
    assert (rows[:, 0] * 64 + rows[:, 1] + 3).tolist() == list(range(size - 100, size))
    assert_same(values, TAIL)


@PAST
def test_strided_input(size):
    x = ending_in_tail(size).as_strided((100, 2), (1, size - 100))
    x[:, 0] = 0
    with checked():
        assert_same(kernels("nonzero").nonzero(x, SCRATCH), torch.nonzero(x))
        assert_same(kernels("reshape").reshape(x, (200,)), x.reshape(200))
        assert_same(kernels("stack").stack([x, x[:1]], (100, 2), 0)[0], x)


@PAST
def test_reshape(size):
    with checked(last):
        assert_same(kernels("reshape").reshape(ending_in_tail(size), (size,))[-100:], TAIL)


@PAST
def test_index_values(size):
    x, index, rows = ending_in_tail(size), kernels("index"), torch.arange(size - 100, size)
    with checked():
        assert_same(index.gather(x, 0, rows, CPU), TAIL)
        assert_same(index.index(x, [0], [rows - size]), TAIL)
        table = x[3:].view(-1, 64)  # a 32-bit index, whose offset is not
        assert_same(
            index.index_select(table, 0, torch.tensor([len(table) - 1]).int(), CPU)[0], TAIL[-64:]
        )
        index.index_put_(x, [0], [rows], -TAIL)
    assert_same(x[-100:], -TAIL)


@PAST
def test_index_results(size):
    x, index, first = ending_in_tail(size)[None], kernels("index"), torch.tensor([0])
    with checked(last):
        assert_same(index.index_select(x, 0, first, CPU)[0, -100:], TAIL)
        target = index.index_put_(torch.empty_like(x), [0], [first], x)
    assert_same(target[0, -100:], TAIL)


@PAST
def test_stack_and_pack(size):
    x, stack = ending_in_tail(size), kernels("stack")
    with checked(last):
        assert_same(stack.pack([TAIL, x])[-100:], TAIL)
        assert stack.stack([x], (size + 1,), 7)[0, -2:].tolist() == [100, 7]


@pytest.mark.parametrize("count", [2**29 + 200, 2**30 + 200], ids=["2^31", "2^32"])
@pytest.mark.parametrize("low_quality", ["ties", "first"])
def test_match(count, low_quality, tmp_path):
    """Four words an anchor. A sparse file, because the kernel may refuse to reserve 16 GB."""
    path = tmp_path / "anchors"
    with open(path, "wb") as file:
        file.truncate(count * 16)
    anchors = torch.from_file(str(path), shared=True, size=count * 4).view(-1, 4)
    tail = matching.grid_anchors(64, 64)[:200]
    anchors[-200:], boxes = tail, matching.awkward_boxes(3, 40, tail)
    options = Options(RULES["mmdet"], (0.3, 0.7), (0, -1, 1), low_quality, 0.0, None, "union", None)
    with checked(last):
        found = kernels("match").match(boxes, anchors, options)
    expected = matching.expected(boxes, tail, "mmdet", (0.3, 0.7), (0, -1, 1), low_quality)
    path.unlink()
    assert_same([x[-200:] for x in found], expected)


def test_stack_is_one_launch_that_writes_each_byte_once():
    tensors = [torch.ones(3, 9 + i, 12 + i) for i in range(9)]
    with checked() as trace:
        out = kernels("stack").stack(tensors, (3, 20, 20), 0)
    assert (trace.launches, trace.bytes_stored) == (1, out.numel() * 4)


def test_nonzero_reads_its_input_once():
    x = torch.ones(2**15)
    with checked() as trace:
        kernels("nonzero").nonzero(x, SCRATCH)
    assert trace.bytes_loaded < x.numel() * 4.2


def test_index_select_reads_only_the_rows_asked_for():
    x = torch.ones(1000, 64)
    with checked() as trace:
        out = kernels("index").index_select(x, 0, torch.tensor([5, 900]), CPU)
    assert trace.bytes_loaded < 2 * out.numel() * 4


def test_host_syncs():
    """A sync is a value read from a tensor on the device."""
    from torch.utils._python_dispatch import TorchDispatchMode

    def syncs(function, *args):
        seen = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                seen.append(op.__name__.split(".")[0])
                return op(*args, **kwargs or {})

        with Watch():
            function(*args)
        return sum(name in ("_local_scalar_dense", "nonzero") for name in seen)

    x, ignore = matching.random_boxes(9, 50), torch.arange(9) < 2
    options = Options(RULES["mmdet"], (0.5,), (0, 1), "first", 0.0, ignore, "union", None)
    assert syncs(kernels("match").match, x, x, options) == 0
    assert syncs(kernels("stack").stack, [x, x[:2]], (9, 4), 0) == 0
    assert syncs(kernels("reshape").reshape, x.t(), (36,)) == 0
    assert syncs(kernels("nonzero").nonzero, x, SCRATCH) == 1
    assert syncs(kernels("index").index_select, x, 0, torch.tensor([1]), CPU) == 1
