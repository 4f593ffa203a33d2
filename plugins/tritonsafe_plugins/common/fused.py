"""The `Assigner` that each fused one starts from. It takes a whole batch, and only on a GPU."""

from __future__ import annotations

import abc
import copy
from functools import partial
from typing import Any, Callable, ClassVar, Iterable

import torch
from torch import Tensor

from tritonsafe import _settings
from tritonsafe._dispatch import modes, ties
from tritonsafe._dispatch.registry import Op
from tritonsafe._reporting import log
from tritonsafe.plugin import count_boxes
from tritonsafe_kernels.errors import ignoring
from tritonsafe_plugins.common import scenes
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.assigner import Assigner

#: The dtypes that float32 holds exactly.
NARROW = torch.float32, torch.float16, torch.bfloat16


class Fused(Assigner):
    """A call that it leaves goes on to the assigner that works on lists of pairs.

    It leaves one with NaN, a huge number or a label out of range. RTMDet's and SimOTA's also leave
    an image with too few anchors near its boxes, or half-precision IoUs well above 1.
    """

    _is_fused = True

    kernel: ClassVar[Op]
    #: That assigner, if it has the same target. A head's is reached through the head's stock code.
    behind: ClassVar[type[Assigner] | None] = None

    _has_left_the_call = False

    @abc.abstractmethod
    def ks(self, given: Given) -> Iterable[int]:
        """Each k that stock may give to `torch.topk`, or none if the call is not for us."""

    @classmethod
    def example(cls, row: str, stock: Any) -> Any:
        return cls.behind and cls.behind.example(row, stock)

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        if self.behind:
            as_called = partial(
                self.behind(self.method, self.owner, self.row).run, given, as_called
            )
        if not self._can_run(given):
            return as_called()

        def leave() -> Any:
            self._has_left_the_call = True
            return as_called()

        result = self(given, as_called=leave)
        if not self._has_left_the_call:
            self.finish(given)
        return result

    def _can_run(self, given: Given) -> bool:
        if not isinstance(given.predicted, Tensor) or given.predicted.device.type != "cuda":
            return False
        device = given.predicted.device
        if _settings.current.fast == "never" or modes.is_intercepted():
            return False
        ks: list[int] = []
        with ignoring(AttributeError, LookupError, TypeError):  # a fork's own attributes or input
            ks += self.ks(given) if self.kernel.is_accelerated(device) else ()
        for k in ks:
            if reason := ties.problem(device, k):
                log.warn_once(reason, f"target assignment is not fused, because {reason}")
                return False
        return bool(ks)

    def finish(self, given: Given) -> None:
        """All that the other path does besides giving the result."""
        count_boxes(self.box_count(given))

    def twin(self) -> Any:
        """The owner, with the probes' few classes."""
        twin = copy.copy(self.owner)
        vars(twin)["num_classes"] = scenes.CLASSES
        return twin

    def launch(self, batch: Any, rules: Any) -> Any:
        return self.kernel("triton", batch.scores.device, batch, rules)
