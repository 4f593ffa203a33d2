"""Self-attention a few heads at a time, in any code that spells it with torch's usual functions.

The product of queries and keys is not computed when it is asked for. Each step that follows is
noted, and all are run when the weights meet the values. The backward pass runs them again.

With dropout on the weights, other weights are dropped than in stock, but the same in both passes.
"""

from __future__ import annotations

from functools import partialmethod
from types import FunctionType
from typing import Any, Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

#: Computes some heads, from the number of the first within the batch, and their parts of tensors.
Piece = Callable[..., Tensor]

#: A CPU takes a single head's product by another routine, which rounds differently.
_HEADS_AT_ONCE = 2

_PRODUCTS = torch.bmm, torch.matmul, Tensor.bmm, Tensor.matmul, Tensor.__matmul__


def _by_heads(piece: Piece, tensors: Sequence[Tensor]) -> Tensor:
    parts = enumerate(zip(*(x.flatten(0, -3).split(_HEADS_AT_ONCE) for x in tensors)))
    found = [checkpoint(piece, n * _HEADS_AT_ONCE, *x, use_reentrant=False) for n, x in parts]
    return torch.cat(found).view(*tensors[0].shape[:-1], -1)


def _part(x: Any, heads: Sequence[int], start: int, count: int) -> Any:
    """Of a mask or a number, which broadcasts to weights whose first axes are `heads`."""
    if not isinstance(x, Tensor) or x.shape[:-2].numel() == 1:
        return x.reshape(x.shape[-2:]) if isinstance(x, Tensor) else x
    each = x.expand(*heads, -1, -1)
    return torch.stack([each[np.unravel_index(start + n, heads)] for n in range(count)])


def made(x: Any) -> Any:
    """With real tensors in the place of those that were put off."""
    if type(x) in (tuple, list):
        return type(x)(map(made, x))
    if type(x) is dict:
        return {key: made(value) for key, value in x.items()}
    return x.make() if isinstance(x, _PutOff) else x


class _PutOff:
    """A tensor that is computed only if it is used. It is no `Tensor`, so no misuse is silent."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.make = make

    def __getattr__(self, name: str) -> Any:
        return getattr(self.make(), name)

    def __getitem__(self, key: Any) -> Tensor:
        return self.make()[key]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*made(args), **made(kwargs or {}))


class _Weights(_PutOff):
    def __init__(self, piece: Piece, factors: Sequence[Tensor], shape: Sequence[int]) -> None:
        """`factors` are the queries and the keys."""
        super().__init__(lambda: piece(0, *(x.flatten(0, -3) for x in factors)).view(shape))
        self.piece, self.factors = piece, factors
        self.shape, self.device = torch.Size(shape), factors[0].device

    @property
    def dtype(self) -> torch.dtype:
        with torch.no_grad():
            return self.piece(0, *(x.flatten(0, -3)[:1] for x in self.factors)).dtype

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def view(self, *sizes: Any) -> Any:
        shape = torch.empty(self.shape, device="meta").view(*sizes).shape
        is_same = shape[-2:] == self.shape[-2:] and len(shape) > 2
        return _Weights(self.piece, self.factors, shape) if is_same else self.make().view(shape)

    def mean(self, *args: Any, **kwargs: Any) -> _PutOff:
        """`nn.MultiheadAttention` returns this, and a decoder does not read it."""
        return _PutOff(lambda: self.make().mean(*args, **kwargs))

    def then(self, step: Callable[..., Tensor], *args: Any, **kwargs: Any) -> _Weights:
        """`step` must treat each head on its own."""

        def piece(start: int, queries: Tensor, keys: Tensor) -> Tensor:
            parts = (_part(x, self.shape[:-2], start, len(queries)) for x in args)
            return step(self.piece(start, queries, keys), *parts, **kwargs)

        return _Weights(piece, self.factors, self.shape)

    __add__, __mul__ = partialmethod(then, torch.add), partialmethod(then, torch.mul)
    __truediv__, to = partialmethod(then, torch.div), partialmethod(then, Tensor.to)
    masked_fill = partialmethod(then, Tensor.masked_fill)

    def softmax(self, dim: int, **kwargs: Any) -> Any:
        if dim not in (-1, len(self.shape) - 1):
            return F.softmax(self.make(), dim, **kwargs)
        return self.then(F.softmax, -1, **kwargs)

    def __matmul__(self, values: Tensor) -> Tensor:
        if values.shape[:-2] != self.shape[:-2]:
            return self.make() @ values

        def piece(start: int, own: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
            return torch.bmm(self.piece(start, queries, keys), own)

        return _by_heads(piece, [values, *self.factors])


class ByHeads(TorchFunctionMode):
    """Within this, attention among that many `queries` is run a few heads at a time."""

    def __init__(self, queries: int) -> None:
        super().__init__()
        self.queries = queries

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], _Weights):
            if function in _PRODUCTS and not kwargs:
                return args[0] @ made(args[1])
            if function in (F.softmax, torch.softmax):
                return args[0].softmax(*args[1:], **kwargs)
            if function is F.dropout:
                return args[0].then(function, *args[1:], **kwargs)
        args, kwargs = made(args), made(kwargs)
        if function is F.multi_head_attention_forward:
            with self:
                return _opened(function)(*args, **kwargs)
        if function in (*_PRODUCTS, torch.baddbmm) and not kwargs and self._is_square(*args[-2:]):
            return _product(*args[::-1])
        if function is getattr(F, "scaled_dot_product_attention", None) and len(args) > 2:
            is_usual = args[0].dim() == 4 and args[0].shape[:3] == args[1].shape[:3]
            if is_usual and args[0].shape[2] == self.queries:
                return _fused(*args, **kwargs)
        return function(*args, **kwargs)

    def _is_square(self, queries: Tensor, keys: Tensor) -> bool:
        heads, sides = queries.shape[:-2], (self.queries,) * 2
        return (
            bool(heads) and heads == keys.shape[:-2] and (queries.size(-2), keys.size(-1)) == sides
        )


def _opened(function: Any) -> Any:
    """A copy that runs its own body, where torch's would hand the call to the mode again."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, None, function.__defaults__)


def _product(keys: Tensor, queries: Tensor, mask: Tensor | None = None) -> _Weights:
    heads = queries.shape[:-2]

    def piece(start: int, *factors: Tensor) -> Tensor:
        if mask is None:
            return torch.bmm(*factors)
        return torch.baddbmm(_part(mask, heads, start, len(factors[0])), *factors)

    return _Weights(piece, (queries, keys), (*queries.shape[:-1], keys.shape[-1]))


def _fused(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """It keeps its weights too, wherever torch has no kernel for the call."""
    heads = q.shape[:2]

    def piece(start: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = _part(attn_mask, heads, start, len(q))
        mask = mask if mask is None or mask.dim() < 3 else mask[None]
        return F.scaled_dot_product_attention(q[None], k[None], v[None], mask, *args, **kwargs)[0]

    return _by_heads(piece, (q, k, v))
