"""Explaining a ragged batch. Only the consumer knows the right layout, so it is not repaired."""

from __future__ import annotations

import threading
from typing import Any, Callable, Mapping, Sequence

from tritonsafe._code import callers
from tritonsafe.plugin import add_note, explain_shapes

_SIGNS = ("equal size", "not resizable")


class _State(threading.local):
    is_collating = False


_state = _State()


def collate(stock: Callable[[Any], Any], batch: Any) -> Any:
    if _state.is_collating:  # older versions call themselves for each field
        return stock(batch)
    _state.is_collating = True
    try:
        return stock(batch)
    except RuntimeError as error:
        if any(sign in str(error) for sign in _SIGNS) and (found := _ragged_field(batch, "sample")):
            indices = next(callers.variables("possibly_batched_index"), [None])[0]
            where = ""
            if isinstance(indices, list) and len(indices) == len(batch):
                where = f" In order, the samples are the dataset's {indices!r:.400}."
            add_note(
                error,
                f"{found}{where} If the sizes are meant to differ, give the DataLoader "
                'collate_fn=tritonsafe.collate, which pads; tritonsafe.Collate("list"), for a '
                'model that loops over the samples; or tritonsafe.Collate("pack").',
            )
        raise
    finally:
        _state.is_collating = False


def _ragged_field(values: Sequence[Any], path: str) -> str | None:
    first = values[0]
    if all(hasattr(value, "shape") for value in values):
        shapes = [tuple(value.shape) for value in values]
        return f"in {path}, {explain_shapes(shapes)}" if len(set(shapes)) > 1 else None
    keys: Any = ()
    if all(isinstance(value, Mapping) for value in values):
        keys = [key for key in first if all(key in value for value in values)]
    elif all(isinstance(value, (list, tuple)) for value in values):
        if any(len(value) != len(first) for value in values):
            return f"in {path}, a list, {explain_shapes([(len(value),) for value in values])}"
        keys = range(len(first))
    found = (_ragged_field([value[key] for value in values], f"{path}[{key!r}]") for key in keys)
    return next(filter(None, found), None)
