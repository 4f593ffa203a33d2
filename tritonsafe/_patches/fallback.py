"""What happens when a patch's code raises. The stock code takes over, under these rules:

- An interruption, or an error that is meant for the caller, ends the call.
- After `Mismatch` or a lack of memory, nothing is switched off.
- After any other error, our code is switched off if the stock code then works. If that raises too,
  the input is at fault.

Code that has changed an argument cannot be followed by other code, so its error gains a note.
"""

from __future__ import annotations

import itertools
import traceback
from typing import Any, Callable, Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from tritonsafe._errors import Mismatch, RequestedError, add_note, has_note, summary
from tritonsafe._patches.usage import FAILED, PatchCall, Usage, current_call
from tritonsafe_kernels.errors import is_from_raise, is_out_of_memory, reraise_interruption

#: A call whose arguments are already bound.
Thunk = Callable[[], Any]

#: These mean a fault in a plugin, even if it raises them itself.
_BUGS = (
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


class Fallback(PatchCall):
    """A context for one call of a patch, which swallows the errors after which stock may take over.

        with Fallback(usage, "the replacement", arguments) as fallback:
            return replacement(*arguments)
        return fallback.run_stock(stock)

    Args:
        description: what the log calls the patch's code.
        arguments: those of the call, which are watched for changes in place.
        author: a function of the plugin. Its package may stop the run with a `raise` statement.
    """

    def __init__(
        self, usage: Usage, description: str, arguments: Sequence[Any], author: object = None
    ) -> None:
        super().__init__(usage)
        self._description, self._arguments, self._author = description, arguments, author
        self._writes = write_counts(arguments)
        self._stock_result: Any = FAILED
        self._fault: str | None = None

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        super().__exit__(kind, error, _)
        try:
            return isinstance(error, Exception) and self._may_fall_back(error)
        finally:
            self.stock_calls.clear()

    def run_stock(self, stock: Thunk) -> Any:
        """The stock code's result. It is not run again if the patch already has that."""
        self.was_left_to_stock = True
        result = stock() if self._stock_result is FAILED else self._stock_result
        if self._fault:
            self.usage.switch_off(f"{self._description} raised {self._fault}")
        return result

    def _may_fall_back(self, error: Exception) -> bool:
        self._stock_result = self._reusable_stock_result()
        if isinstance(error, Mismatch):
            self.usage.left_to_stock(error)
        else:
            reraise_interruption(error)
            is_stocks = id(error) == self.stock_error
            if is_stocks or _is_for_the_caller(error) or _is_refusal(error, self._author):
                return False
            if self._has_changed_something():
                add_note(error, _CANNOT_FALL_BACK.format(self.usage.name))
                return False
            if not _is_too_large(error):
                self._fault = summary(error)
        traceback.clear_frames(error.__traceback__)  # they hold the tensors that did fit
        return True

    def _reusable_stock_result(self) -> Any:
        """That of the patch's only call of the stock code, if it had the caller's own arguments."""
        if len(self.stock_calls) != 1:
            return FAILED
        (made,) = self.stock_calls
        has_same_arguments = list(map(id, made.arguments)) == list(map(id, self._arguments))
        is_unchanged = made.writes == write_counts([made.result])
        return made.result if has_same_arguments and is_unchanged else FAILED

    def _has_changed_something(self) -> bool:
        if self.stock_calls:
            return self._stock_result is FAILED
        return self._writes != write_counts(self._arguments)


class Attempts:
    """The errors of one call's attempts at its result. They hold frames, so this is a context."""

    def __init__(self, op: str, arguments: Sequence[Any] = ()) -> None:
        self.patch_call = current_call(op)
        self.usage: Usage = self.patch_call.usage
        #: Those that are watched for changes in place.
        self.arguments = arguments
        #: By each attempt's key, in order. The stock code's key is "stock".
        self.errors: dict[Hashable, Exception] = {}
        self.has_stock_changed_arguments = False

    def __enter__(self) -> Attempts:
        return self

    def __exit__(self, *_: object) -> None:
        self.errors.clear()

    def ours(self, key: Hashable, run: Thunk) -> Any:
        """The result of a plugin's code, or `FAILED`."""
        writes = write_counts(self.arguments)
        try:
            return run()
        except Mismatch as mismatch:
            self.usage.left_to_stock(mismatch)
            return self._failed(key, mismatch)
        except Exception as error:
            reraise_interruption(error)
            if _is_for_the_caller(error):
                raise
            if writes != write_counts(self.arguments):
                add_note(error, _CANNOT_FALL_BACK.format(self.usage.name))
                raise
            return self._failed(key, error)

    def stock(self, run: Thunk, is_last: bool = False) -> Any:
        """The stock code's result, or `FAILED` if the call is too large and this is not the last.

        Any other error is the input's, and reaches the caller.
        """
        self.patch_call.was_left_to_stock = True
        writes = write_counts(self.arguments)
        try:
            return run()
        except Exception as error:
            if is_last or not _is_too_large(error):
                self.patch_call.stock_error = id(error)
                raise
            self.has_stock_changed_arguments = writes != write_counts(self.arguments)
            return self._failed("stock", error)

    def fault(self, key: Hashable) -> Exception | None:
        """That attempt's error, if it shows a bug. Ask once a later attempt has worked."""
        error = self.errors.get(key)
        if error is None or isinstance(error, Mismatch) or _is_too_large(error):
            return None
        return error

    def out_of_memory(self) -> Exception | None:
        """The last error that says that the call is too large."""
        return next(filter(_is_too_large, reversed(self.errors.values())), None)

    def _failed(self, key: Hashable, error: Exception) -> Any:
        traceback.clear_frames(error.__traceback__)  # they hold the tensors that did fit
        self.errors[key] = error
        return FAILED


def tensors_in(values: Iterable[Any], depth: int = 3) -> Iterator[Tensor]:
    """Those among `values`, and near the top of any lists, tuples and dicts there."""
    for value in itertools.islice(values, 16):
        if issubclass(type(value), Tensor):  # `isinstance` would wake a lazy proxy
            yield value
        elif depth > 1 and type(value) in (list, tuple, dict):
            yield from tensors_in(value.values() if type(value) is dict else value, depth - 1)


def write_counts(values: Sequence[Any]) -> list[int]:
    """How often each tensor has been changed in place. A subclass's own code is not asked."""
    if not values:
        return []
    with torch._C.DisableTorchFunction():
        return [0 if x.is_inference() else x._version for x in tensors_in(values)]


def _is_for_the_caller(error: Exception) -> bool:
    return isinstance(error, RequestedError) or has_note(error)


def _is_too_large(error: Exception) -> bool:
    return is_out_of_memory(error) or (isinstance(error, RuntimeError) and "INT_MAX" in str(error))


def _is_refusal(error: Exception, author: object) -> bool:
    """Whether the author's own package has raised it on purpose, as to refuse bad labels."""
    if author is None or isinstance(error, _BUGS):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    raised_in = str(frame.f_globals.get("__name__")).partition(".")[0]
    written_in = str(getattr(author, "__module__", None)).partition(".")[0]
    return raised_in == written_in and is_from_raise(error)
