"""The crashes that users have reported: those that are repaired, and those that must keep raising."""

import numpy as np
import pytest
import torch

import tritonsafe
from support.compare import assert_same, text_of
from support.guarding import elsewhere, move, repaired, still_raised, strict_clamp

X = torch.arange(9.0).view(3, 3)
MASK, ROWS = torch.tensor([True, False, True]), torch.tensor([2, 0])


@elsewhere
@pytest.mark.parametrize("key", [MASK, ROWS], ids=["mask", "long"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_cpu_tensor_indexed_from_another_device(key, axis):
    def select(x, key):
        return x[:, key] if axis else x[key]

    assert_same(
        repaired(select, X, move(key), stock_says="indices should be"),
        X[:, key] if axis else X[key],
    )


@elsewhere
def test_assignment_from_another_device():
    def assign(x, mask, values):
        x[mask] = values

    x = torch.zeros(3)
    repaired(assign, x, move(MASK), move(torch.tensor([5.0, 7])), stock_says="device")
    assert x.tolist() == [5, 0, 7]


@elsewhere
def test_augmented_assignment_evaluates_each_operand_once():
    @tritonsafe.guard
    def bump(get_x, get_mask):
        get_x()[get_mask()] += 2

    x = torch.zeros(3)
    bump([x].pop, [move(MASK)].pop)
    assert x.tolist() == [2, 0, 2]


@elsewhere
@pytest.mark.parametrize("way", range(4))
def test_selecting_from_another_device(way):
    def select(x, rows, mask):
        if way == 0:
            return x.gather(0, rows[None])
        if way == 1:
            return torch.index_select(x, dim=1, index=rows)
        return x.masked_select(mask) if way == 2 else torch.gather(input=x, dim=1, index=rows[None])

    expected = select(X, ROWS, MASK)
    assert_same(repaired(select, X, move(ROWS), move(MASK), stock_says="device"), expected)


@elsewhere
def test_a_repaired_index_that_is_out_of_range_says_so():
    select = tritonsafe.guard(lambda x, rows: x[rows])
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        select(X, move(torch.tensor([7])))


@elsewhere
@pytest.mark.parametrize("way", range(5))
@pytest.mark.needs("second_device_allocator")
def test_a_mask_past_the_limit_of_nonzero(way, monkeypatch, configure):
    """The simulated device has the limit of older CUDA builds, scaled down."""
    from support import second_device
    from tritonsafe._guard import faults
    from tritonsafe_kernels.nonzero import fallback

    monkeypatch.setattr(second_device, "nonzero_limit", 1000)
    monkeypatch.setattr(faults, "LARGE_MASK", 500)
    monkeypatch.setattr(fallback, "MAX_PIECE", 100)
    monkeypatch.setattr(tritonsafe._ops.nonzero, "_SMALL", 100)

    def search(mask):
        if way < 2:
            return mask.nonzero() if way else torch.stack(torch.where(mask), 1)
        if way == 2:
            return torch.stack(torch.nonzero(mask, as_tuple=True))
        return mask[mask] if way == 3 else mask.masked_select(mask)

    mask = torch.arange(1200).view(3, 20, 20) % 7 == 0
    with pytest.raises(RuntimeError, match="more than INT_MAX"):
        search(second_device.Elsewhere(mask))
    assert_same(tritonsafe.guard(search)(second_device.Elsewhere(mask)).cpu(), search(mask))


@pytest.fixture
def old_cuda(monkeypatch):
    """A device on which a search of 1,000 elements raises, and one of over 500 must not be tried."""
    from support import second_device
    from tritonsafe._guard import faults
    from tritonsafe._ops import nonzero
    from tritonsafe_kernels.nonzero import fallback

    monkeypatch.setattr(second_device, "nonzero_limit", 501)
    monkeypatch.setattr(faults, "LARGE_MASK", 500)
    monkeypatch.setattr(faults, "INT_MAX", 1000)
    monkeypatch.setattr(fallback, "MAX_PIECE", 100)
    monkeypatch.setattr(nonzero, "_SMALL", 100)
    return second_device.Elsewhere


@elsewhere
@pytest.mark.needs("second_device_allocator")
def test_a_selection_that_passes_the_limit_only_when_broadcast(old_cuda):
    def select(x, mask):
        return torch.masked_select(x, mask)

    x, mask = torch.arange(40.0)[:, None], torch.arange(40) % 7 == 0
    found = repaired(select, old_cuda(x), old_cuda(mask), stock_says="more than INT_MAX")
    assert_same(found.cpu(), x.masked_select(mask))


def written(x, mask):
    x[mask] = x[mask] * 2
    return x


@elsewhere
@pytest.mark.needs("second_device_allocator")
@pytest.mark.parametrize(
    "search",
    [
        lambda x, mask: mask.nonzero(),
        lambda x, mask: x[mask],
        lambda x, mask: x[None][:, mask],
        lambda x, mask: x.masked_select(mask),
        lambda x, mask: torch.masked_select(x[:, :1], mask=mask[:1]),
        lambda x, mask: written(x.clone(), mask),
    ],
)
def test_just_under_the_limit_torch_is_not_tried(search, old_cuda):
    """Real builds fault there. An error that the guard caught would show here as a repair."""
    x, mask = torch.arange(900.0).view(30, 30), torch.arange(900).view(30, 30) % 7 == 0
    expected = search(x, mask)
    tritonsafe.guard(written)
    found = tritonsafe.guard(search)(old_cuda(x), old_cuda(mask))
    assert_same(found.cpu(), expected)
    assert tritonsafe.repairs() == []


def test_flattening_no_rows():
    def flatten(x):
        return x.view(x.size(0), -1)

    assert repaired(flatten, torch.zeros(0, 2048, 1, 1), stock_says="0 elements").shape == (0, 2048)


@pytest.mark.parametrize("way", range(5))
def test_every_spelling_of_a_reshape(way):
    def flatten(x):
        if way < 2:
            return x.reshape((0, -1)) if way else x.view(size=[0, -1])
        if way == 2:
            return x.view(x.sum().long(), -1)
        return torch.reshape(x, (0, -1)) if way == 3 else torch.reshape(input=x, shape=(0, -1))

    assert repaired(flatten, torch.zeros(0, 2, 3), stock_says="0 elements").shape == (0, 6)


def test_history_beats_cancelling():
    @tritonsafe.guard
    def matrices(n):
        return X.repeat(n, 1).view(n, -1, 3)

    assert [matrices(n).shape for n in (2, 0)] == [(2, 3, 3), (0, 3, 3)]


def test_history_knows_what_cancelling_cannot():
    @tritonsafe.guard
    def corners(n):
        return torch.zeros(n * 3, 8).view(n, 3, -1)

    assert [corners(n).shape for n in (1, 0)] == [(1, 3, 8), (0, 3, 8)]


def test_one_line_that_serves_several_widths():
    flatten = tritonsafe.guard(lambda x: x.view(len(x), -1))
    shapes = [(2, 8, 2), (0, 5, 2), (3, 4, 1), (0, 7, 1)]
    assert [flatten(torch.zeros(shape)).shape[1] for shape in shapes] == [16, 10, 4, 7]


def test_two_reshapes_on_one_line_have_a_history_each():
    both = tritonsafe.guard(
        lambda n: (torch.zeros(n * 2).view(n, -1), torch.zeros(n * 5).view(n, -1))
    )
    both(1)
    assert [x.shape for x in both(0)] == [(0, 2), (0, 5)]


def test_a_history_that_varies_and_contradicts_cancelling():
    grouped = tritonsafe.guard(lambda n, k: torch.zeros(n * k, 3).view(n, -1, 3))
    grouped(2, 3), grouped(2, 5)
    with pytest.raises(RuntimeError, match="0 elements") as caught:
        grouped(0, 3)
    assert "it has varied on this line" in text_of(caught.value)


def test_a_minus_one_with_no_history_or_hint():
    text = still_raised(lambda: torch.zeros(0, 8).view(0, 3, -1))
    assert "the -1 cannot be known" in text and "if_empty=size" in text


@strict_clamp
def test_clamping_integers_to_a_float_bound():
    def clamp(x):
        return x.clamp_(0, torch.tensor(79.0))

    x = torch.tensor([-3, 40, 80])
    assert repaired(clamp, x, stock_says="can't be cast") is x
    assert_same(x, torch.tensor([0, 40, 79]))


@pytest.mark.parametrize("bound", [79.5, float("nan"), 1e30])
@strict_clamp
def test_a_bound_that_is_no_integer_has_no_right_answer(bound):
    assert "Round it" in still_raised(lambda: torch.tensor([80]).clamp_(max=torch.tensor(bound)))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ([(3, 512, 512), (3, 576, 576)], "a resize or a pad is missing"),
        ([(3, 9, 9), (1, 9, 9)], "grey"),
    ],
)
def test_stacking_images_that_differ(shapes, cause):
    text = still_raised(lambda: torch.stack([torch.zeros(shape) for shape in shapes]))
    assert cause in text and f"tensor 1 has shape {shapes[1]}" in text


