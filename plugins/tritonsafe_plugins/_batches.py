"""Finding the images of the running batch, for `Plugin.images`.

They are read from the callers' variables when a name is needed, so no step pays for keeping them.
"""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any, Iterable, Iterator, Mapping, Sequence, Tuple

from torch.utils.data import DataLoader

#: A name, and a number of boxes.
Image = Tuple[str, int]

_IN_A_MOSAIC = 4


def callers() -> Iterator[FrameType]:
    """The nearest first."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading them fills a dict that the frame keeps for `locals()`."""
    if {"locals", "vars"} & set(frame.f_code.co_names):
        return {}
    shown = frame.f_locals
    found = dict(shown)
    # Left there, a step's tensors would live as long as the training loop.
    if isinstance(shown, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        for name in _names_in(frame):
            shown.pop(name, None)
    return found


def _names_in(frame: FrameType) -> set[str]:
    return {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}


def variables(*names: str) -> Iterator[list[Any]]:
    """Their values, in each calling function that has them all."""
    for frame in callers():
        if _names_in(frame).issuperset(names):
            found = _variables_of(frame)
            if all(name in found for name in names):
                yield [found[name] for name in names]


def data_sets(frames: Iterable[FrameType]) -> Iterator[Any]:
    """Those of the loaders that the frames hold, as variables or as attributes of `self`."""
    for frame in frames:
        found = _variables_of(frame)
        for value in (*found.values(), *getattr(found.get("self"), "__dict__", {}).values()):
            if issubclass(type(value), DataLoader):  # `isinstance` would wake lazy objects
                yield value.dataset


def by_id(image_id: Any) -> str:
    """An id may be a tensor of one element."""
    return f"image_id {image_id.item() if hasattr(image_id, 'item') else image_id}"


def about(boxes: float, batch: Sequence[Image]) -> list[Image]:
    """Those within a factor of two of `boxes`, or of the fullest if that has fewer."""
    wanted = min(boxes, max((count for _, count in batch), default=0))
    return [(name, count) for name, count in batch if wanted / 2 <= count <= wanted * 2]


def unmixed(sample: Image, labelled: Mapping[str, int]) -> list[Image]:
    """The images of a data set that a crowded sample has its boxes from.

    A mosaic has the name of its first tile, which may be a calm one, and the other names are lost.
    Its fullest tile has a quarter of its boxes or more. If few images have that many, it is those.
    """
    name, count = sample
    least = count / _IN_A_MOSAIC
    if labelled[name] >= least:
        return [(name, labelled[name])]
    crowded = [image for image in labelled.items() if image[1] >= least]
    return crowded if len(crowded) <= _IN_A_MOSAIC else []
