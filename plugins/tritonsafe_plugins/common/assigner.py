"""The `Adapter` that each top-k assigner starts from."""

from __future__ import annotations

import abc
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_plugins.common.adapter import Adapter
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.memory import Need
from tritonsafe_plugins.common.scenes import Scene, scenes


class Assigner(Adapter):
    """Its methods take a `Given`."""

    op = "assign"
    need: Need
    probe_device: torch.device | str = "cpu"

    @abc.abstractmethod
    def shape(self, given: Given) -> tuple[int, ...]:
        """The numbers of boxes and anchors, after that of images if the call has several."""

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        count_boxes(self.box_count(given))
        return self(given, as_called=as_called)

    def stock_bytes(self, given: Given) -> float:
        return self.need.stock(*self.shape(given))

    def describe(self, given: Given) -> str:
        *images, boxes, anchors = self.shape(given)
        batch = "".join(f"{count:,} image{'s' * (count != 1)} x " for count in images)
        return f"{batch}{boxes:,} boxes x {anchors:,} anchors"

    def box_count(self, given: Given) -> int:
        return self.shape(given)[-2]

    def probes(self) -> Iterator[tuple[Given]]:
        return ((self.probe(scene),) for scene in scenes(self.probe_device))

    def probe(self, scene: Scene) -> Given:
        return Given(**scene._asdict())


def require_float32(**tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.dtype != torch.float32:
            raise Mismatch(f"the {name} are {getattr(x, 'dtype', type(x).__name__)}, not float32")


def refuse_float64(*values: Any) -> None:
    """The ops on pairs rank float32, to which only narrower types can be widened."""
    if any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in values):
        raise Mismatch("some of the input or of the costs is float64")
