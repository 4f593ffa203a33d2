"""The likely cause of a run's end, and what is unusual in a batch. It does not import torch."""

from __future__ import annotations

import statistics
from typing import Any, NamedTuple, Sequence

from tritonsafe._reporting.samples import Sample

#: A sample is unusual from so many times the usual size: if it is the largest so far, and if not.
_TIMES_IF_LARGEST, _TIMES = 2, 4

#: Fewer objects than this take no memory to speak of, however few the other images have.
_FEW_OBJECTS = 20


class Cause(NamedTuple):
    #: One word for programs. docs/why.md lists them.
    kind: str
    #: Whole sentences.
    text: str
    sample: Sample | None = None

    def as_json(self) -> dict[str, Any]:
        sample = self.sample and self.sample.as_json()
        return {"kind": self.kind, "text": self.text, "sample": sample}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Cause:
        sample = fields["sample"] and Sample.from_json(fields["sample"])
        return Cause(fields["kind"], fields["text"], sample)


class Sizes(NamedTuple):
    """A run's batches so far, each measured by its most crowded sample and by its largest."""

    batches: int = 0
    total_objects: int = 0
    total_pixels: int = 0
    most_objects: int = 0
    most_pixels: int = 0

    def plus(self, objects: int, pixels: int) -> Sizes:
        return Sizes(
            self.batches + 1,
            self.total_objects + objects,
            self.total_pixels + pixels,
            max(self.most_objects, objects),
            max(self.most_pixels, pixels),
        )


def _size(sample: Sample, unit: str) -> str:
    if unit == "pixels" and isinstance(sample.shape, tuple) and len(sample.shape) == 3:
        sides = list(sample.shape)
        sides.remove(min(sides))
        return "{1:,} x {0:,} pixels".format(*sides)
    return f"{getattr(sample, unit):,} {unit}"


def _odd_one(samples: Sequence[Sample], unit: str, earlier: Sizes) -> tuple[float, Cause] | None:
    """If a sample has unusually many "objects" or "pixels": how many times the usual, and it."""
    known = sorted((x for x in samples if getattr(x, unit)), key=lambda x: getattr(x, unit))
    if not known:
        return None
    *others, value = (getattr(x, unit) for x in known)
    if most := getattr(earlier, f"most_{unit}"):
        usual = getattr(earlier, f"total_{unit}") / earlier.batches
        beside = f"No earlier image had more than {most:,}."
        if most >= value:
            beside = f"An earlier image had {most:,}, and did fit."
    else:
        usual, beside = statistics.median(others or [value]), ""
    is_small = unit == "objects" and value < _FEW_OBJECTS
    if value < (_TIMES_IF_LARGEST if value > most else _TIMES) * usual or is_small:
        return None
    named = known[-1]._replace(objects=None)
    text = f"{named} is unusual: it has {_size(named._replace(objects=value), unit)}, "
    text += f"which is {value / usual:,.0f} times the usual. {beside}"
    return value / usual, Cause(unit, text.strip(), known[-1])


def unusual(samples: Sequence[Sample], earlier: Sizes) -> Cause | None:
    """The sample that stands out from the `earlier` batches, or from its batch-mates if none."""
    found = [x for unit in ("objects", "pixels") if (x := _odd_one(samples, unit, earlier))]
    causes = [cause for _, cause in sorted(found, key=lambda x: x[0])]
    return causes[-1]._replace(text="\n".join(x.text for x in causes)) if causes else None


def of_no_memory(samples: Sequence[Sample], earlier: Sizes) -> Cause | None:
    """What is unusual in a batch that ran out of memory, or that nothing is, if that is known."""
    if found := unusual(samples, earlier):
        return found
    units = [unit for unit in ("objects", "pixels") if any(getattr(x, unit) for x in samples)]
    if not units:
        return None
    plural = "batch" if earlier.batches == 1 else "batches"
    beside = f" beside the {earlier.batches:,} {plural} before" if earlier.batches else ""
    text = (
        f"Nothing is unusual in its {' or '.join(units)}{beside}. The batch size may be too large, "
        "or something else has taken the memory."
    )
    return Cause("nothing_unusual", text)
