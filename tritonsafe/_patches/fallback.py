"""The one ladder of fallbacks. A call tries its ways to the result in turn, under these rules:

- An interruption, or an error that is meant for the caller, ends the call.
- After `Mismatch` or a lack of memory, the next way runs, and nothing is switched off.
- After any other error the next way runs too. If that works, the first was faulty.

A way that has changed an argument cannot be followed by another, so its error gains a note.
"""

from __future__ import annotations

import itertools
import traceback
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from tritonsafe._errors import Mismatch, RequestedError, add_note, has_note
from tritonsafe._patches.usage import PatchCall, Usage
from tritonsafe_kernels.errors import is_from_raise, is_out_of_memory, reraise_interruption

Way = Callable[[], Any]

#: In the place of a result, from a way that gave none.
FAILED: Any = object()

#: These mean a fault in a plugin, even if it raises them itself.
_FAULTS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    TypeError,
)

_CANNOT_FALL_BACK = (
    "the patch of {0} raised this after it may have changed something, so the stock code cannot "
    "take over. TRITONSAFE_DISABLE={0} switches the patch off."
)


class Ladder:
    """A context for one call. Its errors hold frames, so they are let go when it ends."""

    def __init__(self, call: PatchCall, arguments: Sequence[Any]) -> None:
        self.call, self.arguments = call, arguments
        #: What each way that gave no result raised, in order.
        self.failures: dict[str, Exception] = {}

    def __enter__(self) -> Ladder:
        return self

    def __exit__(self, *_: object) -> None:
        self.failures.clear()

    def attempt(self, name: str, way: Way) -> Any:
        """The result of a way that is a plugin's, or `FAILED`."""
        writes = write_counts(self.arguments)
        try:
            return way()
        except Mismatch as mismatch:
            self.call.usage.left_to_stock(mismatch)
            return self._failed(name, mismatch)
        except Exception as error:
            reraise_interruption(error)
            if self._is_meant_for_the_caller(error):
                raise
            if self._has_changed_something(writes):
                add_note(error, _CANNOT_FALL_BACK.format(self.call.usage.name))
                raise
            return self._failed(name, error)

    def attempt_stock(self, way: Way, may_fail: bool = True) -> Any:
        """The stock code's errors are the input's, unless the input is too large for it."""
        self.call.was_left_to_stock = True
        try:
            return way()
        except Exception as error:
            if may_fail and _is_too_large(error):
                return self._failed("stock", error)
            self.call.stock_error = id(error)
            raise

    def fault(self, name: str) -> Exception | None:
        """Ask once a later way has worked. Had that raised too, the input would be at fault."""
        error = self.failures.get(name)
        if error is None or isinstance(error, Mismatch) or _is_too_large(error):
            return None
        return error

    def shortage(self) -> Exception | None:
        """The last error that says that the call is too large."""
        return next(filter(_is_too_large, reversed(self.failures.values())), None)

    def _failed(self, name: str, error: Exception) -> Any:
        traceback.clear_frames(error.__traceback__)  # they hold the tensors that did fit
        self.failures[name] = error
        return FAILED

    def _is_meant_for_the_caller(self, error: Exception) -> bool:
        return isinstance(error, RequestedError) or has_note(error)

    def _has_changed_something(self, writes: list[int]) -> bool:
        return writes != write_counts(self.arguments)


class PatchLadder(Ladder):
    """A patch, and then the stock code, which the patch may already have called.

    If there is an `author`, its package may stop the run with a `raise`, as to refuse bad labels.
    """

    def __init__(self, usage: Usage, arguments: Sequence[Any], author: object = None) -> None:
        super().__init__(PatchCall(usage), arguments)
        self.author = author

    def run(self, name: str, patch: Way, stock: Way) -> Any:
        with self:
            try:
                with self.call:
                    result = self.attempt(name, patch)
                if result is not FAILED:
                    return result
                result = self._stock_result()
            finally:
                self.call.stock_calls.clear()
            self.call.was_left_to_stock = True
            if result is FAILED:
                result = stock()
            if fault := self.fault(name):
                self.call.usage.switch_off(name, fault)
            return result

    def _stock_result(self) -> Any:
        """That of the patch's only call of the stock code, if it was the caller's own call."""
        made = self.call.stock_calls
        is_usable = (
            len(made) == 1
            and made[0].result is not FAILED
            and list(map(id, made[0].arguments)) == list(map(id, self.arguments))
            and made[0].writes == write_counts([made[0].result])
        )
        return made[0].result if is_usable else FAILED

    def _is_meant_for_the_caller(self, error: Exception) -> bool:
        return (
            super()._is_meant_for_the_caller(error)
            or id(error) == self.call.stock_error
            or (self.author is not None and _is_refusal(error, self.author))
        )

    def _has_changed_something(self, writes: list[int]) -> bool:
        if self.call.stock_calls:
            return self._stock_result() is FAILED
        return super()._has_changed_something(writes)


def tensors_in(values: Any, depth: int = 3) -> Iterator[Tensor]:
    """It looks a little way into containers."""
    for value in itertools.islice(values, 16):
        if issubclass(type(value), Tensor):  # `isinstance` would wake a lazy proxy
            yield value
        elif depth > 1 and type(value) in (list, tuple, dict):
            yield from tensors_in(value.values() if type(value) is dict else value, depth - 1)


def write_counts(values: Any) -> list[int]:
    """How often each tensor has been changed in place. A subclass's own code is not asked."""
    with torch._C.DisableTorchFunction():
        return [0 if x.is_inference() else x._version for x in tensors_in(values)]


def _is_too_large(error: Exception) -> bool:
    return is_out_of_memory(error) or (isinstance(error, RuntimeError) and "INT_MAX" in str(error))


def _is_refusal(error: Exception, author: object) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    modules = frame.f_globals.get("__name__"), getattr(author, "__module__", None)
    return (
        not isinstance(error, _FAULTS)
        and len({str(module).partition(".")[0] for module in modules}) == 1
        and is_from_raise(error)
    )
