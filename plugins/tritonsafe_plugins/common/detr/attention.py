"""Self-attention in pieces, in any code that spells it with torch's usual functions.

The product of queries and keys is not computed when it is asked for. Each step that follows is
noted, and all are run when the weights meet the values. The backward pass runs them again.

With dropout on the weights, other weights are dropped than in stock, but the same in both passes.
"""

from __future__ import annotations

from functools import partial, partialmethod
from types import FunctionType
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from tritonsafe.experimental import split_rows

#: A CPU takes a single head's product by another routine, which rounds differently.
_HEADS_AT_ONCE = 2

_PRODUCTS = torch.bmm, torch.matmul, Tensor.bmm, Tensor.matmul, Tensor.__matmul__


class _Piece(NamedTuple):
    """Some heads, which are numbered through the whole batch, and some of their queries."""

    heads: range
    queries: slice

    def of(self, x: Any, batch_shape: Sequence[int]) -> Any:
        """Its part of a mask or a number, which broadcasts to `(*batch_shape, queries, keys)`."""
        if not isinstance(x, Tensor):
            return x
        if x.dim() > 1 and x.size(-2) > 1:
            x = x[..., self.queries, :]
        if x.shape[:-2].numel() == 1:
            return x.reshape(x.shape[-2:])
        each = x.expand(*batch_shape, -1, -1)
        return torch.stack([each[np.unravel_index(head, batch_shape)] for head in self.heads])


def _attend_in_pieces(
    attend: Callable[..., Tensor], most: int, q: Tensor, k: Tensor, v: Tensor, *masks: Any
) -> Tensor:
    """Joins `attend(piece, q, k, v, *masks)` into `(..., queries, width)`.

    `attend` is given its own part of `q`, `k` and `v`, with one axis of heads, and `masks` whole.
    It must hold no tensor itself, since that would live until the backward pass.
    """
    by_heads = zip(*(x.flatten(0, -3).split(_HEADS_AT_ONCE) for x in (q, k, v)))
    results = []
    for number, (queries, keys, values) in enumerate(by_heads):
        first = number * _HEADS_AT_ONCE
        parts = []
        for rows in split_rows(q.size(-2), most):
            run = partial(attend, _Piece(range(first, first + len(queries)), rows))
            parts.append(
                checkpoint(run, queries[:, rows], keys, values, *masks, use_reentrant=False)
            )
        results.append(torch.cat(parts, 1))
    return torch.cat(results).view(*q.shape[:-1], -1)


def made(x: Any) -> Any:
    """With real tensors in the place of those that were put off."""
    if type(x) in (tuple, list):
        return type(x)(map(made, x))
    if type(x) is dict:
        return {key: made(value) for key, value in x.items()}
    return x.make() if isinstance(x, _PutOff) else x


class _PutOff:
    """A tensor that is computed only if it is used. It is no `Tensor`, so no misuse is silent."""

    def make(self) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(self.make(), name)

    def __getitem__(self, key: Any) -> Tensor:
        return self.make()[key]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*made(args), **made(kwargs or {}))


