"""What runs in the place of a function that is `InPieces`."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any, Callable, Hashable, TypeVar

import numpy as np
import torch

from tritonsafe import _settings
from tritonsafe._code import changes
from tritonsafe._dispatch import random_state
from tritonsafe._patches.fallback import write_counts
from tritonsafe._patches.pieces.chunking import risky_lengths
from tritonsafe._patches.pieces.joining import join_pieces
from tritonsafe._patches.pieces.rows import CallRows, Rows
from tritonsafe._patches.replacing import Replacing
from tritonsafe._patches.rescue import Workload, stock_or_rescue
from tritonsafe._patches.types import InPieces, parameters_of
from tritonsafe._patches.usage import Usage
from tritonsafe_kernels.errors import ignoring

F = TypeVar("F", bound=Callable[..., Any])

#: Without a `need`, a call of this many rows is weighed by running two of them.
_WORTH_WEIGHING = 32

#: It is then taken to need this many bytes for each value that a row has in it or in its result.
_BYTES_PER_VALUE = 12

_MOST_WEIGHTS = 1024


class Piecewise:
    """The replacement for one patch."""

    def __init__(self, patch: InPieces, function: FunctionType) -> None:
        code = function.__code__
        self.patch, self.function, self.splits = patch, function, patch.splits()
        self.positional = code.co_varnames[: code.co_argcount]
        self.needs = parameters_of(patch.need) if patch.need else ()
        self.weights: dict[Hashable, float] = {}

    def __call__(self, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        function, surplus = self.function, args[len(self.positional) :]
        given = CallRows({**dict(zip(self.positional, args)), **kwargs}, self.splits)

        def run(named: dict[str, Any]) -> Any:
            rest = {name: x for name, x in named.items() if name not in self.positional}
            return function(*map(named.get, self.positional), *surplus, **rest)

        def rescue() -> Any:
            patch, pieces = self.patch, _Pieces(run, given)
            each = self._need(given.part(slice(1))) if patch.need else self._weight(given, run)
            least = patch.least if isinstance(patch.least, int) else patch.least(function)
            avoid = risky_lengths(given.named) - {1}
            result = join_pieces(pieces, given.count, each, device, least, patch.advice, avoid)
            pieces.write_back()
            return result

        need, device = 0.0, given.device()
        if given.count and self.patch.need:
            with ignoring(AttributeError, LookupError, TypeError, ValueError):  # stock will say why
                need = self._need(given.named)
        elif given.count >= _WORTH_WEIGHING and device.type == "cpu":
            need = given.count * self._weight(given, run)
        longest = self.splits[given.lengths.index(given.count)]
        name = (longest.key or longest.name).replace("self", function.__qualname__.split(".")[0])
        size = f"{given.count:,} rows of {name}"
        workload = Workload(function.__name__, size, need, device, given.objects())
        stock = functools.partial(function, *args, **kwargs)
        return stock_or_rescue(workload, stock, rescue, arguments=(*args, *kwargs.values()))

    def _need(self, named: dict[str, Any]) -> float:
        need: Any = self.patch.need
        return float(need(*(named[name] for name in self.needs)))

    def _weight(self, given: CallRows, run: Callable[[dict[str, Any]], Any]) -> float:
        """One row's need. It is remembered for calls of the same shapes and plain arguments."""
        with ignoring(Exception):  # the call itself will say what is wrong
            two = given.part(slice(2))
            if (key := _outline(list(two.values()))) not in self.weights:
                if len(self.weights) > _MOST_WEIGHTS:
                    self.weights.clear()
                with random_state.undone(), torch.no_grad():
                    made = _values(run(given.part([0, 1])))
                taken = _values([two[x.name] for x in self.splits])
                self.weights[key] = _BYTES_PER_VALUE * max(taken, made) / 2
            return self.weights[key]
        return 0


class _Pieces:
    """Calls the function on some rows. mmdet's pasting also rescales its boxes, in place.

    The samples, which are copies, show such an argument. Its rows are then changed only once all
    the pieces have worked, since smaller ones may have to start again.
    """

    def __init__(self, run: Callable[[dict[str, Any]], Any], given: CallRows) -> None:
        self.run, self.given = run, given
        self.changed: set[str] = set()
        self.pending: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __call__(self, rows: Rows) -> Any:
        named = self.given.part(rows)
        if isinstance(rows, slice):
            copies = {name: named[name].clone() for name in self.changed}
            self.pending += [(named[name], copy) for name, copy in copies.items()]
            return self.run({**named, **copies})
        self.pending.clear()
        own = [x.name for x in self.given.splits if isinstance(named[x.name], torch.Tensor)]
        before = {name: write_counts([named[name]]) for name in own}
        result = self.run(named)
        self.changed.update(name for name in own if write_counts([named[name]]) != before[name])
        return result

    def write_back(self) -> None:
        for rows, copy in self.pending:
            rows.copy_(copy)


def _outline(x: Any) -> Hashable:
    if isinstance(x, (list, tuple, dict)):
        return tuple(map(_outline, x.values() if isinstance(x, dict) else x))
    return x if isinstance(x, (int, float, str)) else str(getattr(x, "shape", type(x)))


def _values(x: Any) -> int:
    if isinstance(x, (list, tuple, dict)):
        return sum(map(_values, x.values() if isinstance(x, dict) else x))
    return int(np.prod(getattr(x, "shape", 1), dtype=np.int64))


def in_pieces(split: str, need: Callable[..., float] | None = None) -> Callable[[F], F]:
    """A decorator: when the function does not fit in memory, run it on some rows at a time.

    The function must keep no state, change no argument, and treat each row on its own. It is
    changed in place, as by `guard`, and runs as it is written while it fits.

    Args:
        split: the parameters that have a row for each object, such as `"masks boxes"`. They may
            be tensors, NumPy arrays or lists. `"masks:1"` has its rows on axis 1.
        need: the function's peak in bytes, from those of its parameters that this one names. By
            default, a large call on a CPU is weighed by running two of its rows first.
    """
    patch = InPieces("user:function", "it may not fit in memory", split, need)

    def decorate(target: F) -> F:
        functions = [] if isinstance(target, type) else changes.functions_of(target)
        if not functions:
            raise TypeError(f"expected a Python function, got {type(target).__name__}")
        function = functions[0]
        if reason := patch.why_not_for(changes.stock_copy(function)):
            raise ValueError(f"{function.__qualname__} cannot run in pieces: {reason}")
        if _settings.current.disable is not True:
            usage = Usage(f"{function.__module__}:{function.__qualname__}")
            changes.undo(function, "in_pieces")
            changes.replace(
                function, "in_pieces", lambda x: Replacing(x, Piecewise(patch, x), usage)
            )
        return target

    return decorate
