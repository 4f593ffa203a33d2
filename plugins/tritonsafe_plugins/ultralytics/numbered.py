"""A map of numbers, from which the stock code would make every object's mask at once.

When those do not fit, the map stands in for them, and makes each as it is read.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonsafe._patches.rescue import Load, has_room

_DONE = "made each as it was needed"

#: Before 8.3.198 a plot has the map for each object, a comparison, and then doubles.
_PLOTTED_BYTES = 13


def _fit(op: str, images: int, count: int, each: int, device: torch.device) -> bool:
    need = images * count * each
    if not (fits := has_room(need, device)):
        Load(op, f"{images * count:,} masks", need, device, count).report(None, _DONE)
    return fits


class ForAssigner:
    """YOLO26's `masks[:, None] == numbers`, which pads each image to the fullest."""

    def __init__(self, maps: Tensor, numbers: Tensor | None = None) -> None:
        self.maps, self.numbers = maps, numbers
        self.shape = (len(maps), 1 if numbers is None else len(numbers), *maps.shape[2:])

    def __eq__(self, numbers: Any) -> Any:
        images, _, height, width = self.shape
        # Half of what is free is left for the assigner.
        if _fit("object_masks", images, len(numbers), 2 * height * width, self.maps.device):
            return self.maps == numbers
        return ForAssigner(self.maps, numbers)

    def __getitem__(self, key: Any) -> Any:
        images, objects, *window = key if isinstance(key, tuple) else (key, slice(None))
        assert self.numbers is not None
        return self.maps[(images, slice(None), *window)] == self.numbers[objects]


def for_plot(maps: Any) -> Any:
    count = int(maps.max(initial=0))
    fits = _fit("plot_masks", 1, count, maps.size * _PLOTTED_BYTES, torch.device("cpu"))
    return maps if fits else _ForPlot(maps[0], np.zeros(0))


class _ForPlot:
    """It passes through `np.repeat`, `==`, and `np.where` or `astype`, and is then read by row."""

    def __init__(self, map: Any, numbers: Any) -> None:
        self.map, self.numbers = map, numbers

    def __array_function__(self, function: Any, *_: Any) -> Any:
        return self if function in (np.repeat, np.where) else NotImplemented

    def __eq__(self, numbers: Any) -> Any:
        return _ForPlot(self.map, numbers)

    def astype(self, _: Any) -> _ForPlot:
        return self

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, row: int) -> Any:
        return self.map == self.numbers[row]
