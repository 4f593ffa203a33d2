"""A sum of losses, of which only one has a graph at any time.

Each piece is differentiated as soon as it has been computed. The backward pass then only scales the
gradients, so it computes nothing again, and cannot run short where the forward pass did not.
"""

from __future__ import annotations

import collections
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor


class Piece(NamedTuple):
    #: The rows that it reads of each input.
    rows: Sequence[slice]
    #: Given those rows, its share of the loss.
    loss: Callable[..., Tensor]


def total(pieces: Iterable[Piece], inputs: Sequence[Tensor]) -> Tensor:
    """The work is in float32 at least, since a gradient scaler's factor is not yet known."""
    losses = []
    gradients = _Sums()
    for piece in pieces:
        parts = [x[rows].detach().to(_wide(x)) for x, rows in zip(inputs, piece.rows)]
        places = [
            (part.requires_grad_(), x, rows)
            for part, x, rows in zip(parts, inputs, piece.rows)
            if x.requires_grad and torch.is_grad_enabled()
        ]
        with torch.autocast(inputs[0].device.type, enabled=False):
            loss = piece.loss(*parts)
            if loss.requires_grad:
                _add_gradients(loss, places, gradients)
        losses.append(loss.detach())
        del loss
    value = torch.stack(losses).sum(0)
    if not gradients:
        return value
    return _Differentiated.apply((value, list(gradients.values())), *gradients)


def other_leaves(loss: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The weights that `loss` reaches other than through `inputs`, as a fork's may."""
    seen = {None, *(x.grad_fn for x in inputs)}
    pending: list[Any] = [loss.grad_fn]
    found = []
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable") and not any(node.variable is x for x in inputs):
                found.append(node.variable)
    return found


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


class _Sums(collections.UserDict):  # type: ignore[type-arg]
    """Each tensor's gradient so far."""

    def __missing__(self, x: Tensor) -> Tensor:
        self[x] = zeros = torch.zeros_like(x, dtype=_wide(x))
        return zeros


def _add_gradients(loss: Tensor, places: list[Any], gradients: _Sums) -> None:
    """A place is a leaf of the graph, with the tensor and the rows that it stands for."""
    others = other_leaves(loss, [leaf for leaf, _, _ in places])
    places = [*places, *((x, x, ...) for x in others)]
    # The way to another weight may be through a part of the model's graph.
    found = torch.autograd.grad(
        loss, [leaf for leaf, _, _ in places], retain_graph=bool(others), allow_unused=True
    )
    for (_, x, rows), gradient in zip(places, found):
        if gradient is not None:
            gradients[x][rows].add_(gradient)


class _Differentiated(torch.autograd.Function):
    """A value whose gradient for each input is already known."""

    @staticmethod
    def forward(ctx: Any, known: tuple[Tensor, list[Tensor]], *inputs: Tensor) -> Tensor:
        value, gradients = known
        ctx.save_for_backward(*gradients)
        return value

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "tritonsafe: a mask loss that ran in pieces has no second derivative"
            )
        return (None, *(gradient * scale for gradient in ctx.saved_tensors))
