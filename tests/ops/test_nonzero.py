from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonsafe
from support import strategies
from support.compare import assert_same, assert_same_gradients
from tritonsafe_kernels import memory
from tritonsafe_kernels.nonzero import fallback, sparse


def stock_nonzero(x, **kwargs):
    return torch.nonzero(x.resolve_conj() != 0, **kwargs)  # old torch lacks some dtypes


@given(data=st.data(), as_tuple=st.booleans())
def test_nonzero_equals_torch(data, as_tuple, backend, device):
    x = data.draw(strategies.tensors(device))
    found = tritonsafe.nonzero(x, as_tuple=as_tuple, backend=backend)
    assert_same(found, stock_nonzero(x, as_tuple=as_tuple))


@given(data=st.data())
def test_masked_select_equals_torch(data, backend, device):
    x = data.draw(strategies.tensors(device))
    shape = [size if data.draw(st.booleans()) else 1 for size in x.shape][
        data.draw(st.integers(0, 1)) :
    ]
    mask = data.draw(strategies.tensors(device, shape, torch.bool))
    assert_same(tritonsafe.masked_select(x, mask, backend=backend), torch.masked_select(x, mask))


@given(data=st.data(), scratch=st.sampled_from([200, 1000, 5000]))
def test_the_fallback_in_pieces(data, scratch, device):
    x = data.draw(strategies.tensors(device, data.draw(strategies.shapes(1, 3))))
    mask = data.draw(strategies.tensors(device, x.shape, torch.bool))
    assert_same(fallback.nonzero(x, scratch), stock_nonzero(x))
    assert_same(fallback.masked_select(x, mask, scratch), torch.masked_select(x, mask))


@given(
    shape=st.lists(st.sampled_from([1, 7, 64, 257]), min_size=1, max_size=2),
    seed=strategies.seeds,
    density=st.sampled_from([0, 0.001, 0.5]),
)
def test_the_sparse_path(shape, seed, density):
    x = strategies.filled(shape, torch.bool, seed, density)
    assert_same(sparse.nonzero(x, 2**14), torch.nonzero(x))
    values = strategies.filled(shape[::-1], torch.float32, seed).t()
    assert_same(sparse.masked_select(values, x, 2**14), torch.masked_select(values, x))


def test_a_sparse_search_leaves_its_input_and_result_resizable():
    mask = strategies.filled([600, 600], torch.bool, 0, 1e-4).clone()
    for x in (tritonsafe.nonzero(mask), mask):
        assert x.resize_(10**6).shape == (10**6,)


def test_a_sparse_selection_has_torchs_gradient():
    mask = strategies.filled([600, 600], torch.bool, 0, 1e-4)
    before = tritonsafe.status()["ops"]["masked_select"][1]
    assert_same_gradients(
        lambda x: tritonsafe.masked_select(x, mask),
        lambda x: torch.masked_select(x, mask),
        torch.rand(600, 600),
    )
    after = tritonsafe.status()["ops"]["masked_select"][1]
    assert after["name"] == "sparse" and after["calls"] > before["calls"]


@pytest.mark.parametrize("size", [2047, 2048, 2049, 3 * 2048 + 17])
@pytest.mark.parametrize("density", [0, 0.0005, 1])
def test_at_the_edges_of_blocks(size, density, backend, device):
    x = strategies.filled([size], torch.bool, 0, density).to(device)
    x[-1] = density > 0
    assert_same(tritonsafe.nonzero(x, backend=backend), torch.nonzero(x))


@pytest.mark.needs("triton")
def test_the_kernel_with_no_room_for_its_bits(device):
    from tritonsafe_kernels.nonzero import kernel

    x = strategies.filled([70, 70], torch.float32, 0).to(device)
    assert_same(kernel.nonzero(x, scratch=0), torch.nonzero(x))


@pytest.mark.parametrize("density", [1e-5, 0.3])
def test_strides_are_torchs(density, backend, device):
    x = strategies.filled([3, 300, 300], torch.bool, 0, density).to(device)
    x[0, 0, :2] = True
    found, expected = tritonsafe.nonzero(x, backend=backend), torch.nonzero(x)
    assert_same(found, expected)
    assert found.stride() == expected.stride()


def test_masked_select_has_torchs_gradient(backend, device):
    x, mask = torch.ones(9, 1, device=device), strategies.filled([9, 40], torch.bool, 0).to(device)
    stock = lambda x: torch.masked_select(x, mask)  # noqa: E731
    assert_same_gradients(lambda x: tritonsafe.masked_select(x, mask, backend=backend), stock, x)
    assert_same_gradients(lambda x: fallback.masked_select(x.expand(9, 40), mask, 500), stock, x)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1024 * 1024 - 1, 1024 * 1024 + 1], ids=["just under", "over"])
def test_around_int_max_torch_is_only_given_pieces(length, configure):
    """A masks x pixels tensor, strided so that the sparse path is not taken."""
    configure(scratch_mb=10**6)
    row = torch.zeros(length, dtype=torch.bool)
    row[[0, -1]] = True
    stock, sizes = torch.nonzero, []
    with mock.patch.object(torch, "nonzero", lambda x: sizes.append(x.numel()) or stock(x)):
        found = tritonsafe.nonzero(row.expand(2048, length))
    assert_same(found, torch.cartesian_prod(torch.arange(2048), torch.tensor([0, length - 1])))
    assert max(sizes) <= 2**27


@pytest.mark.slow
def test_a_contiguous_mask_past_int_max():
    masks = torch.zeros(2049, 1024, 1024, dtype=torch.bool)
    hits = torch.tensor([[0, 0, 5], [2047, 1023, 1023], [2048, 0, 0], [2048, 1023, 1023]])
    masks[tuple(hits.t())] = True
    assert_same(tritonsafe.nonzero(masks), hits)


def test_a_result_too_large_to_allocate_fails_before_the_search(backend, device):
    everything = torch.ones(1, 1, dtype=torch.bool, device=device).expand(2**24, 2**24)
    with pytest.raises(
        RuntimeError, match=r"cannot allocate the result: shape .* takes [\d,.]+ GiB"
    ):
        tritonsafe.nonzero(everything, backend=backend)


def test_only_a_lack_of_memory_is_reported_as_one():
    for shape, is_too_large in (((-1,), False), ((2**50,), True), ((2**40, 2**40), True)):
        with pytest.raises(RuntimeError) as caught:
            memory.allocate(shape, torch.int64, torch.device("cpu"))
        assert memory.is_out_of_memory(caught.value) == is_too_large


def test_imaginary_values_count_in_pieces_too():
    x = torch.tensor([1j, 0, 2, complex(0, float("nan"))] * 20)
    assert fallback.nonzero(x, 200)[:, 0].tolist() == [n for n in range(80) if n % 4 != 1]


def test_bad_arguments():
    x = torch.zeros(3)
    with pytest.raises(TypeError, match="x must be a tensor, got list"):
        tritonsafe.nonzero([1])
    with pytest.raises(TypeError, match=r"mask must have dtype torch\.bool, got torch\.float32"):
        tritonsafe.masked_select(x, x)
    with pytest.raises(
        ValueError, match=r"mask must broadcast with x, got shapes \(2,\) and \(3,\)"
    ):
        tritonsafe.masked_select(x, x[:2] > 0)
