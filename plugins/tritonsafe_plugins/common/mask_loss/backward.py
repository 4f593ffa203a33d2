"""Surviving a backward pass that runs out of memory, where the forward pass did not.

The stock code's graph is put behind one node, which runs it and can catch the error. The ops are
stock's own and run in its order, so the gradients have its bits.

A gradient that was made with `create_graph` leads back into stock's graph. A later pass through
both it and the loss must go through that graph once, as it would in stock. The node then runs no
pass of its own, and hands the loss's gradient to a relay at the top of stock's graph.

Such a pass is not rescued, and nor is the backward pass of a fork's loss that has weights of its
own. With torch 2.4 and older the node keeps stock's saved tensors until it ends, so a loss that
would only just have fitted may be rescued.
"""

from __future__ import annotations

import traceback
import weakref
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import ignoring, is_out_of_memory
from tritonsafe_plugins.common.mask_loss.pieces import other_leaves

#: Whether the running backward pass has `retain_graph`. Old torch does not say.
_keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)
#: Whether it will come to a node.
_will_run = getattr(torch._C, "_will_engine_execute_node", lambda _: False)


def watched(stock: Callable[..., Any], rescue: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """`stock(*inputs)`. If its backward pass fails, `rescue(error, *inputs)` takes its place."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return stock(*inputs)
    aliases = [x[...] for x in inputs]  # the inner pass ends at these, short of the inputs' hooks
    loss = stock(*aliases)
    if not (isinstance(loss, Tensor) and loss.requires_grad) or other_leaves(loss, aliases):
        return loss
    with ignoring(RuntimeError):  # torch.func allows neither such hooks nor such nodes
        graph = _Graph(loss, aliases, rescue)
        # As a saved value, `graph` is let go just when autograd would let go of stock's.
        with torch.autograd.graph.saved_tensors_hooks(graph.pack, _Graph.unpack):
            return _Watched.apply(graph, *inputs)
    return loss


class _Graph:
    def __init__(self, loss: Tensor, inputs: Sequence[Tensor], rescue: Callable[..., Any]) -> None:
        self.loss, self.inputs, self.rescue = loss, inputs, rescue
        # Made before `_Watched`, so that a pass which has both comes to that first.
        self.handover = _Handover()
        self.relay: Tensor | None = _Relay.apply(self.handover, loss)
        #: Whether a gradient has a graph, which then shares nodes with this one.
        self.is_shared = False

    def pack(self, _: Tensor) -> _Graph:
        return self

    def unpack(self) -> Tensor:
        return self.loss.detach()

    def gradients(self, scale: Tensor) -> list[Tensor | None]:
        if self.is_shared and self._is_in_this_pass():
            self.handover.scale = scale
            return [None] * len(self.inputs)
        try:
            return self._differentiate(scale)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            self.loss, self.relay = self.loss.detach(), None  # which frees what stock's graph holds
            with torch.enable_grad():
                self.loss = self.rescue(error, *self.inputs)
        return self._differentiate(scale)

    def _is_in_this_pass(self) -> bool:
        relay = self.relay
        return relay is not None and not self.handover.was_missed and _will_run(relay.grad_fn)

    def _differentiate(self, scale: Tensor) -> list[Tensor | None]:
        self.is_shared |= torch.is_grad_enabled()
        found = iter(
            torch.autograd.grad(
                self.loss,
                [x for x in self.inputs if x.requires_grad],
                scale,
                retain_graph=self.is_shared or _keeps_graph(),
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        gradients = [next(found) if x.requires_grad else None for x in self.inputs]
        if self.relay is None or not torch.is_grad_enabled():
            return gradients
        return [x if x is None else _Tied.apply(x, self.relay) for x in gradients]


class _Handover:
    """The loss's gradient, on its way from `_Watched` to `_Relay`."""

    scale: Tensor | None = None
    was_missed = False


class _Relay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handover: _Handover, loss: Tensor) -> Tensor:
        ctx.handover = handover
        return loss

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, Tensor | None]:
        scale, ctx.handover.scale = ctx.handover.scale, None
        ctx.handover.was_missed |= scale is None
        return None, scale


class _Tied(torch.autograd.Function):
    """A gradient, through which a later pass also reaches the relay."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, relay: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, found: Tensor) -> tuple[Tensor, None]:
        return found, None


class _Watched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Graph, *inputs: Tensor) -> Tensor:
        ctx.graph = weakref.ref(graph)
        ctx.save_for_backward(graph.unpack())
        return graph.unpack().clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # torch's own error, if the graph has been freed
        return (None, *ctx.graph().gradients(scale))
