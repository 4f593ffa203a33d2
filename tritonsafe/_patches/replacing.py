"""What runs in the place of a replaced function, and surviving a faulty replacement."""

from __future__ import annotations

import dis
import itertools
from types import FunctionType
from typing import Any, Callable, Iterator

from torch import Tensor

from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._errors import Mismatch, RequestedError, add_note, has_note
from tritonsafe._patches.usage import PatchCall, Usage, current_call
from tritonsafe_kernels.memory import is_out_of_memory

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


def is_intended(error: Exception, function: Callable[..., Any]) -> bool:
    """Whether `error` must reach the caller, because the stock code is no answer to it.

    That includes one that `function`'s package has raised on purpose, as to refuse bad labels.
    """
    if isinstance(error, RequestedError) or is_out_of_memory(error) or has_note(error):
        return True
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    modules = last.tb_frame.f_globals.get("__name__"), getattr(function, "__module__", None)
    return (
        not isinstance(error, _FAULTS)
        and len({str(module).partition(".")[0] for module in modules}) == 1
        and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    )


def write_counts(values: Any, depth: int = 3) -> Iterator[int]:
    """How often each tensor has been changed in place. It looks a little way into containers."""
    for value in itertools.islice(values, 16):
        if isinstance(value, Tensor):
            yield 0 if value.is_inference() else value._version
        elif depth > 1 and type(value) in (list, tuple, dict):
            yield from write_counts(value.values() if type(value) is dict else value, depth - 1)


class _StockCall:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arguments = (*args, *kwargs.values())
        #: Holding the error itself would make a cycle, and keep its frames' tensors alive.
        self.error_id: int | None = None
        self.result: Any = None
        self.writes: list[int] = []


class _WatchedStock:
    """The stock function as a replacement is given it, which keeps a record of each call."""

    def __init__(self, function: FunctionType) -> None:
        self.__func__ = self.__wrapped__ = function

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType  # for isinstance and inspect

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__func__"), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        record = _StockCall(args, kwargs)
        current_call().stock_calls[1:] = [record]  # the first and the last are enough
        try:
            record.result = self.__func__(*args, **kwargs)
        except BaseException as error:
            record.error_id = id(error)
            raise
        record.writes = list(write_counts([record.result]))
        return record.result


class Replacing:
    """The hook of a `Replace` patch."""

    def __init__(self, stock: FunctionType, replacement: Callable[..., Any], usage: Usage) -> None:
        self.stock, self.replacement, self.usage = stock, replacement, usage
        self.watched_stock = _WatchedStock(stock)

    def __reduce__(self) -> Any:
        """A function that is saved by value takes the stock code with it, and none of ours."""
        return {}.get, (None, self.stock)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        stock, replacement, way = self.stock, self.replacement, self.usage.how_to_run()
        if way == "stock" or self.usage.fault:
            return stock(*args, **kwargs)
        if way == "traced":
            try:
                return replacement(stock, *args, **kwargs)
            except Mismatch:
                return stock(*args, **kwargs)
        if self.usage.under_compile == "stock":
            return self.attempt(args, kwargs)
        return call_outside_graph(self.attempt, args, kwargs)

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        usage, call, fault = self.usage, PatchCall(self.usage), None
        usage.calls += 1
        arguments = (*args, *kwargs.values())
        writes = list(write_counts(arguments))
        try:
            with call:
                return self.replacement(self.watched_stock, *args, **kwargs)
        except Mismatch as mismatch:
            usage.left_to_stock(mismatch)
        except Exception as error:
            made = call.stock_calls
            if is_intended(error, self.replacement) or (made and made[-1].error_id == id(error)):
                raise
            if len(made) == 1 and _is_what_stock_alone_gives(made[0], arguments):
                usage.switch_off("the replacement", error)
                return made[0].result
            if made or writes != list(write_counts(arguments)):
                add_note(error, _CANNOT_FALL_BACK.format(usage.name))
                raise
            fault = error.with_traceback(None)
        finally:
            call.stock_calls.clear()
        result = self.stock(*args, **kwargs)  # if this raises too, the input is at fault
        if fault:
            usage.switch_off("the replacement", fault)
        return result


_CANNOT_FALL_BACK = (
    "the patch of {0} raised this after it may have changed something, so the stock code cannot "
    "take over. TRITONSAFE_DISABLE={0} switches the patch off."
)


def _is_what_stock_alone_gives(made: _StockCall, arguments: tuple[Any, ...]) -> bool:
    return (
        made.error_id is None
        and list(map(id, made.arguments)) == list(map(id, arguments))
        and made.writes == list(write_counts([made.result]))
    )
