"""Blaming a faulty sample, unless the run has shown that it survives such faults."""

from __future__ import annotations

from typing import Sequence

from tritonsafe._data import boxes
from tritonsafe._data.inputs import HAS_NAN, BoxFormat, Fault
from tritonsafe._data.tracking import Batch
from tritonsafe._reporting.causes import Cause

#: A kind of fault is ordinary once so many of the last `_LOOKED_AT` batches have had it.
_ORDINARY, _LOOKED_AT = 3, 32

#: The gravest first.
_KINDS = boxes.NOT_FINITE, HAS_NAN, boxes.NO_AREA, boxes.INVERTED


def _faults(batch: Batch, box_format: BoxFormat) -> list[Fault]:
    if batch.inputs:
        return batch.inputs.faults(box_format)
    return list(map(Fault._make, batch.notes().faults))


def first_fault(
    batches: Sequence[Batch], earlier: Sequence[Batch]
) -> tuple[Batch, Fault, Cause] | None:
    """The gravest fault in `batches`. The `earlier` ones did no harm."""
    box_format, serials = BoxFormat(), {x.request.serial for x in batches}
    others = {x.request.serial: x for x in earlier if x.request.serial not in serials}
    survived = [x.kind for y in list(others.values())[-_LOOKED_AT:] for x in _faults(y, box_format)]
    found = [(batch, x) for batch in batches for x in _faults(batch, box_format)]
    found = [(batch, x) for batch, x in found if survived.count(x.kind) < _ORDINARY]
    if not found:
        return None
    batch, fault = min(found, key=lambda x: _KINDS.index(x[1].kind))
    sample = batch.notes().samples()[fault.place]
    if fault.kind == HAS_NAN:
        return batch, fault, Cause("input", f"The likely cause is {sample}: {HAS_NAN}.", sample)
    text = f"The likely cause is {sample}: {fault.kind} ({fault.box})."
    return batch, fault, Cause("label", text, sample)
