"""What the expressions of an `Intercept` or a `Fuse` patch pass through.

While torch records a graph, each hook gives way to the stock code, unless its patch has asked
`torch.compile` to break the graph for it or to trace it.
"""

from __future__ import annotations

import ast
import functools
from typing import Any, Callable

from tritonsafe._dispatch.modes import call_outside_graph, is_capturing, is_dynamo_tracing
from tritonsafe._errors import Mismatch
from tritonsafe._patches import selection
from tritonsafe._patches.fallback import Fallback
from tritonsafe._patches.types import Diagonals, Fuse, Intercept
from tritonsafe._patches.usage import Usage


def select(
    patch: Fuse | Intercept, usage: Usage, definition: ast.FunctionDef
) -> list[tuple[ast.expr, Any]]:
    """The patch's expressions, each with its hook."""
    if isinstance(patch, Intercept):
        return [
            (node, Intercepting(handler, usage))
            for text, handler in patch.handlers.items()
            for node in selection.occurrences(definition, text)
        ]
    if not isinstance(patch, Diagonals):
        found = selection.producer_consumer_pairs(definition, patch.producer, patch.consumer)
        sites = [(making, using, False) for making, using in found]
    elif not (sites := selection.diagonals(definition, patch.producer, patch.consumer)):
        raise Mismatch(f"it passes no `{patch.producer}` matrix straight to `{patch.consumer}`")
    fusing = Fusing(patch.fused, usage)
    return [
        chosen
        for making, using, is_pair in sites
        for chosen in ((making, Deferring(usage, is_pair)), (using, fusing))
    ]


class _ExpressionHook:
    def __reduce__(self) -> Any:
        """In a function that is saved by value, it becomes one that returns its argument."""
        return functools.partial, ({}.get, None)


class Intercepting(_ExpressionHook):
    def __init__(self, handler: Callable[[Any], Any], usage: Usage) -> None:
        self.handler, self.usage = handler, usage

    def __call__(self, value: Any) -> Any:
        if is_capturing() or self.usage.fault:
            return value
        self.usage.calls += 1
        with Fallback(self.usage, "a handler", [value], self.handler) as fallback:
            return self.handler(value)
        return fallback.run_stock(lambda: value)


class _Deferred:
    """A call that has not been made yet.

    It has `device` and `to`, so that a wrapper which retries on the CPU can move it as a tensor.
    It need imitate nothing else, since the caller's syntax tree shows that nothing else reads it.
    """

    def __init__(self, producer: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.producer, self.args = producer, args

    def make(self) -> Any:
        producer = self.producer
        return producer(*self.args)

    @property
    def device(self) -> Any:
        return self.args[0].device

    def to(self, *args: Any, **kwargs: Any) -> _Deferred:
        return _Deferred(self.producer, tuple(arg.to(*args, **kwargs) for arg in self.args))


# The hooks of a `Fuse` patch are callable objects, and return methods. Those are the forms that
# `torch.compile` can trace in every version: torch 2.1 and 2.4 fail on a closure here.


class Deferring(_ExpressionHook):
    """The hook around the producer."""

    def __init__(self, usage: Usage, is_pair: bool) -> None:
        self.usage, self.is_pair = usage, is_pair

    def __call__(self, producer: Callable[..., Any]) -> Callable[..., Any]:
        if self.usage.how_to_run() == "stock":
            return producer
        return FirstOf(producer).defer if self.is_pair else _Producer(producer).defer


class Fusing(_ExpressionHook):
    """The hook around the consumer."""

    def __init__(self, fused: Callable[..., Any], usage: Usage) -> None:
        self.fused, self.usage = fused, usage

    def __call__(self, consumer: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return _Consumer(self, consumer).consume

    def trace(self, consumer: Callable[[Any], Any], call: _Deferred) -> Any:
        """It counts no calls, because each new count would compile the graph again."""
        fused = self.fused
        try:
            result = fused(call.producer, consumer, *call.args)
        except Mismatch:
            result = NotImplemented
        return consumer(call.make()) if result is NotImplemented else result

    def run(self, consumer: Callable[[Any], Any], call: _Deferred) -> Any:
        def stock() -> Any:
            return consumer(call.make())

        if self.usage.fault:
            return stock()
        with Fallback(self.usage, "the fused code", call.args) as fallback:
            result = self.fused(call.producer, consumer, *call.args)
            if result is not NotImplemented:
                if not fallback.was_left_to_stock:
                    self.usage.calls += 1
                return result
        return fallback.run_stock(stock)


class _Producer:
    def __init__(self, producer: Callable[..., Any]) -> None:
        self.producer = producer

    def defer(self, *args: Any) -> _Deferred:
        return _Deferred(self.producer, args)


class FirstOf:
    """A producer that returns a pair, as the fused code is given it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)[0]

    def defer(self, *args: Any) -> tuple[_Deferred, None]:
        return _Deferred(self, args), None


class _Consumer:
    def __init__(self, fusing: Fusing, consumer: Callable[[Any], Any]) -> None:
        self.fusing, self.consumer = fusing, consumer

    def consume(self, value: Any) -> Any:
        fusing, consumer = self.fusing, self.consumer
        if not isinstance(value, _Deferred):  # torch.compile may trace one half and not the other
            return consumer(value)
        if is_dynamo_tracing() and fusing.usage.how_to_run() == "traced":
            return fusing.trace(consumer, value)
        return call_outside_graph(fusing.run, consumer, value)
