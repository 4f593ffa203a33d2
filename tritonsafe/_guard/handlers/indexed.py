"""An index or mask, or the values to write, on another device than the tensor."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe._guard.faults import describe, is_across_devices, operands, repair
from tritonsafe._ops.index import gather, index_select
from tritonsafe._reporting import notes
from tritonsafe_kernels.index.keys import moved, tensors_in

#: These check the range of the index, where a GPU would hit an assert.
_OURS: dict[str, Callable[..., Tensor]] = {"gather": gather, "index_select": index_select}


def on_one_device(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        name, x = function.__name__, _subject(function, args, kwargs)
        given = list(tensors_in([*args, *kwargs.values()]))
        if name == "tensor_split" and "to be on cpu" in str(error):
            x, device = operands(function, args, kwargs)[0], torch.device("cpu")
        elif x is not None and is_across_devices(error, x, given):
            device = x.device
        else:
            notes.add_by_message(error)
            raise

        def move(value: Any) -> Any:
            return value if value is x else moved(value, device)

        def mend() -> Any:
            if name in _OURS and kwargs.keys() <= {"input", "dim", "index"}:
                return _OURS[name](*operands(function, args, kwargs, "dim", "index"))
            return function(*map(move, args), **{key: move(kwargs[key]) for key in kwargs})

        strays = ", ".join(describe(y) for y in given if y is not x and y.device != device)
        return repair(name, f"{describe(x)} given {strays}; moved to {device}", error, mend)


def _subject(function: Any, args: Any, kwargs: Any) -> Any:
    """The tensor on whose device the result belongs, or None if that is in doubt."""
    subjects = operands(function, args, kwargs)[:1]
    if function.__name__ == "where":
        is_method = function is not torch.where  # x.where(mask, y), and torch.where(mask, x, y)
        names = ("condition", "other") if is_method else ("input", "other")
        first, second, other = operands(function, args, kwargs, *names)[:3]
        subjects = [first if is_method else second, other]
    tensors = [x for x in (*subjects, kwargs.get("out")) if isinstance(x, Tensor)]
    if len(tensors) > 1:  # torch takes a number from the CPU anywhere
        tensors = [x for x in tensors if x.dim() or x.device.type != "cpu"] or tensors
    return tensors[0] if len({x.device for x in tensors}) == 1 else None
