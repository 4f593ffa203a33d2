from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonsafe
from support import features, strategies
from support.compare import assert_same, assert_same_gradients
from tritonsafe._ops import index as index_module


@pytest.fixture(autouse=True)
def _no_shortcut(request):
    """Small CPU input would go straight to torch, and test nothing."""
    limit = index_module._SMALL if "shortcut" in request.node.name else 0
    with mock.patch.object(index_module, "_SMALL", limit):
        yield


@st.composite
def keys(draw, x):
    """A key with no repeated element. Its index tensors all have one length, or are one mask."""
    items, axis, count = [], 0, draw(st.integers(0, min(x.shape)))
    use_mask, masked, dots = draw(st.booleans()), False, False
    while axis < x.dim() and draw(st.integers(0, 5)):
        size = x.shape[axis]
        kind = draw(st.sampled_from(["tensor", "tensor", "int", "slice", "none", "dots"]))
        if kind == "tensor" and use_mask and not masked:
            rank, masked = draw(st.integers(1, x.dim() - axis)), True
            items.append(
                draw(strategies.tensors(x.device, x.shape[axis : axis + rank], torch.bool))
            )
            axis += rank - 1
            if rank > 1 and features.TORCH < (2, 1):
                break  # older torch miscounts the axes after such a mask
        elif kind == "tensor" and not use_mask:
            chosen = [
                i - size * draw(st.booleans()) for i in draw(st.permutations(range(size)))[:count]
            ]
            as_tensor = torch.tensor(chosen, dtype=torch.int64)
            items.append(
                draw(
                    st.sampled_from([as_tensor, as_tensor.to(x.device), chosen, as_tensor.numpy()])
                )
            )
        elif kind == "int":
            items.append(draw(st.sampled_from([size - 1, -size, torch.tensor(0)])))
        elif kind == "none":
            items.append(None)
            continue
        elif kind == "dots" and not dots:
            items.append(...)
            axis, dots = max(axis, x.dim() - 1), True
            items.append(draw(st.sampled_from([slice(None), 0])))
        else:
            items.append(draw(st.sampled_from([slice(None), slice(1, None), slice(None, None, 2)])))
        axis += 1
    return tuple(items)


@given(data=st.data())
def test_index_equals_torch(data, backend, device):
    x = data.draw(strategies.tensors(device, data.draw(strategies.shapes(1, 4, 1))))
    key = data.draw(keys(x))
    assert_same(tritonsafe.index(x, key, backend=backend), x[key])


@given(data=st.data())
def test_index_put_equals_torch(data, backend, device):
    x = data.draw(strategies.tensors(device, data.draw(strategies.shapes(1, 4, 1)), writable=True))
    key, expected = data.draw(keys(x)), x.clone()
    shape = x[key].shape[data.draw(st.integers(0, 2)) :]
    value = data.draw(st.just(1) | strategies.tensors(device, shape, x.dtype))
    expected[key] = value.resolve_conj().clone() if isinstance(value, torch.Tensor) else value
    assert tritonsafe.index_put_(x, key, value, backend=backend) is x
    assert_same(x, expected)


@given(data=st.data())
def test_gather_and_index_select_equal_torch(data, backend, device):
    x = data.draw(strategies.tensors(device, data.draw(strategies.shapes(0, 3, 1))))
    dim = data.draw(st.integers(-max(x.dim(), 1), max(x.dim(), 1) - 1))
    shape = [data.draw(st.integers(1, size)) for size in x.shape]
    size = x.shape[dim] if x.dim() else 1
    if shape:
        shape[dim] = data.draw(st.sampled_from([0, 1, 20]))
    index = data.draw(strategies.tensors(device, shape, torch.int64)) % size
    assert_same(
        tritonsafe.gather(x, dim, index, device=device, backend=backend), x.gather(dim, index)
    )
    rows = index.flatten()
    found = tritonsafe.index_select(x, dim, rows.int(), device=device, backend=backend)
    assert_same(found, x.index_select(dim, rows))


@pytest.mark.parametrize(
    "key",
    [
        True,
        torch.tensor(False),
        (0, torch.tensor([[0], [2]]), torch.tensor([1, 3])),
        (torch.tensor([1, 0]), slice(None), torch.tensor([3, 3])),
        [0, 1, 1],
        np.array([True, False]),
        (..., torch.tensor([], dtype=torch.int64)),
    ],
    ids=str,
)
def test_unusual_keys(key, backend, device):
    x = torch.arange(24.0, device=device).view(2, 3, 4)
    assert_same(tritonsafe.index(x, key, backend=backend), x[key])


