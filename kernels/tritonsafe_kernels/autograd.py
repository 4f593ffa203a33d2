"""Gradients for ops that only move values."""

from __future__ import annotations

from typing import Any, Callable, Optional, Sequence, cast

import torch
from torch import Tensor

Backward = Callable[..., Sequence[Optional[Tensor]]]


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[[], Tensor],
        backward: Backward,
        saved: Sequence[Tensor],
        *inputs: Tensor,
    ) -> Tensor:
        result = forward()
        if result is inputs[0]:
            ctx.mark_dirty(result)
        ctx.rule = backward
        ctx.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return (None, None, None, *ctx.rule(*grads, *ctx.saved_tensors))


def differentiable(
    forward: Callable[[], Tensor],
    backward: Backward,
    inputs: Sequence[Tensor],
    saved: Sequence[Tensor] = (),
    in_place: bool = False,
) -> Tensor:
    """Run `forward`, which autograd cannot see into.

    `backward(grad, *saved)` gives one gradient per input. It is made of torch ops, so it can be
    differentiated again. An in-place op always goes through autograd, which advances the version
    counter of `inputs[0]`.
    """
    if in_place or (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return cast(Tensor, _Move.apply(forward, backward, saved, *inputs))
    return forward()
