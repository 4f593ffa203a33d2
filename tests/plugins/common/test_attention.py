"""Attention in pieces, in each spelling. tests/plugins/detr has the real decoders."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.skipif(torch.__version__ < "2.1", reason="needs torch 2.1")

IMAGES, HEADS, QUERIES, WIDTH = 2, 3, 23, 4


def module(q, k, v, mask):
    torch.manual_seed(0)
    layer = torch.nn.MultiheadAttention(HEADS * WIDTH, HEADS, batch_first=True).double()
    q, k, v = (x.transpose(1, 2).flatten(2) for x in (q, k, v))
    return layer(q, k, v, attn_mask=mask[0, 0] > 1)[0]


def by_hand(q, k, v, mask):
    weights = (q @ k.transpose(2, 3) / 2 + mask).masked_fill(mask[0, 0, 0] > 1, -9)
    weights = weights.masked_fill(mask=mask < -1, value=-5)
    return F.softmax(weights, dim=-1).to(v.dtype) @ v


def reshaped(q, k, v, mask):
    weights = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2))
    weights = weights.view(IMAGES, HEADS, QUERIES, QUERIES) + mask[:, :, :1]
    return torch.bmm(weights.view(-1, QUERIES, QUERIES).softmax(-1), v.flatten(0, 1))


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)


def causal(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def inputs():
    torch.manual_seed(1)
    qkv = [torch.randn(IMAGES, HEADS, QUERIES, WIDTH).double().requires_grad_() for _ in range(3)]
    return *qkv, torch.randn(IMAGES, 1, QUERIES, QUERIES).double()


def in_pieces(spelling, most):
    from tritonsafe_plugins.common.detr import attention

    def run(*tensors):
        with attention.InPieces(QUERIES, most):
            return attention.made(spelling(*tensors))

    return run


@pytest.mark.parametrize("most", [1, 5, QUERIES])
@pytest.mark.parametrize("spelling", [module, by_hand, reshaped, fused, causal])
def test_the_result_and_its_gradients(spelling, most, monkeypatch):
    from tritonsafe_plugins.common.detr import attention

    lengths = []

    def noting(function, q, *others, **options):
        lengths.append(q.size(1))
        return checkpoint(function, q, *others, **options)

    monkeypatch.setattr(attention, "checkpoint", noting)
    results = []
    for function in (spelling, in_pieces(spelling, most)):
        tensors = inputs()
        result = function(*tensors)
        results.append([result, *torch.autograd.grad(result.sin().sum(), tensors[:3])])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)
    assert max(lengths) == (QUERIES if spelling is causal else most)
    assert sum(lengths) == QUERIES * IMAGES * HEADS // 2


def test_a_layers_own_mask_is_not_kept_until_the_backward_pass():
    masks = []

    def layer(q, k, v, mask):
        own = mask * 2
        masks.append(weakref.ref(own))
        return by_hand(q, k, v, own)

    result = checkpoint(in_pieces(layer, 5), *inputs(), use_reentrant=False)
    gc.collect()
    assert result.requires_grad and [mask() for mask in masks] == [None]
