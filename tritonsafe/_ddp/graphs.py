"""What a backward pass would reach. An ordinary step never asks."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from tritonsafe._code import callers
from tritonsafe._data import fields
from tritonsafe._dispatch.backward import nodes
from tritonsafe_kernels.errors import ignoring


def leaves(roots: Sequence[Any]) -> Iterator[int]:
    """The `id` of each tensor that would get a gradient."""
    yield from map(id, roots)
    yield from (id(x.variable) for x in nodes(roots) if type(x).__name__ == "AccumulateGrad")


def functions(roots: Sequence[Any]) -> set[str]:
    """The names of the nodes written in Python. One may run its own pass, as a checkpoint does."""
    return {type(x).__name__ for x in nodes(roots) if isinstance(x, BackwardCFunction)}


def results_in_callers(since: int) -> list[Tensor]:
    """The tensors in the callers' variables that autograd has made since its count was `since`."""
    values = [x for frame in callers.callers() for x in callers.variables_of(frame).values()]
    found = {}
    for field in (field for value in values for field in fields.fields_of(value)):
        if issubclass(type(field.value), Tensor):
            # A view that was taken under `no_grad` may refuse to give its node.
            with fields.unobserved(), ignoring(RuntimeError):
                if (node := field.value.grad_fn) and node._sequence_nr() >= since:
                    found[id(field.value)] = field.value
    return list(found.values())
