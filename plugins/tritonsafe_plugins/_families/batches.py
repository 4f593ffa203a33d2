"""Finding the images of the running batch, for `Plugin.images`.

They are read from the callers' variables when a name is needed, and no sample carries them.
"""

from __future__ import annotations

import contextlib
import heapq
import inspect
import sys
import threading
from contextvars import ContextVar
from types import FrameType
from typing import Any, Iterable, Iterator, Mapping, Sequence, Tuple

from torch.utils.data import DataLoader

from tritonsafe._reporting import log
from tritonsafe.plugin import count_boxes
from tritonsafe_kernels.errors import ignoring

#: A name, and a number of boxes.
Image = Tuple[str, int]

_IN_A_MOSAIC = 4

#: No sample has the boxes of more images than this, repeats included: two mosaics of nine, mixed
#: up, with their objects pasted in again.
_MOST_TILES = 36


class Recalled:
    """A variable of the callers, kept for a backward pass. Within `again`, it counts as there.

    By then those callers have returned, and on a GPU the pass has a thread of its own.
    """

    def __init__(self, name: str) -> None:
        self.thread, self.name = threading.get_ident(), name
        self.values = list(variables(name))

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        token = _recalled.set(self)
        try:
            yield
        finally:
            _recalled.reset(token)


_recalled: ContextVar[Recalled | None] = ContextVar("recalled", default=None)


def callers() -> Iterator[FrameType]:
    """The nearest first."""
    frame = sys._getframe(1).f_back
    if (recalled := _recalled.get()) and recalled.thread != threading.get_ident():
        frame = sys._current_frames().get(recalled.thread)
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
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
    return ([*found.values()] for found in scopes(*names) if len(found) == len(names))


def scopes(*names: str) -> Iterator[dict[str, Any]]:
    """Those that it has, for each calling function that has any."""
    if (recalled := _recalled.get()) and recalled.name in names:
        yield from ({recalled.name: value} for (value,) in recalled.values)
    for frame in callers():
        if _names_in(frame).intersection(names):
            found = variables_of(frame)
            if own := {name: found[name] for name in names if name in found}:
                yield own


def plain_list(value: Any) -> Sequence[Any]:
    """The value if it is a list, and else nothing. To read any other could load it or use it up."""
    return value if type(value) in (list, tuple) else ()


def check_labels(labelled: Iterable[Image]) -> None:
    """Warns of each crowded image of a data set. Every rank builds the same one."""
    if not log.rank():
        with ignoring(AttributeError, LookupError, TypeError):  # a fork's own labels
            for name, count in labelled:
                if count:
                    count_boxes(count, name)


def data_sets(frames: Iterable[FrameType]) -> Iterator[Any]:
    """Those of the loaders that the frames hold, as variables or as attributes of `self`."""
    for frame in frames:
        found = variables_of(frame)
        for value in (*found.values(), *getattr(found.get("self"), "__dict__", {}).values()):
            if issubclass(type(value), DataLoader):  # `isinstance` would wake lazy objects
                yield value.dataset


def by_id(image_id: Any) -> str:
    """An id may be a tensor of one element."""
    return f"image_id {image_id.item() if hasattr(image_id, 'item') else image_id}"


def name_of(record: Mapping[str, Any]) -> str:
    """For mmdet's records and detectron2's."""
    name = next(filter(None, map(record.get, ("img_path", "file_name", "filename"))), None)
    return str(name or by_id(record["img_id" if "img_id" in record else "image_id"]))


def targets() -> Sequence[Mapping[str, Any]]:
    """The nearest caller's, if they are a dict for each image, as in torchvision and DETR."""
    for x in (x for found in scopes("targets", "labels") for x in found.values()):
        is_list = isinstance(x, (list, tuple)) and x
        if is_list and all(isinstance(one, Mapping) and "boxes" in one for one in x):
            return x  # type: ignore[no-any-return]
    return []


def names_of(batch: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for place, target in enumerate(batch):
        if isinstance(target.get("image_path"), str):
            yield target["image_path"]
        else:
            yield (
                by_id(target["image_id"]) if "image_id" in target else f"image {place} of the batch"
            )


def in_targets(boxes: float) -> list[Image]:
    batch = targets()
    return about(boxes, [(name, len(x["boxes"])) for name, x in zip(names_of(batch), batch)])


def about(boxes: float, batch: Sequence[Image]) -> list[Image]:
    """The only one, or those within a factor of two of `boxes` or else of the fullest."""
    if len(batch) == 1 and boxes:
        return list(batch)
    wanted = min(boxes, max((count for _, count in batch), default=0))
    return [(name, count) for name, count in batch if wanted / 2 <= count <= wanted * 2]


def unmixed(sample: Image, labelled: Mapping[str, int]) -> list[Image]:
    """The image of a data set that a crowded sample has its boxes from, if that is certain.

    A mosaic has the name of its first tile, which may be a calm one, and the other names are lost.
    The data set's fullest image must be in it if no others could have that many boxes together.
    """
    name, count = sample
    if labelled[name] >= count / _IN_A_MOSAIC:
        return [(name, labelled[name])]
    fullest, *others = heapq.nlargest(2, labelled.items(), key=lambda image: image[1])
    is_certain = all(count > boxes * _MOST_TILES for _, boxes in others)
    return [fullest] if is_certain else []
