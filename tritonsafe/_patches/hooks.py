"""What patched code calls.

While torch records a graph, each hook gives way to the stock code, unless its patch has asked
`torch.compile` to break the graph for it or to trace it.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any, Callable

from tritonsafe._code.changes import Hook
from tritonsafe._dispatch.modes import (
    call_outside_graph,
    called_by_framework,
    how_to_run,
    is_capturing,
    is_dynamo_tracing,
)
from tritonsafe._errors import Mismatch, RequestedError, summary
from tritonsafe._reporting import log
from tritonsafe_kernels.memory import is_out_of_memory


class Usage:
    """What has become of one patch since it was applied."""

    def __init__(self, name: str, under_compile: str = "stock") -> None:
        self.name, self.under_compile = name, under_compile
        self.calls = 0
        #: Why the patch has switched itself off.
        self.fault: str | None = None
        #: Why it last left a call to the stock code.
        self.mismatch: str | None = None


def _how_to_run(usage: Usage) -> str:
    if usage.under_compile == "stock":
        return "stock" if is_capturing() else "eager"
    return how_to_run(usage.name, usage.under_compile == "trace")


def replacing(stock: FunctionType, replacement: Callable[..., Any], usage: Usage) -> Hook:
    def attempt(args: Any, kwargs: Any) -> Any:
        usage.calls += 1
        try:
            with called_by_framework:
                return replacement(stock, *args, **kwargs)
        except Mismatch as mismatch:
            usage.mismatch = f"some calls ran the stock code: {mismatch}"
        return stock(*args, **kwargs)

    def hook(*args: Any, **kwargs: Any) -> Any:
        way = _how_to_run(usage)
        if way == "stock":
            return stock(*args, **kwargs)
        if way == "traced":
            try:
                return replacement(stock, *args, **kwargs)
            except Mismatch:
                return stock(*args, **kwargs)
        return (
            attempt(args, kwargs)
            if usage.under_compile == "stock"
            else call_outside_graph(attempt, args, kwargs)
        )

    return hook


def intercepting(handler: Callable[[Any], Any], usage: Usage) -> Hook:
    def hook(value: Any) -> Any:
        if is_capturing():
            return value
        usage.calls += 1
        with called_by_framework:
            return handler(value)

    return hook


class _Deferred:
    """A call that has not been made yet.

    It has `device` and `to`, so that a wrapper which retries on the CPU can move it as a tensor.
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


class Deferring:
    """The hook around the producer."""

    def __init__(self, usage: Usage) -> None:
        self.usage = usage

    def __call__(self, producer: Callable[..., Any]) -> Callable[..., Any]:
        return producer if _how_to_run(self.usage) == "stock" else _Producer(producer).defer


class Fusing:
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

    def attempt(self, consumer: Callable[[Any], Any], call: _Deferred) -> Any:
        usage, result = self.usage, NotImplemented
        try:
            if usage.fault is None:
                with called_by_framework:
                    result = self.fused(call.producer, consumer, *call.args)
        except Mismatch as mismatch:
            usage.mismatch = f"some calls ran the stock code: {mismatch}"
        except Exception as error:
            if isinstance(error, RequestedError) or is_out_of_memory(error):
                raise
            # If the stock code raises too, the input is at fault and that is the error.
            result = consumer(call.make())
            usage.fault = f"the stock code runs, because the fused code raised {summary(error)}"
            log.warn(f"{usage.name}: {usage.fault}")
            return result
        if result is NotImplemented:
            return consumer(call.make())
        usage.calls += 1
        return result


class _Producer:
    def __init__(self, producer: Callable[..., Any]) -> None:
        self.producer = producer

    def defer(self, *args: Any) -> _Deferred:
        return _Deferred(self.producer, args)


class _Consumer:
    def __init__(self, fusing: Fusing, consumer: Callable[[Any], Any]) -> None:
        self.fusing, self.consumer = fusing, consumer

    def consume(self, value: Any) -> Any:
        fusing, consumer = self.fusing, self.consumer
        if not isinstance(value, _Deferred):  # torch.compile may trace one half and not the other
            return consumer(value)
        if is_dynamo_tracing() and _how_to_run(fusing.usage) == "traced":
            return fusing.trace(consumer, value)
        return call_outside_graph(fusing.attempt, consumer, value)
