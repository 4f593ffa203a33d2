"""What patched code calls. While torch records a graph, each hook gives way to the stock code."""

from __future__ import annotations

from types import FunctionType
from typing import Any, Callable

from tritonsafe import _log
from tritonsafe._code.changes import Hook
from tritonsafe._errors import Mismatch, RequestedError, summary
from tritonsafe._modes import eagerly, hosted, is_capturing
from tritonsafe_kernels.memory import is_out_of_memory


class Usage:
    """What has become of one patch since it was applied."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.calls = 0
        #: Why the patch has switched itself off.
        self.fault: str | None = None
        #: Why it last left a call to the stock code.
        self.mismatch: str | None = None


def replacing(stock: FunctionType, replacement: Callable[..., Any], usage: Usage) -> Hook:
    def hook(*args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return stock(*args, **kwargs)
        usage.calls += 1
        try:
            with hosted:
                return replacement(stock, *args, **kwargs)
        except Mismatch as mismatch:
            usage.mismatch = f"some calls ran the stock code: {mismatch}"
        return stock(*args, **kwargs)

    return hook


def intercepting(handler: Callable[[Any], Any], usage: Usage) -> Hook:
    def hook(value: Any) -> Any:
        if is_capturing():
            return value
        usage.calls += 1
        with hosted:
            return handler(value)

    return hook


class _Deferred:
    """A call that has not been made yet.

    It has `device` and `to`, so that a wrapper which retries on the CPU can move it as a tensor.
    """

    def __init__(self, producer: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.producer, self.args = producer, args

    @property
    def device(self) -> Any:
        return self.args[0].device

    def to(self, *args: Any, **kwargs: Any) -> _Deferred:
        return _Deferred(self.producer, tuple(arg.to(*args, **kwargs) for arg in self.args))


def deferring(producer: Callable[..., Any]) -> Callable[..., Any]:
    return producer if is_capturing() else lambda *args: _Deferred(producer, args)


def fusing(fused: Callable[..., Any], usage: Usage) -> Hook:
    def attempt(consumer: Callable[[Any], Any], call: _Deferred) -> Any:
        result = NotImplemented
        try:
            if usage.fault is None:
                with hosted:
                    result = fused(call.producer, consumer, *call.args)
        except Mismatch as mismatch:
            usage.mismatch = f"some calls ran the stock code: {mismatch}"
        except Exception as error:
            if isinstance(error, RequestedError) or is_out_of_memory(error):
                raise
            # If the stock code raises too, the input is at fault and that is the error.
            result = consumer(call.producer(*call.args))
            usage.fault = f"the stock code runs, because the fused code raised {summary(error)}"
            _log.warn(f"{usage.name}: {usage.fault}")
            return result
        if result is NotImplemented:
            return consumer(call.producer(*call.args))
        usage.calls += 1
        return result

    def hook(consumer: Callable[[Any], Any]) -> Callable[[Any], Any]:
        # torch.compile may trace one half and not the other, so this one accepts either.
        def consume(value: Any) -> Any:
            if isinstance(value, _Deferred):
                return eagerly(attempt, consumer, value)
            return consumer(value)

        return consume

    return hook
