"""Searching autograd's graphs."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor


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
