"""A `collate_fn` for samples with ragged fields."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from typing import Any, Callable, ClassVar, Mapping, MutableMapping, Sequence, Tuple, Union

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from tritonsafe._dispatch.modes import called_by_framework
from tritonsafe._dispatch.registry import resolve_backend
from tritonsafe._ops.arguments import require_choice
from tritonsafe._ops.stack import common_form, pack, stack
from tritonsafe_kernels.memory import sharing

Layout = Union[str, Callable[[Sequence[Any]], Any]]

_RowAndDtype = Tuple[Sequence[int], torch.dtype]

_LAYOUTS = ("pad", "pack", "list", "stack")
_NUMBERS = (int, float, complex, np.number, np.bool_)


class Collate:
    """A picklable `collate_fn` for nested samples, in which a field's layout never changes.

    Dicts, tuples and dataclasses keep their structure, as does a sample that is itself a list. A
    `torch.Size` becomes a plain tuple. Numbers and scalar tensors are stacked. Other tensors and
    arrays get `layout`, whether or not this batch is ragged:

    - `"pad"` gives a `Padded`, filled out with `padding_value`;
    - `"pack"` gives a `Packed`;
    - `"list"` leaves the samples' values in a list;
    - `"stack"` gives a plain tensor, and raises if the shapes differ.

    Anything else stays a list: a field whose kind varies, such as a tuple or None, and a Python
    list inside a sample, whose length may vary, unless `fields` gives it a layout.

    `fields` sets the layout of single fields, or gives a function of the samples' values. A field
    is named by its key or position, or by its path, such as `"1.boxes"`.

    If a field is empty in every sample of a batch, it gets the dtype that it last had in this
    process, and a bare `(0,)` gets the last row shape too. Until the field has had values, it stays
    as it is.

    In workers, results are built in shared memory and CUDA is not started. `pin_memory=True` works.
    """

    def __init__(
        self,
        layout: str = "pad",
        *,
        fields: Mapping[str | int, Layout] | None = None,
        padding_value: complex = 0,
        backend: str | None = None,
    ) -> None:
        require_choice("layout", layout, *_LAYOUTS)
        resolve_backend(backend)
        self._fields = {str(name): chosen for name, chosen in (fields or {}).items()}
        for name, chosen in self._fields.items():
            if not callable(chosen):
                require_choice(f"fields[{name!r}]", chosen, *_LAYOUTS)
        self._layout, self._padding_value, self._backend = layout, padding_value, backend
        # Each field's last row shape and dtype. Stored instances hold it under this name.
        self._no_rows: dict[str, _RowAndDtype] = {}

    def __call__(self, batch: Sequence[Any]) -> Any:
        if not isinstance(batch, (list, tuple)) or not batch:
            raise ValueError(f"batch must be a list of at least one sample, got {batch!r:.60}")
        seen: set[str] = set()
        # In a worker, results are built in shared memory, and so reach the trainer without a copy.
        with called_by_framework, sharing(get_worker_info() is not None):
            result = self._collate(batch, "", "", None, seen)
        if unknown := self._fields.keys() - seen:
            raise ValueError(
                f"fields names {sorted(unknown)}, which the samples do not have; "
                f"they have {sorted(seen - {''})}"
            )
        return result

    def _collate(
        self, values: Sequence[Any], path: str, key: str, chosen: Layout | None, seen: set[str]
    ) -> Any:
        seen.update((path, key))
        chosen = self._fields.get(path) or self._fields.get(key) or chosen
        if callable(chosen):
            return chosen(list(values))
        if chosen == "list":
            return list(values)

        def child(name: Any, items: Sequence[Any]) -> Any:
            return self._collate(
                items, f"{path}.{name}" if path else str(name), str(name), chosen, seen
            )

        first = values[0]
        if all(isinstance(value, (dict, Mapping)) for value in values):
            _require_same(path, "keys", [set(value) for value in values])
            columns = {name: child(name, [value[name] for value in values]) for name in first}
            return _mapping_like(first, columns)
        if all(dataclasses.is_dataclass(type(value)) for value in values):
            result = copy.copy(first)
            for field in dataclasses.fields(first):
                items = [getattr(value, field.name) for value in values]
                object.__setattr__(result, field.name, child(field.name, items))
            return result
        if all(isinstance(value, tuple if path else (tuple, list)) for value in values):
            _require_same(path, "length", [len(value) for value in values])
            names = getattr(first, "_fields", range(len(first)))
            return _sequence_like(first, [child(*named) for named in zip(names, zip(*values))])
        try:
            return self._leaf(values, path, chosen)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot collate {_named(path)}: {error}") from None

    def _leaf(self, values: Sequence[Any], path: str, chosen: str | None) -> Any:
        if all(isinstance(value, _NUMBERS) for value in values):
            numbers = torch.from_numpy(np.array(values))
            is_narrowed = type(values[0]) is int and numbers.dtype == torch.int32  # on Windows
            return numbers.long() if is_narrowed else numbers
        if chosen is None and not any(map(_is_array, values)):
            return list(values)
        tensors: Sequence[Tensor] = [_as_tensor(value) for value in values]
        layout = chosen or self._layout
        if all(x.dim() == 0 for x in tensors):
            layout = "stack"
        if layout == "list":
            return list(values)
        tensors = self._like_earlier_batches(tensors, path)
        if layout == "pack":
            return pack(tensors, backend=self._backend)
        if layout == "stack":
            _require_same("", "shape", common_form(tensors)[1])
            return stack(tensors, backend=self._backend).data
        return stack(tensors, padding_value=self._padding_value, backend=self._backend)

    def _like_earlier_batches(self, tensors: Sequence[Tensor], path: str) -> Sequence[Tensor]:
        """A batch with no values takes the field's last dtype, and a bare `(0,)` its row shape."""
        if model := _row_and_dtype(tensors):
            self._no_rows[path] = model
            return tensors
        shaped = next((x for x in tensors if x.shape != (0,)), None)
        if shaped is not None:
            row, dtype = self._no_rows.setdefault(path, (shaped.shape[1:], shaped.dtype))
            return [x.to(dtype) for x in tensors]
        if path in self._no_rows:
            row, dtype = self._no_rows[path]
            return [x.reshape(0, *row).to(dtype) for x in tensors]
        return tensors


