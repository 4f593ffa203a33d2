import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonsafe
from support import strategies
from support.compare import assert_same, assert_same_gradients

BOTH = pytest.mark.parametrize("op", [tritonsafe.reshape, tritonsafe.view], ids=["reshape", "view"])


@given(data=st.data())
def test_reshape_equals_torch(data, backend, device):
    x = data.draw(strategies.tensors(device, data.draw(strategies.shapes(min_size=1))))
    shape = data.draw(st.sampled_from([(-1,), x.shape[::-1], (*x.shape[:1], -1)]))
    found, expected = tritonsafe.reshape(x, shape, backend=backend), x.reshape(shape)
    assert_same(found, expected)
    assert (found.data_ptr() == x.data_ptr()) == (expected.data_ptr() == x.data_ptr())


def test_a_copy_of_many_blocks_has_torchs_values_and_gradient(backend, device):
    x = torch.arange(5 * 301 * 8.0, device=device).view(5, 301, 8)

    def ours(x):
        return tritonsafe.reshape(x.transpose(0, 1), (-1, 8), backend=backend)

    def stock(x):
        return x.transpose(0, 1).reshape(-1, 8)

    assert_same(ours(x), stock(x))
    assert_same_gradients(ours, stock, x)


@BOTH
@pytest.mark.parametrize(
    ("before", "shape", "if_empty", "after"),
    [
        ((0, 2048, 1, 1), (0, -1), None, (0, 2048)),
        ((0, 320), (0, -1, 4), None, (0, 80, 4)),
        ((2, 0, 6), (2, 0, -1), None, (2, 0, 6)),
        ((0, 3), (0, -1, 3), 3, (0, 3, 3)),
        ((0, 8), (0, 3, -1), 8, (0, 3, 8)),
        ((0, 4), (-1, 4), 9, (0, 4)),
        ((2, 4), (2, -1), 9, (2, 4)),
    ],
)
def test_the_minus_one_of_an_empty_tensor(op, before, shape, if_empty, after, backend, device):
    x = torch.zeros(before, device=device, requires_grad=True)
    result = op(x, shape, if_empty=if_empty, backend=backend)
    assert result.shape == after
    assert torch.autograd.grad(result.sum(), x)[0].shape == before


@BOTH
@pytest.mark.parametrize(("before", "shape"), [((0, 8), (0, 3, -1)), ((0, 0, 4), (0, -1))])
def test_a_minus_one_that_cannot_be_known(op, before, shape):
    with pytest.raises(
        RuntimeError, match=r"the -1 could be any size\. Pass that size as if_empty"
    ):
        op(torch.zeros(before), shape)


@BOTH
def test_bad_arguments(op, backend, device):
    x = torch.zeros(2, 3, device=device)
    with pytest.raises(RuntimeError, match=r"shape '\[4, -1\]' is invalid"):
        op(x.t(), (4, -1), backend=backend)
    with pytest.raises(TypeError, match="shape must be a tuple or list of integers, got str"):
        op(x, "3")
    with pytest.raises(ValueError, match="if_empty must be at least 0, got -1"):
        op(x, (6,), if_empty=-1)
    with pytest.raises(ValueError, match="backend must be"):
        op(x, (6,), backend="fast")


def test_view_does_not_copy():
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        tritonsafe.view(torch.zeros(2, 3).t(), (6,))


@pytest.mark.parametrize("width", [3, 511, 512, 513, 1500])
def test_rows_shorter_and_longer_than_a_block(width, backend, device):
    x = torch.arange(width * 6, device=device).view(width, 3, 2).transpose(0, 2)
    assert_same(tritonsafe.reshape(x, (-1,), backend=backend), x.reshape(-1))
