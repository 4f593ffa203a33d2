"""Bit-for-bit comparison, independent of the product's own."""

import numpy as np
import torch


def _canonical(x):
    x = x.detach().cpu().resolve_conj().resolve_neg()
    if x.is_complex():
        x = torch.view_as_real(x)
    if not x.is_floating_point():
        return x
    x = x.double()  # exact, and keeps the sign of zero
    return torch.where(x.isnan(), torch.full_like(x, 0.123456789), x).view(torch.int64)


def assert_same(actual, expected, where="result"):
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), where
        facts = [(x.shape, x.dtype, x.device) for x in (actual, expected)]
        assert facts[0] == facts[1], f"{where}: {facts}"
        left, right = _canonical(actual).flatten(), _canonical(expected).flatten()
        if not torch.equal(left, right):
            at = (left != right).nonzero()[:5, 0] // (1 + actual.is_complex())
            shown = [x.flatten()[at].tolist() for x in (actual, expected)]
            raise AssertionError(f"{where} differs at {at.tolist()}: {shown[0]}, not {shown[1]}")
    elif isinstance(expected, np.ndarray):
        assert actual.dtype == expected.dtype and np.array_equal(actual, expected), where
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, (tuple, list)):
        assert len(actual) == len(expected), where
        for number, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, f"{where}[{number}]")
    else:
        assert actual == expected or (actual != actual and expected != expected), where


def assert_unchanged(stock, patched):
    """Two outcomes of a scenario's case that works in stock."""
    assert stock.error is None, stock.trace
    assert patched.error is None, patched.trace
    assert_same(patched.value, stock.value)
    assert patched.random == stock.random
    assert not patched.ran.starting_with("repaired")


def assert_same_gradients(ours, stock, *inputs):
    """Both are functions of `inputs`. Whole-number weights keep sums exact in any order."""
    results = []
    for function in (ours, stock):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        weights = (torch.arange(out.numel(), device=out.device) % 5 - 2).view(out.shape)
        results.append(torch.autograd.grad(out, leaves, weights.to(out.dtype), allow_unused=True))
    for x, *pair in zip(inputs, *results):
        assert_same(
            *(torch.zeros_like(x) if grad is None else grad + 0 for grad in pair), "gradient"
        )


def text_of(error):
    """An exception's message and notes, on any Python."""
    return "\n".join([str(error), *getattr(error, "__notes__", ())])