class _SharedCollate(Collate):
    """What `collate` uses. Its one memory serves every loader, so it is trusted less.

    Only NumPy's default dtype gives way to it, in a field with the same path and row shape.
    """

    _last: ClassVar[dict[str, _RowAndDtype]] = {}

    def _like_earlier_batches(self, tensors: Sequence[Tensor], path: str) -> Sequence[Tensor]:
        if model := _row_and_dtype(tensors):
            self._last[path] = model
            return tensors
        row, dtype = self._last.get(path, ((), torch.float64))
        return [
            x.to(dtype) if (x.shape[1:], x.dtype) == (row, torch.float64) else x for x in tensors
        ]


def collate(batch: Sequence[Any], *, backend: str | None = None) -> Any:
    """`Collate()` as a function: each field that holds tensors or arrays becomes a `Padded`.

    It cannot tell one loader from another. So a field that is empty in every sample gets its last
    dtype only if it is float64, NumPy's default, and has the same path and row shape as before.
    """
    return _SharedCollate(backend=backend)(batch)


def _row_and_dtype(tensors: Sequence[Tensor]) -> _RowAndDtype | None:
    """Of the first tensor that holds values, if any does."""
    return next(((x.shape[1:], x.dtype) for x in tensors if x.numel()), None)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    )


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray):  # torch takes no negative strides, which flips produce
        usable = value.flags.writeable and min(value.strides, default=0) >= 0
        return torch.from_numpy(value if usable else value.copy())
    if isinstance(value, (list, tuple, *_NUMBERS)):
        return torch.tensor(value, device="cpu")
    raise TypeError(f"expected tensors, arrays or lists of numbers, got {type(value).__name__}")


def _mapping_like(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if type(model) is dict or not isinstance(model, MutableMapping):
        return items
    result = copy.copy(model)
    result.update(items)
    return result


def _sequence_like(model: Any, items: list[Any]) -> Any:
    """A plain tuple stands in for a type that cannot hold the items, such as `torch.Size`."""
    if not isinstance(model, torch.Size):  # it would take tensors of one element
        with contextlib.suppress(TypeError, ValueError):
            return getattr(model, "_make", type(model))(items)
    return tuple(items)


def _named(path: str) -> str:
    return f"field {path!r}" if path else "the batch"


def _require_same(path: str, what: str, found: Sequence[Any]) -> None:
    for number, other in enumerate(found):
        if other != found[0]:
            raise ValueError(
                f"samples must have the same {what}{f' in field {path!r}' if path else ''}, but "
                f"sample 0 has {found[0]!r:.200} and sample {number} has {other!r:.200}"
            )
