"""Encoding masks on their GPU, for an evaluator that moves them to the host first.

The evaluator's move is put off until its encoder is called. If ours takes that call, only the runs
cross to the host.
"""

from __future__ import annotations

from functools import partial
from operator import methodcaller
from types import FunctionType
from typing import Any, Callable, Sequence

from tritonsafe import Intercept
from tritonsafe.experimental import Check, Recognizer, Runner, with_fallback
from tritonsafe_plugins.common import encoding
from tritonsafe_plugins.common.encoding import EncodingCall
from tritonsafe_plugins.common.installed import Function


class _Unmoved:
    """Stands for a value, and notes the calls that would have brought it to the host."""

    def __init__(self, value: Any, steps: Sequence[Function] = ()) -> None:
        self.value, self.steps = value, steps

    def _then(self, name: str, *args: Any) -> _Unmoved:
        return _Unmoved(self.value, [*self.steps, methodcaller(name, *args)])

    def to(self, device: Any) -> _Unmoved:
        return self._then("to", device)

    def cpu(self) -> _Unmoved:
        return self._then("cpu")

    def numpy(self) -> _Unmoved:
        return self._then("numpy")


def _moved(given: Any) -> Any:
    if not isinstance(given, _Unmoved):
        return given
    value = given.value
    for step in given.steps:
        value = step(value)
    return value


def patch(
    target: str,
    *,
    value: str,
    encoder: str,
    read: Callable[..., EncodingCall | None],
    recognizer: Recognizer[EncodingCall],
    check: Check,
) -> Intercept:
    """For a method that moves the expression `value` to the host, and gives it to `encoder`.

    Args:
        read: as for `reimplement`. It is given the encoder, the unmoved value and other arguments.
        check: it must show that the method does nothing else with `value`.
    """
    runner = Runner([encoding.encode], recognizer=recognizer)

    def encode(function: FunctionType, stock: Function, given: Any, *rest: Any) -> Any:
        call = read(function, given.value, *rest) if isinstance(given, _Unmoved) else None
        if call is None or call.stacks[0].device.type == "cpu":  # the encoder has its own patch
            return stock(given, *rest)
        return runner.run(call, partial(stock, given, *rest))

    def taking_unmoved(function: Any) -> Function:
        def stock(given: Any, *rest: Any) -> Any:
            return function(_moved(given), *rest)

        if not isinstance(function, FunctionType):
            return stock
        return with_fallback(partial(encode, function), stock)

    return Intercept(
        target,
        reason="it moves whole masks from a GPU to the host, only to encode them",
        handlers={value: _Unmoved, encoder: taking_unmoved},
        check=check,
    )
