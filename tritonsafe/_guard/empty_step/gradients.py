"""Stopping a backward pass that would leave a gradient which is not finite."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any, Iterable

from torch import Tensor

from tritonsafe._dispatch.modes import is_capturing
from tritonsafe._guard.empty_step import watch


def noting_the_scaler(stock: FunctionType, args: Any, kwargs: Any) -> Any:
    """For `GradScaler.scale`."""
    if (current := watch.current) and args[0].is_enabled():
        current.has_scaler = True
    return stock(*args, **kwargs)


def checked_grad(stock: FunctionType, args: Any, kwargs: Any) -> Any:
    """For `torch.autograd.grad`."""
    current, gradients = watch.current, stock(*args, **kwargs)
    if current is not None and not is_capturing():
        watch.note_backward_pass()
        for gradient in () if current.has_scaler else _tensors_in(gradients):
            current.require_finite("a gradient", gradient)
    return gradients


def checked_backward(stock: FunctionType, args: Any, kwargs: Any) -> Any:
    """For `torch.autograd.backward`.

    A finite loss can still have such a gradient. That is seen before it is written or sent to
    other ranks, and those that were written before it are then taken back.
    """
    current = watch.current
    if current is None or is_capturing():
        return stock(*args, **kwargs)
    outputs, given_gradients = (_tensors_in(arg) for arg in args[:2])
    leaves = [] if current.has_scaler else _leaves(outputs)
    before = [None if leaf.grad is None else leaf.grad.clone() for leaf in leaves]
    check = functools.partial(current.require_finite, "a gradient")
    hooks = [leaf.register_hook(check) for leaf in leaves]
    try:
        for loss in () if given_gradients else outputs:
            current.require_finite("the loss", loss)
        return stock(*args, **kwargs)
    except Exception:
        for leaf, old in zip(leaves, before) if current.has_stopped else ():
            leaf.grad = old if old is None or leaf.grad is None else leaf.grad.detach().copy_(old)
        raise
    finally:
        for hook in hooks:
            hook.remove()
        watch.stop_zeroing_means()
        watch.note_backward_pass()


def _tensors_in(value: Any) -> list[Tensor]:
    items = value.values() if isinstance(value, dict) else value
    items = items if isinstance(value, (list, tuple, dict)) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def _leaves(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The tensors whose `grad` a backward pass from `outputs` would write."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen, leaves = {None}, []
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad" and node.variable.requires_grad:
                leaves.append(node.variable)
    return leaves
