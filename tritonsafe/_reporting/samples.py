"""What is known of a sample and of a batch. It does not import torch."""

from __future__ import annotations

import itertools
import math
from typing import Any, Hashable, Iterator, NamedTuple, Sequence

from tritonsafe._reporting.images import Image, by_id, printable

#: A message lists this many samples. Reports have them all.
_LISTED = 64
_WIDTH = 120

_HEADINGS = {
    ("running", True): "this batch was running{when}:",
    ("running", False): "this batch was probably running{when}:",
    ("one_of", False): "the program held several batches, and it was probably one of these:",
    ("recent", False): "the program makes its own batches, or a thread reads ahead. These samples "
    "were the last to be loaded, and the step may have had earlier ones:",
    ("previous", False): "a GPU reports errors late, so the cause may be the batch before. "
    "CUDA_LAUNCH_BLOCKING=1 settles that. It was:",
    ("unreduced", True): "DDP raises this error one step late. The batch at fault was:",
    ("unreduced", False): "DDP raises this error one step late. The batch at fault was probably:",
    ("loading", True): "this batch was being loaded{when}:",
    ("killed", True): "the worker that died had last been given this batch:",
    ("not_finite", True): "that began with this batch:",
    ("not_finite", False): "that probably began with this batch:",
    ("skipped", True): "its batch was:",
    ("skipped", False): "its batch was probably:",
    ("last", True): "its last batch was:",
}


class Sample(NamedTuple):
    """What is not known is None."""

    #: Its index in the data set that the loader was given.
    key: Any = None
    name: str | None = None
    objects: int | None = None
    #: The lowest class id and the highest.
    classes: tuple[int, int] | None = None
    pixels: int | None = None
    #: Samples of one shape can share a batch.
    shape: Hashable = None
    #: What loading it raised.
    error: str | None = None
    #: Its boxes as its data set's labels hold them, of shape [N, 4 or more].
    boxes: Any = None
    #: If that data set is a `Subset`, its index in the whole.
    inner_index: int | None = None

    def __str__(self) -> str:
        name = "" if self.name is None else printable(self.name)
        inner = "" if self.inner_index is None else f", inner {self.inner_index}"
        key = "" if self.key is None else f"[{printable(str(self.key)):.80}{inner}]"
        noun = "object" if self.objects == 1 else "objects"
        count = "" if self.objects is None else f"({self.objects:,} {noun})"
        return " ".join(filter(None, (key, name, count))) or "a sample with no name"

    def as_image(self) -> Image:
        return Image(self.name or f"index {self.key}", self.objects or 0)

    def as_json(self) -> dict[str, Any]:
        index = self.key if isinstance(self.key, (int, type(None))) else str(self.key)
        return {
            "index": index,
            "inner_index": self.inner_index,
            "name": self.name,
            "objects": self.objects,
        }

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Sample:
        known = fields["index"], fields["name"], fields["objects"]
        return Sample(*known, inner_index=fields["inner_index"])


def pixels(shape: Sequence[int] | None) -> int | None:
    """An image's area. The shortest axis is taken for the channels."""
    return math.prod(shape) // min(shape) if shape and min(shape) else None


class Notes(NamedTuple):
    """What is noted of a batch. A column has an entry for each sample, or is empty if not known.

    The run's record stores these by their names.
    """

    indices: Sequence[Any] = ()
    inner_indices: Sequence[int] = ()
    names: Sequence[str | None] = ()
    image_ids: Sequence[Any] = ()
    objects: Sequence[int | None] = ()
    shapes: Sequence[Any] = ()
    #: Some of its class ids, among them the lowest and the highest.
    classes: Sequence[Any] = ()
    #: Whether `objects` counts all their boxes. If not, it may count labels of any kind.
    are_boxes: bool = False
    #: What a worker found wrong with the samples, each as the fields of an `inputs.Fault`.
    faults: Sequence[Any] = ()

    def samples(self) -> list[Sample]:
        found = []
        columns: tuple[Sequence[Any], ...] = self[:7]
        for key, inner, name, image_id, count, shape, ids in itertools.zip_longest(*columns):
            if name is None and image_id is not None:
                name = by_id(image_id)
            classes = (min(ids), max(ids)) if ids else None
            shape = shape and tuple(shape)
            found.append(Sample(key, name, count, classes, pixels(shape), shape, inner_index=inner))
        return found

    def largest(self) -> tuple[int, int]:
        """The most objects in one sample, and the most pixels."""
        areas = map(pixels, set(self.shapes))
        return max(filter(None, self.objects), default=0), max(filter(None, areas), default=0)


class Suspects(NamedTuple):
    """One batch that may have ended a run."""

    #: One of those in `_HEADINGS`. docs/why.md gives their meanings.
    role: str
    is_certain: bool
    samples: list[Sample]
    #: The one that was being loaded, or that is faulty.
    culprit: Sample | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "role": self.role,
            "certain": self.is_certain,
            "samples": [sample.as_json() for sample in self.samples],
            "culprit": self.culprit and self.culprit.as_json(),
        }

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Suspects:
        samples = list(map(Sample.from_json, fields["samples"]))
        culprit = fields["culprit"] and Sample.from_json(fields["culprit"])
        return Suspects(fields["role"], fields["certain"], samples, culprit)


def _listing(samples: list[Sample], most: int) -> Iterator[str]:
    """Lines that name up to `most` of the samples."""
    texts = [str(sample) for sample in samples[:most]]
    if len(samples) > most:
        texts.append(f"and {len(samples) - most:,} more")
    line = ""
    for text in texts:
        if line and len(line) + len(text) > _WIDTH:
            yield f"  {line},"
            line = ""
        line += f", {text}" if line else text
    yield f"  {line}"


def describe_batches(found: Sequence[Suspects], when: str = "") -> list[str]:
    """Lines that name their samples, under headings that start in lower case."""
    if len(found) > 1 and all(x.role == "recent" for x in found):
        found = [found[0]._replace(samples=[x for batch in found for x in batch.samples])]
    lines, last = [], ""
    for batch in (x for x in found if x.samples):
        if (heading := _HEADINGS[batch.role, batch.is_certain].format(when=when)) != last:
            lines.append(last := heading)
        lines += _listing(batch.samples, max(_LISTED // len(found), 1))
    return lines


def capitalized(line: str) -> str:
    return line[:1].upper() + line[1:]
