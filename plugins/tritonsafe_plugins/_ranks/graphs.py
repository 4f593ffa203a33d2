"""Whether another backward pass could still bring the gradients that are missing."""

from __future__ import annotations

import gc
from typing import Any, Collection

from torch import Tensor

from tritonsafe_kernels.errors import ignoring


def _hides_layers(node: Any) -> bool:
    """A reentrant checkpoint that has yet to run. Its parameters are not in the graph."""
    if "Checkpoint" in type(node).__name__:
        with ignoring(RuntimeError):  # they have been freed
            return node.saved_tensors is not None
    return False


def _grad_fn(x: Tensor) -> Any:
    """None also for a tensor that a collective's thread has freed since the heap was listed."""
    with ignoring(RuntimeError):
        return x.grad_fn
    return None


def may_feed(missing: Collection[Any], fed: Collection[Any], since: int) -> bool:
    """The first two are parameters' accumulators. `since` is autograd's count at the forward pass.

    A later pass starts from a tensor that is alive, or is made from one. It can reach no parameter
    that has had its gradient, or DDP would raise. Finding the tensors takes as long as a full
    garbage collection.
    """
    tensors = (x for x in gc.get_objects() if issubclass(type(x), Tensor))
    roots = [node for x in tensors if (node := _grad_fn(x)) and node._sequence_nr() >= since]
    parents: dict[Any, list[Any]] = {node: [] for node in roots}
    pending = list(parents)
    while pending:
        node = pending.pop()
        for child, _ in node.next_functions:
            if child is not None:
                pending += [child] * (child not in parents)
                parents.setdefault(child, []).append(node)

    def above(nodes: Collection[Any]) -> set[Any]:
        found, pending = set(), [node for node in nodes if node in parents]
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += parents[node]
        return found

    return any(map(_hides_layers, parents)) or bool((above(missing) - above(fed)) & set(roots))
