"""Telling whether a job's weights, and their gradients, are still finite."""

from __future__ import annotations

import weakref
from typing import Any, Hashable, Iterator

import torch

#: No more steps than this are waited for, until an optimiser has stepped or gradients are finite.
MOST_STEPS = 100


def _is_finite(tensor: torch.Tensor) -> bool:
    try:
        local = getattr(tensor, "_local_tensor", tensor).detach()  # a DTensor would ask the ranks
        return bool((local._values() if local.is_sparse else local).isfinite().all())
    except (NotImplementedError, ValueError):  # a lazy parameter, or a kind with no such op
        return True


class Weights:
    """The weights of the job's optimisers, and of the first module that it calls in each step."""

    def __init__(self) -> None:
        self._owners: weakref.WeakSet[torch.nn.Module | torch.optim.Optimizer] = weakref.WeakSet()
        #: The `id` of each that was not finite before a step, such as a mask of -inf.
        self._excused: set[int] = set()
        self._known: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        #: The step since which the gradients have not been finite. The job may yet discard them.
        self._suspect: Any = None
        self._steps = self._ruined_steps = 0
        self._has_stepped = False

    def add(self, owner: torch.nn.Module | torch.optim.Optimizer) -> None:
        if isinstance(owner, Hashable):
            self._owners.add(owner)

    def _tensors(self) -> Iterator[torch.Tensor]:
        for owner in list(self._owners):
            if isinstance(owner, torch.nn.Module):
                yield from owner.parameters()
                yield from (x for name, x in owner.named_buffers() if "running_" in name)
            else:
                yield from (x for group in owner.param_groups for x in group["params"])

    def note_new(self) -> None:
        """Before a step, start to follow any new tensors."""
        for tensor in self._tensors():
            if id(tensor) not in self._known and not tensor.is_meta:
                self._known[id(tensor)] = tensor
                if not _is_finite(tensor):
                    self._excused.add(id(tensor))

    def note_optimiser_step(self, *_: object) -> None:
        self._has_stepped = True

    def _are_finite(self) -> bool:
        return all(_is_finite(x) for key, x in self._known.items() if key not in self._excused)

    def _have_finite_gradients(self) -> bool:
        gradients = (x.grad for x in self._known.values() if x.is_leaf)
        return all(_is_finite(x) for x in gradients if x is not None)

    def note_backward(self, step: Any) -> None:
        """`step` is whatever is to be blamed for these gradients."""
        self._steps += 1
        if self._have_finite_gradients():
            self._ruined_steps = 0
        else:
            self._suspect, self._ruined_steps = self._suspect or step, self._ruined_steps + 1

    def fault(self, step: Any) -> tuple[Any, str] | None:
        """The step to blame, and what is wrong. `step` is the last, or None if it did not train.

        A gradient that is not finite counts once it reaches the weights. A GradScaler's never does.
        """
        if self._ruined_steps >= MOST_STEPS and self._suspect:
            return self._suspect, f"no gradient was finite in {MOST_STEPS} steps"
        if (self._suspect or step) and not self._are_finite():
            if self._suspect:
                return self._suspect, "a gradient is not finite, and ruins the weights"
            return step, "the weights are not finite after this step"
        if self._suspect and self._have_finite_gradients():
            self._suspect = None
        return None

    @property
    def are_settled(self) -> bool:
        """Whether the steps so far have had their effect. Gradients may be accumulated for long."""
        has_optimiser = any(not isinstance(x, torch.nn.Module) for x in self._owners)
        may_step = has_optimiser and not self._has_stepped and self._steps < MOST_STEPS
        return not (self._suspect or may_step)
