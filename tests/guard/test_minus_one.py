"""The `-1` of an empty tensor is the value that a full batch would have had, or an error."""

import pytest
import torch

import tritonsafe
from support.compare import text_of

T = torch.eye(3)


def refusal(function, *args):
    with pytest.raises(RuntimeError, match="0 elements") as caught:
        function(*args)
    assert tritonsafe.repairs() == []
    return text_of(caught.value)


def test_a_flatten_line_that_serves_tensors_of_several_ranks():
    own = tritonsafe.guard(lambda x: x.view(x.size(0), -1))
    given = tritonsafe.guard(lambda x, n: x.view(n, -1))
    shapes = [(2, 256, 7, 7), (0, 1024), (3, 5), (0, 2, 3), (0,)]
    for flatten in (own, lambda x: given(x, len(x))):
        assert [flatten(torch.zeros(s)).shape[1] for s in shapes] == [12544, 1024, 5, 6, 1]


def stale(x):
    n = len(x)
    x = x.repeat(3)
    return x.view(n, -1)


def stale_in_a_loop(x):
    n, views = len(x), []
    for _ in range(2):
        views.append(x.view(n, -1))
        x = x.repeat(3)
    return views[-1]


@pytest.mark.parametrize(
    "function",
    [
        lambda n: torch.ones(n * 5).view(n, -1),
        lambda n: T.repeat(n, 1).view(n, -1, 3),
        lambda n: T.repeat(n, 1).view(n, -1),
        lambda n: torch.reshape(torch.cat([torch.ones(n, 4)] * 2), (n, -1)),
        lambda n: torch.ones(n, 3, 4).view(n * 3, -1),
        lambda n: stale(torch.ones(n)),
        lambda n: stale_in_a_loop(torch.ones(n)),
    ],
)
def test_what_the_first_batch_cannot_show(function):
    for guarded in (stale, stale_in_a_loop, function):
        tritonsafe.guard(guarded)
    assert "the -1 cannot be known" in refusal(function, 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda n: torch.ones(n * 5).view(n, -1),
        lambda n: T.repeat(n, 1).view(n, -1, 3),
        lambda n: T.repeat(n, 1).view(n, -1),
        lambda n: torch.ones(n, 3, 4).view(n * 3, -1),
    ],
)
def test_a_full_batch_shows_it(function):
    full = tritonsafe.guard(function)(2)
    assert function(0).shape == (0, *full.shape[1:])


def named(x):
    n = x.size(0)
    x = x.reshape(n, -1)
    return x


def unpacked(x):
    n, _ = x.shape
    return x.view(n, -1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(len(x), -1),
        lambda x: x.view(x.shape[0], -1),
        lambda x: x.view([x.size()[0], -1]),
        lambda x: torch.reshape(x, (x.size(0), -1)),
        lambda x: x.view(*x.shape[:1], -1),
        lambda x: x.view(x.shape[:1] + (-1,)),  # noqa: RUF005
        named,
        unpacked,
    ],
)
def test_the_source_shows_that_the_zero_is_the_tensors_own(function):
    assert tritonsafe.guard(function)(torch.zeros(0, 1)).shape == (0, 1)


def test_another_tensors_size_shows_nothing():
    refusal(tritonsafe.guard(lambda x, y: x.view(len(y), -1)), torch.zeros(0), torch.zeros(0))


def test_history_does_not_stretch_to_a_tensor_of_another_width():
    rows = tritonsafe.guard(lambda n, height, width: torch.ones(n * height, width).view(n, -1))
    rows(2, 3, 4)
    assert "unlike the others" in refusal(rows, 0, 2, 6)
