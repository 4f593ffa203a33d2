"""A function of ours that computes a patched function's result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Generic, Iterable

import torch

from tritonsafe import _settings
from tritonsafe._dispatch import modes, ties
from tritonsafe._patches.runner.call import C
from tritonsafe._patches.runner.recognizer import Recognizer, Traits
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import ignoring

if TYPE_CHECKING:
    from tritonsafe._dispatch.registry import Op

#: It gives the call's result. It may decline the call, by raising `Mismatch`.
Function = Callable[[C, Traits], Any]


@dataclass(frozen=True)
class Implementation(Generic[C]):
    function: Function[C]
    recognizer: Recognizer[C]
    #: These are set by `fused`.
    kernel: Op | None = None
    topk_sizes: Callable[[C], Iterable[int]] = lambda call: ()
    after: Callable[[C], None] | None = None

    @property
    def is_fused(self) -> bool:
        return self.kernel is not None

    def suits(self, call: C, device: torch.device) -> bool:
        """A fused one needs its kernel, and a `torch.topk` that breaks ties as that does."""
        if self.kernel is None:
            return True
        if device.type != "cuda" or _settings.current.fast == "never" or modes.is_intercepted():
            return False
        sizes: list[int] = []
        with ignoring(AttributeError, LookupError, TypeError):  # a fork's own attributes or input
            if self.kernel.is_accelerated(device):
                sizes = list(self.topk_sizes(call))
        for k in sizes:
            if reason := ties.problem(device, k):
                log.warn_once(reason, f"target assignment is not fused, because {reason}")
                return False
        return bool(sizes)


def fused(
    kernel: Op,
    recognizer: Recognizer[C],
    topk_sizes: Callable[[C], Iterable[int]],
    after: Callable[[C], None] | None = None,
) -> Callable[[Function[C]], Implementation[C]]:
    """A decorator for an implementation that runs a whole batch in a few kernels, only on a GPU.

    It has probes and trials of its own, and is never a rescue for unknown code. A call that it
    declines goes on to the next implementation, or to the stock code.

    Args:
        topk_sizes: each k that the stock code may give to `torch.topk` in this call, or none if
            the kernels do not take the call.
        after: is given each call whose result has come from this implementation.
    """
    return lambda function: Implementation(function, recognizer, kernel, topk_sizes, after)
