"""What runs in the place of a replaced function."""

from __future__ import annotations

from functools import partial
from types import FunctionType
from typing import Any, Callable, cast

from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._errors import Mismatch
from tritonsafe._patches.fallback import Fallback, write_counts
from tritonsafe._patches.usage import StockCall, Usage, current_call

Function = Callable[..., Any]


class Replacing:
    """The hook of a `Replace` patch."""

    def __init__(self, stock: FunctionType, replacement: Function, usage: Usage) -> None:
        self.stock, self.replacement, self.usage = stock, replacement, usage
        self.watched_stock = _WatchedStock(stock)

    def __reduce__(self) -> Any:
        """A function that is saved by value takes the stock code with it, and none of ours."""
        return {}.get, (None, self.stock)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        stock, replacement, mode = self.stock, self.replacement, self.usage.how_to_run()
        if mode == "stock" or self.usage.fault:
            return stock(*args, **kwargs)
        if mode == "traced":
            try:
                return replacement(stock, *args, **kwargs)
            except Mismatch:
                return stock(*args, **kwargs)
        if self.usage.under_compile == "stock":
            return self.run(args, kwargs)
        return call_outside_graph(self.run, args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.usage.calls += 1
        arguments = (*args, *kwargs.values())
        with Fallback(self.usage, "the replacement", arguments, self.replacement) as fallback:
            return self.replacement(self.watched_stock, *args, **kwargs)
        return fallback.run_stock(partial(self.stock, *args, **kwargs))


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
        call, record = current_call(), StockCall((*args, *kwargs.values()))
        call.stock_calls[1:] = [record]
        try:
            record.result = self.__func__(*args, **kwargs)
        except BaseException as error:
            call.stock_error = id(error)
            raise
        record.writes = write_counts([record.result])
        return record.result


def unwatched(stock: Function) -> FunctionType:
    """The function behind a replacement's `stock`, for calls on pieces or probes.

    A call of `stock` itself with other arguments forbids falling back to the stock code.
    """
    return cast(FunctionType, getattr(stock, "__func__", stock))


def with_fallback(replacement: Function, stock: Function) -> Function:
    """For a handler of an `Intercept`: a function that runs `replacement(stock, *arguments)`.

    It is called once the handler has returned, so it brings the patch's fallback with it.
    """
    usage = current_call().usage

    def replaced(*args: Any, **kwargs: Any) -> Any:
        with Fallback(usage, "the replacement", args) as fallback:
            return replacement(stock, *args, **kwargs)
        return fallback.run_stock(partial(stock, *args, **kwargs))

    return replaced