def test_gradients(backend, device):
    x, rows = (
        torch.arange(24.0, device=device).view(6, 4),
        torch.tensor([5, 0, 5, 2], device=device),
    )
    spread, options = rows[:, None].expand(4, 3), {"backend": backend}
    assert_same_gradients(
        lambda x: tritonsafe.index(x, (rows, slice(1, 3)), **options), lambda x: x[rows, 1:3], x
    )
    assert_same_gradients(
        lambda x: tritonsafe.index(x.t(), (..., rows), **options), lambda x: x.t()[..., rows], x
    )
    options["device"] = device
    assert_same_gradients(
        lambda x: tritonsafe.gather(x, 0, spread, **options), lambda x: x.gather(0, spread), x
    )
    assert_same_gradients(
        lambda x: tritonsafe.index_select(x, 0, rows, **options), lambda x: x[rows], x
    )

    def stock(x, value):
        x = x * 1
        x[rows[1:], 1:] = value
        return x

    def ours(x, value):
        return tritonsafe.index_put_(x * 1, (rows[1:], slice(1, None)), value, backend=backend)

    assert_same_gradients(ours, stock, x, torch.ones(3, device=device))


def test_index_put_is_seen_by_autograd(backend, device):
    leaf, rows = torch.ones(3, device=device, requires_grad=True), torch.tensor([0, 1])
    with pytest.raises(RuntimeError, match="leaf Variable"):
        tritonsafe.index_put_(leaf, rows, 5.0, backend=backend)
    assert leaf.tolist() == [1, 1, 1]
    saved = torch.ones(3, device=device)
    product = leaf * saved
    tritonsafe.index_put_(saved, rows, 5.0, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_index_put_from_its_own_memory(backend, device):
    x = torch.arange(2000.0, device=device)
    tritonsafe.index_put_(x, torch.arange(1999, 0, -1), x[:-1], backend=backend)
    assert x.tolist() == [0, *range(1998, -1, -1)]


@pytest.mark.parametrize("stray", [3, -4, 2**40])
@pytest.mark.parametrize("how_to_run", ["shortcut", "registry"])
def test_an_index_out_of_range(stray, how_to_run, backend, device):
    x, index = torch.zeros(3, device=device), torch.tensor([0, stray], device=device)
    for op in (tritonsafe.gather, tritonsafe.index_select):
        op(x, 0, index * 0, backend=backend)  # or the first-use check would find the fault first
    for call in (
        lambda: tritonsafe.index(x, index, backend=backend),
        lambda: tritonsafe.index_put_(x, index, 1.0, backend=backend),
        lambda: tritonsafe.gather(x, 0, index, backend=backend),
        lambda: tritonsafe.index_select(x, 0, index, backend=backend),
    ):
        with pytest.raises(
            IndexError, match=f"index {stray} is out of bounds for dimension 0 with size 3"
        ):
            call()
    assert x.tolist() == [0, 0, 0]  # nothing is half written, and the device still works


@pytest.mark.needs("second_device", "second_device_allocator")
@pytest.mark.parametrize("how_to_run", ["shortcut", "registry"])
def test_across_devices(how_to_run):
    from support.second_device import move

    x, rows = torch.arange(12.0).view(3, 4), torch.tensor([2, 0])
    mask, spread = torch.tensor([True, False, True, True]), rows[None]
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        x[move(rows)]
    assert_same(tritonsafe.index(x, move(rows)), x[rows])
    assert_same(tritonsafe.index(x, (slice(None), move(mask))), x[:, mask])
    assert_same(tritonsafe.index(x, (move(rows), [1, 3])), x[rows, [1, 3]])
    assert_same(tritonsafe.masked_select(x, move(mask)), x.masked_select(mask))
    assert_same(tritonsafe.gather(x, 0, move(spread)), x.gather(0, spread))
    assert_same(tritonsafe.index_select(x, 0, move(rows)), x[rows])
    there = move(x)
    assert_same(tritonsafe.index_select(there, 0, rows, device="cpu"), x[rows])
    assert tritonsafe.gather(x, 0, spread, device=there.device).device == there.device
    tritonsafe.index_put_(x, (0, move(mask)), move(torch.tensor([7.0, 8, 9])))
    assert x[0].tolist() == [7, 1, 8, 9]


X = torch.zeros(3, 4)
ROWS = torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("op", "arguments", "error", "message"),
    [
        ("index", ([1], 0), TypeError, "x must be a tensor"),
        ("index", (X, ROWS.float()), IndexError, "key must hold integer or bool tensors"),
        ("index", (X, ROWS > 0), IndexError, r"shape of the mask \[2\] does not match"),
        ("index", (X, (ROWS, ROWS, ROWS)), IndexError, "too many indices"),
        ("index", (X, (ROWS, [0, 1, 2])), IndexError, "cannot be broadcast together"),
        ("index_put_", (X, ROWS, torch.ones(3)), ValueError, r"value must broadcast to \(2, 4\)"),
        ("index_put_", (X, ROWS, torch.ones(4).long()), TypeError, "value must have x's dtype"),
        ("gather", (X, 2, ROWS), IndexError, "dim must be from -2 to 1, got 2"),
        ("gather", (X, 0, ROWS), ValueError, "index must have x's rank"),
        ("gather", (X, 0, X), TypeError, "index must have dtype torch.int64 or torch.int32"),
        ("index_select", (X, 0, ROWS[None].repeat(2, 1)), ValueError, "index must have one axis"),
        ("index_select", (X, 0, [0]), TypeError, "index must be a tensor"),
    ],
)
def test_bad_arguments(op, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(tritonsafe, op)(*arguments)
