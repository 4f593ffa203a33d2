"""Offsets past 2^31 and 2^32 in the compiled code, on memory that is reserved but barely touched."""

import contextlib
from unittest import mock

import pytest
import torch

from support import matching, ptx
from support.compare import assert_same
from tritonsafe_kernels.match.rules import RULES, Options

pytestmark = pytest.mark.needs("match_kernel", "gcc")


def past_32_bits(test):
    sizes = pytest.mark.parametrize("size", [2**31 + 4099, 2**32 + 4099], ids=["2^31", "2^32"])
    return pytest.mark.needs("every_kernel")(sizes(test))


CPU, SCRATCH = torch.device("cpu"), 2**30
TAIL = torch.arange(1, 101, dtype=torch.int8)


@contextlib.contextmanager
def checked(blocks=None):
    """`torch.empty` gives zeros, as the blocks left out would have written for an input of zeros."""
    stock = torch.empty

    def empty(*args, **kwargs):
        x = stock(*args, **kwargs)
        # Larger ones are fresh pages, which read as zeros and cost nothing until they are written.
        return x.zero_() if x.numel() * x.element_size() <= 2**27 else x

    with mock.patch.object(torch, "empty", empty), ptx.simulating(blocks=blocks):
        yield


def last(count):
    return range(max(0, count - 3), count)


def ends(count):
    return [0, 1, 2, *last(count)]


def kernels(family):
    return __import__(f"tritonsafe_kernels.{family}.kernel", fromlist=["kernel"])


def ending_in_tail(size):
    x = torch.empty(size, dtype=torch.int8)
    x[-8192:] = 0
    x[-100:] = TAIL
    return x


@past_32_bits
def test_nonzero(size):
    x, nonzero = ending_in_tail(size), kernels("nonzero")
    with checked(last):
        flat = nonzero.nonzero(x, SCRATCH)
        rows = nonzero.nonzero(x[3:].view(-1, 64), scratch=0)
        values = nonzero.masked_select(x, x.view(torch.bool), SCRATCH)
    assert flat[:, 0].tolist() == list(range(size - 100, size))
    assert (rows[:, 0] * 64 + rows[:, 1] + 3).tolist() == list(range(size - 100, size))
    assert_same(values, TAIL)


@past_32_bits
def test_strided_input(size):
    x = ending_in_tail(size).as_strided((100, 2), (1, size - 100))
    x[:, 0] = 0
    with checked():
        assert_same(kernels("nonzero").nonzero(x, SCRATCH), torch.nonzero(x))
        assert_same(kernels("reshape").reshape(x, (200,)), x.reshape(200))
        assert_same(kernels("stack").stack([x, x[:1]], (100, 2), 0)[0], x)


@past_32_bits
def test_reshape(size):
    with checked(last):
        assert_same(kernels("reshape").reshape(ending_in_tail(size), (size,))[-100:], TAIL)


@past_32_bits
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


@past_32_bits
def test_index_results(size):
    x, index, first = ending_in_tail(size)[None], kernels("index"), torch.tensor([0])
    with checked(last):
        assert_same(index.index_select(x, 0, first, CPU)[0, -100:], TAIL)
        target = index.index_put_(torch.empty_like(x), [0], [first], x)
    assert_same(target[0, -100:], TAIL)


@past_32_bits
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
    with checked(ends):
        found = kernels("match").match(boxes, anchors, options)
    expected = matching.expected(boxes, tail, "mmdet", (0.3, 0.7), (0, -1, 1), low_quality)
    path.unlink()
    assert_same([x[-200:] for x in found], expected)
