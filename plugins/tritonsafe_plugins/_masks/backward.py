"""Surviving a backward pass that runs out of memory, where the forward pass did not.

The stock code's graph is put behind one node, which runs it and can catch the error. The ops are
stock's own and run in its order, so the gradients have its bits.
"""

from __future__ import annotations

import traceback
import weakref
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from tritonsafe_plugins._masks.graphs import is_out_of_memory, other_leaves

#: Whether the running backward pass has `retain_graph`. Old torch does not say.
_keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def watched(stock: Callable[..., Any], rescue: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """`stock(*inputs)`. If its backward pass fails, `rescue(error, *inputs)` takes its place."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return stock(*inputs)
    aliases = [x[...] for x in inputs]  # the inner pass ends at these, short of the inputs' hooks
    loss = stock(*aliases)
    if not (isinstance(loss, Tensor) and loss.requires_grad) or other_leaves(loss, aliases):
        return loss
    graph = _Graph(loss, aliases, rescue)
    try:
        # As a saved value, `graph` is let go just when autograd would let go of stock's.
        with torch.autograd.graph.saved_tensors_hooks(graph.pack, _Graph.unpack):
            return _Watched.apply(graph, *inputs)
    except RuntimeError:  # torch.func allows neither such hooks nor such a node
        return loss


class _Graph:
    def __init__(self, loss: Tensor, inputs: Sequence[Tensor], rescue: Callable[..., Any]) -> None:
        self.loss, self.inputs, self.rescue = loss, inputs, rescue

    def pack(self, _: Tensor) -> _Graph:
        return self

    def unpack(self) -> Tensor:
        return self.loss.detach()

    def gradients(self, scale: Tensor) -> list[Tensor | None]:
        try:
            return self._differentiate(scale)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            self.loss = self.loss.detach()  # which frees what stock's graph holds
            with torch.enable_grad():
                self.loss = self.rescue(error, *self.inputs)
        return self._differentiate(scale)

    def _differentiate(self, scale: Tensor) -> list[Tensor | None]:
        found = iter(
            torch.autograd.grad(
                self.loss,
                [x for x in self.inputs if x.requires_grad],
                scale,
                retain_graph=_keeps_graph(),
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return [next(found) if x.requires_grad else None for x in self.inputs]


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
