"""Whether this rank's batch has objects. The answer is None if nothing shows that it has boxes."""

from __future__ import annotations

from tritonsafe._data import current, fields
from tritonsafe_kernels.errors import ignoring


def has_objects(arguments: object) -> bool | None:
    """Judged by the step's `arguments`, or failing that by the loader's notes."""
    is_empty = False
    tables = []
    with fields.unobserved(), ignoring(RuntimeError):  # a nested tensor has no shape
        for field in fields.fields_of(arguments):
            if fields.names_objects(field):
                # A collated batch of one image has an axis before its rows.
                if fields.row_count(field.value) and 0 not in getattr(field.value, "shape", ()):
                    return True
                is_empty = True
            elif fields.is_unnamed_table(field):
                tables.append(fields.row_count(field.value))
    if is_empty or (tables and not any(tables)):
        return False
    by_the_loader = _by_the_loader()
    return True if tables and by_the_loader is None else by_the_loader


def _by_the_loader() -> bool | None:
    """False if any running batch is empty, since a loop that read several may be on any of them."""
    noted = (batch.notes() for loader in current.in_use() for batch in current.at_hand(loader))
    counts = [x.objects for x in noted if x.are_boxes]
    if not counts:
        return None
    return not any(set(objects) == {0} for objects in counts)