class _Mean(_PutOff):
    """`nn.MultiheadAttention` returns the weights' mean, and a decoder does not read it."""

    def __init__(self, weights: _PutOff, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.weights, self.args, self.kwargs = weights, args, kwargs

    def make(self) -> Tensor:
        return self.weights.make().mean(*self.args, **self.kwargs)


class _Step(NamedTuple):
    """`function(weights, *operands, **kwargs)`, which treats each query of each head on its own."""

    function: Callable[..., Tensor]
    operand_count: int
    kwargs: dict[str, Any]
    #: The weights' first axes, to which the operands broadcast.
    batch_shape: torch.Size


def _weigh(steps: Sequence[_Step], piece: _Piece, q: Tensor, k: Tensor, *operands: Any) -> Tensor:
    """`(heads, queries, keys)` weights. The first step is the product of `q` and `k`."""
    remaining = iter(operands)
    value: Any = q, k
    for step in steps:
        own = [piece.of(next(remaining), step.batch_shape) for _ in range(step.operand_count)]
        value = step.function(value, *own, **step.kwargs)
    return value


def _multiply(factors: tuple[Tensor, Tensor], mask: Tensor | None = None) -> Tensor:
    return torch.bmm(*factors) if mask is None else torch.baddbmm(mask, *factors)


class _Weights(_PutOff):
    """The product of `q`, `(..., queries, width)`, and `k`, `(..., width, keys)`, and its steps."""

    def __init__(
        self, q: Tensor, k: Tensor, shape: Sequence[int], steps: list[_Step], operands: list[Any]
    ) -> None:
        self.q, self.k, self.steps, self.operands = q, k, steps, operands
        self.shape, self.device = torch.Size(shape), q.device

    @classmethod
    def of_product(cls, q: Tensor, k: Tensor, *mask: Tensor) -> _Weights:
        product = _Step(_multiply, len(mask), {}, q.shape[:-2])
        return cls(q, k, (*q.shape[:-1], k.size(-1)), [product], [*mask])

    def make(self) -> Tensor:
        return self._of_first(self.shape[:-2].numel(), self.shape[-2]).view(self.shape)

    def _of_first(self, heads: int, queries: int) -> Tensor:
        q, k = (x.flatten(0, -3)[:heads] for x in (self.q, self.k))
        piece = _Piece(range(heads), slice(queries))
        return _weigh(self.steps, piece, q[:, :queries], k, *self.operands)

    @property
    def dtype(self) -> torch.dtype:
        with torch.no_grad():
            return self._of_first(heads=1, queries=1).dtype

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def view(self, *sizes: Any) -> Any:
        shape = torch.empty(self.shape, device="meta").view(*sizes).shape
        is_same = shape[-2:] == self.shape[-2:] and len(shape) > 2
        if not is_same:
            return self.make().view(shape)
        return _Weights(self.q, self.k, shape, self.steps, self.operands)

    def mean(self, *args: Any, **kwargs: Any) -> _Mean:
        return _Mean(self, args, kwargs)

    def then(self, function: Callable[..., Tensor], *operands: Any, **kwargs: Any) -> _Weights:
        steps = [*self.steps, _Step(function, len(operands), kwargs, self.shape[:-2])]
        return _Weights(self.q, self.k, self.shape, steps, [*self.operands, *operands])

    __add__, __mul__ = partialmethod(then, torch.add), partialmethod(then, torch.mul)
    __truediv__, to = partialmethod(then, torch.div), partialmethod(then, Tensor.to)

    def masked_fill(self, mask: Tensor, value: float | Tensor) -> _Weights:
        return self.then(Tensor.masked_fill, mask, value)

    def softmax(self, dim: int, **kwargs: Any) -> Any:
        if dim not in (-1, len(self.shape) - 1):
            return F.softmax(self.make(), dim, **kwargs)
        return self.then(F.softmax, -1, **kwargs)

    def __matmul__(self, values: Tensor) -> Any:
        return torch.matmul(self, values)  # type: ignore[arg-type]

    def times(self, values: Tensor, most: int) -> Tensor:
        """`self @ values`, for `(..., keys, width)`, with at most `most` queries in a piece."""
        if values.shape[:-2] != self.shape[:-2]:
            return self.make() @ values
        steps = self.steps

        def attend(piece: _Piece, q: Tensor, k: Tensor, v: Tensor, *operands: Any) -> Tensor:
            return torch.bmm(_weigh(steps, piece, q, k, *operands), v)

        result = _attend_in_pieces(attend, most, self.q, self.k, values, *self.operands)
        return result.view(*self.shape[:-1], -1)


class InPieces(TorchFunctionMode):
    """Within this, attention among `queries` takes two heads and `most` queries at a time."""

    def __init__(self, queries: int, most: int) -> None:
        super().__init__()
        self.queries, self.most = queries, most

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], _Weights):
            if function in _PRODUCTS and not kwargs:
                return args[0].times(made(args[1]), self.most)
            if function in (F.softmax, torch.softmax):
                return args[0].softmax(*args[1:], **kwargs)
            if function is F.dropout:
                return args[0].then(function, *args[1:], **kwargs)
        args, kwargs = made(args), made(kwargs)
        if function is F.multi_head_attention_forward:
            with self:
                return _opened(function)(*args, **kwargs)
        if function in (*_PRODUCTS, torch.baddbmm) and not kwargs and self._is_square(*args[-2:]):
            *mask, q, k = args
            return _Weights.of_product(q, k, *mask)
        if function is getattr(F, "scaled_dot_product_attention", None) and len(args) > 2:
            is_usual = args[0].dim() == 4 and args[0].shape[:3] == args[1].shape[:3]
            if is_usual and args[0].shape[2] == self.queries:
                return _fused(self.most, *args, **kwargs)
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


def _fused(
    most: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **kwargs: Any,
) -> Tensor:
    """`scaled_dot_product_attention` keeps its weights too, wherever torch has no kernel for it.

    `q`, `k`, `v` and the result are `(images, heads, queries, width)`.
    """
    batch_shape = q.shape[:2]

    def attend(piece: _Piece, q: Tensor, k: Tensor, v: Tensor, whole: Tensor | None) -> Tensor:
        mask = piece.of(whole, batch_shape)
        if mask is not None and mask.dim() == 3:
            mask = mask[None]
        arguments = q[None], k[None], v[None], mask, dropout_p, is_causal
        return F.scaled_dot_product_attention(*arguments, **kwargs)[0]

    # A causal mask goes by each query's place in the whole.
    return _attend_in_pieces(attend, q.size(2) if is_causal else most, q, k, v, attn_mask)
