"""Splitting a job's time into parts.

Each moment belongs to exactly one part, so the parts add up to the whole:

    loader    Reading, augmenting and drawing a batch, moving it to the device, and resizing its
              images and masks. There are no workers, so none of it is hidden behind the network.
    network   The layers, forward and backward, an R-CNN's proposals, and the optimiser's step.
    loss      Matching, sampling, projecting masks, the losses, and their own backward pass.
    metrics   All that follows the layers in validation: NMS, making masks, and computing mAP.

The marks are hooks on a job's own objects, so the code that plugins recognise is untouched.
"""

from __future__ import annotations

import time
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from tritonsafe_bench import machine

PARTS = "loader", "network", "loss", "metrics"


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


class Clock:
    """It waits for a GPU at each change of part. Marks outside `start` and `stop` do nothing."""

    def __init__(self, device: torch.device) -> None:
        self.parts = dict.fromkeys(PARTS, 0.0)
        self.seconds = 0.0
        self._device = device
        self._part: str | None = None
        self._start = self._last = 0.0

    def _now(self) -> float:
        machine.wait(self._device)
        return time.perf_counter()

    def _close_part(self, part: str) -> None:
        now = self._now()
        self.parts[part] += now - self._last
        self._last = now

    def start(self) -> None:
        self._start = self._last = self._now()
        self._part = "loader"

    def switch(self, part: str) -> None:
        if self._part is not None and self._part != part:
            self._close_part(self._part)
            self._part = part

    def stop(self) -> None:
        assert self._part is not None
        self._close_part(self._part)
        self.seconds, self._part = self._last - self._start, None

    def mark(self, part: str) -> Callable[..., None]:
        """A hook or a callback that begins `part`."""
        return lambda *_: self.switch(part)

    def mark_backward(self, part: str, outputs: Any) -> None:
        """`part` begins when the backward pass reaches one of these nested tensors.

        Autograd visits its nodes in the reverse of the order in which they were made.
        """
        for tensor in _tensors(outputs):
            if tensor.requires_grad:
                tensor.register_hook(self.mark(part))

    def mark_network(self, first: nn.Module, last: nn.Module, then: Callable[[], str]) -> None:
        """The layers from `first` to `last` are the network's, and `then()` names what follows."""

        def leave(_: nn.Module, __: Any, outputs: Any) -> None:
            self.mark_backward("network", outputs)
            self.switch(then())

        first.register_forward_pre_hook(self.mark("network"))
        last.register_forward_hook(leave)
