"""A map of numbers, from which the stock code would make every object's mask at once.

When those do not fit, the map stands in for them, and makes each as it is read.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonsafe.experimental import Workload, stock_or_rescue

_DONE = "made each as it was needed"
#: Before 8.3.198 a plot has the map for each object, a comparison, and then doubles.
_PLOTTED_BYTES = 13


class ForAssigner:
    """YOLO26's `masks[:, None] == numbers`, which pads each image to the fullest.

    `maps` are `(images, 1, height, width)`, and `numbers` are `(objects, 1, 1)`.
    """

    def __init__(self, maps: Tensor, numbers: Tensor | None = None) -> None:
        self.maps, self.numbers = maps, numbers
        self.shape = (len(maps), 1 if numbers is None else len(numbers), *maps.shape[2:])

    def __eq__(self, numbers: Any) -> Any:
        images, _, height, width = self.shape
        count = images * len(numbers)
        peak = 2 * count * height * width  # half of what is free is left for the assigner
        return stock_or_rescue(
            Workload("object_masks", f"{count:,} masks", peak, self.maps.device, len(numbers)),
            stock=lambda: self.maps == numbers,
            rescue=lambda: ForAssigner(self.maps, numbers),
            done=_DONE,
            is_step=True,
        )

    def __getitem__(self, key: Any) -> Any:
        images, objects, *window = key if isinstance(key, tuple) else (key, slice(None))
        assert self.numbers is not None
        return self.maps[(images, slice(None), *window)] == self.numbers[objects]


def for_plot(maps: Any) -> Any:
    """`maps` is a `(1, height, width)` array."""
    count = int(maps.max(initial=0))
    peak = count * maps.size * _PLOTTED_BYTES
    return stock_or_rescue(
        Workload("plot_masks", f"{count:,} masks", peak, torch.device("cpu"), count),
        stock=lambda: maps,
        rescue=lambda: _ForPlot(maps[0], np.zeros(0)),
        done=_DONE,
        is_step=True,
    )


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
