"""A `collate_fn` for samples with ragged fields."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, Callable, Mapping, MutableMapping, Sequence, Union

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

_LAYOUTS = ("pad", "pack", "list", "stack")
_NUMBERS = (int, float, complex, np.number, np.bool_)


class Collate:
    """A picklable `collate_fn` for nested samples, in which a field's layout never changes.

    Dicts, tuples, lists and dataclasses keep their structure. Numbers and scalar tensors are
    stacked. Other tensors and arrays get `layout`, whether or not this batch is ragged:

    - `"pad"` gives a `Padded`, filled out with `padding_value`;
    - `"pack"` gives a `Packed`;
    - `"list"` leaves the samples' values in a list;
    - `"stack"` gives a plain tensor, and raises if the shapes differ.

    Anything else stays a list, and so does a Python list inside a sample, whose length may vary.

    `fields` sets the layout of single fields, or gives a function of the samples' values. A field
    is named by its key or position, or by its path, such as `"1.boxes"`.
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
        self._no_rows: dict[str, tuple[torch.Size, torch.dtype]] = {}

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
        if isinstance(first, Mapping):
            columns = _columns(values, path)
            return _mapping_like(
                first, {name: child(name, column) for name, column in columns.items()}
            )
        if dataclasses.is_dataclass(first) and not isinstance(first, type):
            result = copy.copy(first)
            for field in dataclasses.fields(first):
                items = [getattr(value, field.name) for value in values]
                object.__setattr__(result, field.name, child(field.name, items))
            return result
        if isinstance(first, tuple) or (isinstance(first, list) and not path):
            lengths = [len(v) if isinstance(v, (tuple, list)) else v for v in values]
            _require_same(path, "length", lengths)
            names = getattr(first, "_fields", range(len(first)))
            items = [child(name, column) for name, column in zip(names, zip(*values))]
            return getattr(first, "_make", type(first))(items)
        try:
            return self._leaf(values, path, chosen)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot collate {_named(path)}: {error}") from None

    def _leaf(self, values: Sequence[Any], path: str, chosen: str | None) -> Any:
        kinds = set(map(type, values))
        if all(issubclass(kind, _NUMBERS) for kind in kinds):
            numbers = torch.from_numpy(np.array(values))
            is_narrowed = type(values[0]) is int and numbers.dtype == torch.int32  # on Windows
            return numbers.long() if is_narrowed else numbers
        if chosen is None and not any(map(_is_array, values)):
            return list(values)
        tensors = values if kinds == {Tensor} else [*map(_as_tensor, values)]
        layout = chosen or self._layout
        if all(x.dim() == 0 for x in tensors):
            layout = "stack"
        if layout == "list":
            return list(values)
        tensors = self._shaped(tensors, path)
        if layout == "pack":
            return pack(tensors, backend=self._backend)
        if layout == "stack":
            _require_same("", "shape", [tuple(x.shape) for x in common_form(tensors)[0]])
            return stack(tensors, backend=self._backend).data
        return stack(tensors, padding_value=self._padding_value, backend=self._backend)

    def _shaped(self, tensors: Sequence[Tensor], path: str) -> Sequence[Tensor]:
        """A batch with nothing but bare `(0,)` takes the shape that the field last had."""
        model = next((x for x in tensors if x.shape != (0,)), None)
        if model is not None:
            self._no_rows[path] = model.shape[1:], model.dtype
        elif path in self._no_rows:
            row, dtype = self._no_rows[path]
            return [x.reshape(0, *row).to(dtype) for x in tensors]
        return tensors


def collate(batch: Sequence[Any], *, backend: str | None = None) -> Any:
    """`Collate()` as a function: each field that holds tensors or arrays becomes a `Padded`."""
    return Collate(backend=backend)(batch)


def _columns(samples: Sequence[Any], path: str) -> dict[Any, list[Any]]:
    """Each key's values, in mappings that must all have the same keys."""
    first = samples[0]
    if set(map(type, samples)) == {dict} and set(map(len, samples)) == {len(first)}:
        try:
            return {name: [sample[name] for sample in samples] for name in first}
        except KeyError:
            pass
    _require_same(path, "keys", [set(s) if isinstance(s, Mapping) else s for s in samples])
    return {name: [sample[name] for sample in samples] for name in first}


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
    if isinstance(value, (list, *_NUMBERS)):
        return torch.tensor(value, device="cpu")
    raise TypeError(f"expected tensors, arrays or lists of numbers, got {type(value).__name__}")


def _mapping_like(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if type(model) is dict or not isinstance(model, MutableMapping):
        return items
    result = copy.copy(model)
    result.update(items)
    return result


def _named(path: str) -> str:
    return f"field {path!r}" if path else "the batch"


def _require_same(path: str, what: str, found: Sequence[Any]) -> None:
    for number, other in enumerate(found):
        if type(other) is not type(found[0]) or other != found[0]:
            raise ValueError(
                f"samples must have the same {what}{f' in field {path!r}' if path else ''}, but "
                f"sample 0 has {found[0]!r:.200} and sample {number} has {other!r:.200}"
            )