def test_joining_or_reducing_nothing():
    assert "the labels did not load" in still_raised(lambda: torch.cat([]))
    assert "max of an empty axis of (0, 4)" in still_raised(lambda: torch.zeros(0, 4).max(0))
    assert "the labels did not load" in still_raised(lambda: torch.argmax(torch.zeros(0)))


def test_indexing_a_numpy_scalar():
    assert "probably overwritten" in still_raised(
        lambda a, i: a[i][i], np.arange(3)[1], np.array([0])
    )


def test_other_errors_are_untouched():
    assert "tritonsafe" not in still_raised(lambda i: X[i], 5)
    assert "tritonsafe" not in still_raised(lambda: X.view(2, -1))
    assert "tritonsafe" not in still_raised(lambda: X.view())
    assert "tritonsafe" not in still_raised(lambda: X.gather(0, ROWS))
    assert "tritonsafe" not in still_raised(lambda: X.gather(0, ROWS[None] + 9))
    assert "tritonsafe" not in still_raised(lambda: np.zeros((0, 2)).reshape(3, 2))


def test_on_repair_raise_keeps_the_stock_error(configure):
    configure(on_repair="raise")
    assert "TRITONSAFE_ON_REPAIR=raise stopped" in still_raised(
        lambda: torch.zeros(0, 2).view(0, -1)
    )


def test_a_long_run_of_empty_batches_is_suspicious(capsys):
    flatten = tritonsafe.guard(lambda n: torch.zeros(n, 2).view(n, -1))
    for n in [0] * 199 + [1] + [0] * 199:
        flatten(n)
    assert "labels may be faulty" not in capsys.readouterr().err
    flatten(0)
    assert "200 inputs in a row" in capsys.readouterr().err
