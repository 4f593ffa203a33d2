"""What runs in the place of a replaced function."""

from __future__ import annotations

from types import FunctionType
from typing import Any, Callable

from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._errors import Mismatch
from tritonsafe._patches.fallback import FAILED, PatchLadder, write_counts
from tritonsafe._patches.usage import Usage, current_call


class _StockCall:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arguments = (*args, *kwargs.values())
        self.result: Any = FAILED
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
        call, record = current_call(), _StockCall(args, kwargs)
        call.stock_calls[1:] = [record]  # the first and the last are enough
        try:
            record.result = self.__func__(*args, **kwargs)
        except BaseException as error:
            call.stock_error = id(error)
            raise
        record.writes = write_counts([record.result])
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
        self.usage.calls += 1
        return PatchLadder(self.usage, (*args, *kwargs.values()), self.replacement).run(
            "the replacement",
            lambda: self.replacement(self.watched_stock, *args, **kwargs),
            lambda: self.stock(*args, **kwargs),
        )
