import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import tritonsafe
from support import strategies
from support.compare import assert_same, assert_same_gradients


@st.composite
def batches(draw, device, first_axis_only, min_rank=0):
    shape, dtype = draw(strategies.shapes(min_rank, 3)), draw(strategies.dtypes)
    ragged = 1 if first_axis_only or draw(st.booleans()) else len(shape)
    sizes = st.sampled_from([0, 1, 3, 4, 8])
    return [
        draw(
            strategies.tensors(
                device, [draw(sizes) if a < ragged else n for a, n in enumerate(shape)], dtype
            )
        )
        for _ in range(draw(st.sampled_from([1, 2, 3, 9])))
    ]


@given(data=st.data(), padding=st.sampled_from([0, 1]), step=st.sampled_from([1, 1, 4]))
def test_stack_pads_and_unbinds(data, padding, step, backend, device):
    tensors = data.draw(batches(device, first_axis_only=False))
    shape = [max(sizes) for sizes in zip(*(x.shape for x in tensors))]
    shape[-2:] = [(size + step - 1) // step * step for size in shape[-2:]]
    expected = torch.full((len(tensors), *shape), padding, dtype=tensors[0].dtype, device=device)
    mask = torch.zeros_like(expected, dtype=torch.bool)
    for number, x in enumerate(tensors):
        corner = (number, *map(slice, x.shape))
        expected[corner], mask[corner] = x.resolve_conj(), True

    padded = tritonsafe.stack(
        tensors, padding_value=padding, size_divisibility=step, backend=backend
    )
    assert_same(padded.data, expected)
    assert_same(padded.mask, mask)
    assert_same(padded.unbind(), tensors)
    assert padded.sizes.tolist() == [list(x.shape) for x in tensors]
    assert padded.data.is_contiguous()


@given(data=st.data())
def test_pack_concatenates_and_unbinds(data, backend, device):
    tensors = data.draw(batches(device, first_axis_only=True, min_rank=1))
    packed = tritonsafe.pack(tensors, backend=backend)
    assert_same(packed.data, torch.cat([x.resolve_conj() for x in tensors]))
    assert_same(packed.unbind(), tensors)
    assert packed.batch_index.tolist() == [i for i, x in enumerate(tensors) for _ in range(len(x))]


@pytest.mark.parametrize("odd", [(3, 4), (2, 4), (5, 4), (3, 5), (0,)])
def test_one_odd_shape_anywhere_among_equal_ones(odd):
    for place in range(17):
        tensors = [torch.full(odd if n == place else (3, 4), n) for n in range(17)]
        padded = tritonsafe.stack(tensors)
        assert_same(padded.unbind(), [x if len(x) else x.view(0, 4) for x in tensors])


@pytest.mark.parametrize("count", [204, 205, 700])
def test_hundreds_of_box_lists(count):
    tensors = [torch.rand((40 - n) % 41, 4) for n in range(count)]
    assert_same(tritonsafe.stack(tensors, padding_value=-1).data, pad_sequence(tensors, True, -1))


@pytest.mark.parametrize("widths", [(160, 200), (161, 200), (161, 199)])
def test_images_of_many_blocks(widths, backend, device):
    images = [
        strategies.filled([3, 120 + i, w], torch.uint8, i).to(device) for i, w in enumerate(widths)
    ]
    padded = tritonsafe.stack(images, padding_value=114, backend=backend)
    assert_same(padded.unbind(), images)
    assert (padded.data[~padded.mask] == 114).all()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float32, -0.0),
        (torch.half, float("nan")),
        (torch.complex128, 1 - 2j),
        (torch.int64, 2**62 + 1),
    ],
)
@pytest.mark.parametrize("count", [1, 20])
def test_padding_keeps_its_bits(dtype, value, count, backend, device):
    x = torch.ones(3, dtype=dtype, device=device)
    data = tritonsafe.stack([x[:1]] + [x] * count, padding_value=value, backend=backend).data
    assert_same(data[0, 1:], torch.tensor([value] * 2, dtype=dtype, device=device))


@pytest.mark.parametrize("copies", [1, 10])
def test_gradients(copies, backend, device):
    tensors = [torch.ones(rows, 4, device=device) for rows in (2, 0, 5) * copies]
    stack = lambda *xs: tritonsafe.stack(xs, backend=backend).data  # noqa: E731
    assert_same_gradients(stack, lambda *xs: pad_sequence(list(xs), batch_first=True), *tensors)
    assert_same_gradients(
        lambda *xs: tritonsafe.pack(xs, backend=backend).data, lambda *xs: torch.cat(xs), *tensors
    )


def test_a_bare_empty_tensor_has_no_rows_and_no_say(backend, device):
    tensors = [torch.tensor([]), torch.ones(63, 4, dtype=torch.int64, device=device)]
    for joined in (
        tritonsafe.stack(tensors, backend=backend),
        tritonsafe.pack(tensors, backend=backend),
    ):
        assert_same(joined.unbind(), [tensors[1][:0], tensors[1]])


def test_dtypes_are_promoted_as_torch_does():
    tensors = [torch.ones(1, dtype=torch.int64), torch.full((1,), 0.5)]
    assert_same(tritonsafe.stack(tensors).data, torch.stack(tensors))


@pytest.mark.parametrize("rows", [2, 3000])
def test_the_padding_has_the_promoted_dtype_in_either_order(rows):
    tensors = [torch.ones(1, 4, dtype=torch.bfloat16), torch.ones(rows, 4)]
    for order in (tensors, tensors[::-1]):
        assert tritonsafe.stack(order, padding_value=257).data.max() == 257


X = torch.zeros(2, 4, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("op", "tensors", "options", "error", "message"),
    [
        ("stack", [], {}, ValueError, "tensors must hold at least one tensor"),
        ("stack", X, {}, TypeError, "tensors must be a list or tuple, got Tensor"),
        ("stack", [X, None], {}, TypeError, r"tensors\[1\] must be a tensor"),
        ("stack", [X, X[0]], {}, ValueError, r"tensors\[1\] has shape \(4,\)"),
        ("stack", [X.to("meta"), X], {}, ValueError, "share a device"),
        (
            "stack",
            [X],
            {"padding_value": -1},
            ValueError,
            "padding_value must be a value of torch.uint8",
        ),
        (
            "stack",
            [X],
            {"padding_value": 0.5},
            ValueError,
            "padding_value must be a value of torch.uint8",
        ),
        ("stack", [X], {"padding_value": "0"}, TypeError, "padding_value must be a number"),
        (
            "stack",
            [X],
            {"size_divisibility": 0},
            ValueError,
            "size_divisibility must be at least 1",
        ),
        ("pack", [X, X[:, :3]], {}, ValueError, r"first axis only.*\(2, 3\)"),
        ("pack", [X, X[0]], {}, ValueError, r"tensors\[1\] has shape \(4,\)"),
        ("pack", [X[0, 0]], {}, ValueError, "at least one axis"),
    ],
)
def test_bad_arguments(op, tensors, options, error, message):
    with pytest.raises(error, match=message):
        getattr(tritonsafe, op)(tensors, **options)


def test_a_result_too_large_to_allocate():
    wide = torch.zeros(1, 1).expand(1, 2**24)
    with pytest.raises(RuntimeError, match="cannot allocate the result"):
        tritonsafe.stack([wide, wide.t()])
