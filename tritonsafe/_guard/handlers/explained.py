"""Calls whose errors have no right repair, and gain a note."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tritonsafe._errors import add_note
from tritonsafe._guard.faults import operands
from tritonsafe._reporting import notes
from tritonsafe._reporting.ragged import explain_shapes


def by_message(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        notes.add_by_message(error)
        raise


def join(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        tensors: Any = args[0] if args else kwargs.get("tensors")
        if isinstance(tensors, (list, tuple)) and not tensors:
            add_note(error, notes.NOTHING_TO_JOIN)
        elif function.__name__ == "stack" and "equal size" in str(error):
            add_note(
                error,
                f"{explain_shapes([tuple(x.shape) for x in tensors], 'tensor')} If they are meant "
                "to differ, use tritonsafe.stack or tritonsafe.pack.",
            )
        notes.add_by_message(error)
        raise


def reduce(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        notes.add_by_message(error)
        x = operands(function, args, kwargs)[0]
        if isinstance(x, Tensor) and x.numel() == 0:
            what = f"{function.__name__} of an empty axis of {tuple(x.shape)}"
            add_note(error, f"{what} has no right value. {notes.NO_OBJECTS}")
        raise


def rank(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        x, k, dim = operands(function, args, kwargs, "k", "dim")[:3]
        axis = -1 if dim is None else dim
        if isinstance(x, Tensor) and type(axis) is int and -x.dim() <= axis < x.dim():
            count = x.shape[axis]
            if k > count:
                add_note(
                    error,
                    f"{function.__name__} was asked for {int(k):,} of only {count:,} candidates, "
                    f"in {tuple(x.shape)}. Only the code can say what fewer should mean. To keep "
                    f"them all, bound k, as with `min(k, x.size({axis}))`.",
                )
        raise
