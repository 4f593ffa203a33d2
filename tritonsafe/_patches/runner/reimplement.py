"""The row of a plugin that gives a function to the runner."""

from __future__ import annotations

import inspect
import math
import operator
from functools import partial
from inspect import Parameter
from types import FunctionType
from typing import Any, Callable, Optional, Sequence

from tritonsafe._errors import Mismatch
from tritonsafe._patches.expect import Check
from tritonsafe._patches.fallback import Thunk
from tritonsafe._patches.replacing import unwatched
from tritonsafe._patches.runner.call import C
from tritonsafe._patches.runner.implementation import Function, Implementation
from tritonsafe._patches.runner.recognizer import Recognizer
from tritonsafe._patches.runner.running import Example, Runner
from tritonsafe._patches.types import Replace

Read = Callable[..., Optional[C]]


def reimplement(
    target: str,
    *,
    reason: str,
    read: Read[C] | Sequence[Read[C]],
    implementations: Sequence[Function[C] | Implementation[C]] = (),
    rescue: Callable[[C], Any] | None = None,
    recognizer: Recognizer[C] | None = None,
    has_trials: bool = True,
    rescues_by_image: bool = False,
    around: Callable[[Runner[C], C, Thunk], Any] | None = None,
    examples: Callable[[FunctionType], Sequence[C]] | None = None,
    check: Check | None = None,
) -> Replace:
    """A `Replace` whose calls go to a `Runner`, which describes the arguments that are not below.

    Args:
        read: given the stock function and its arguments, it returns a `Call`, or None to leave
            them to the stock code. It takes them by position, so a fork may rename them, or add
            more that have defaults. If releases differ in their parameters, give one for each, and
            the first that suits is used.
        around: for a patch that has more to do, `around(runner, call, stock)` is called in the
            place of `runner.run(call, stock)`.
        examples: given the stock function, it returns calls with typical settings, from
            `Call.example`. `tritonsafe status` finds the patch's tier from those.
    """
    runner = Runner(implementations, rescue, recognizer, has_trials, rescues_by_image)
    readers = [_Reader(each) for each in (read if isinstance(read, Sequence) else [read])]

    def reader_for(function: FunctionType) -> _Reader:
        suited = (reader for reader in readers[:-1] if not reader.why_not_for(function))
        return next(suited, readers[-1])

    def replacement(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        function, as_called = unwatched(stock), partial(stock, *args, **kwargs)
        call = reader_for(function)(function, args, kwargs)
        if call is None:
            return as_called()
        return around(runner, call, as_called) if around else runner.run(call, as_called)

    def checks(function: FunctionType) -> str | None:
        return (check and check(function)) or reader_for(function).why_not_for(function)

    def examples_with_runner(function: FunctionType) -> list[Example]:
        return [Example(runner, call) for call in examples(function)] if examples else []

    return Replace(
        target,
        reason,
        partial(replacement),  # so that no `raise` of tritonsafe's counts as the plugin's refusal
        check=checks,
        under_compile="break" if recognizer else "stock",
        substitute=examples_with_runner if examples else None,
    )


class _Reader:
    """Gives a `read` function as many of a call's arguments as it has parameters."""

    def __init__(self, read: Callable[..., Any]) -> None:
        self.read = read
        _, *parameters = inspect.signature(read).parameters.values()
        kinds = {x.kind for x in parameters}
        positional = [x for x in parameters if x.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        self.least = sum(x.default is Parameter.empty for x in positional)
        self.most = math.inf if Parameter.VAR_POSITIONAL in kinds else len(positional)
        self.takes_keywords = Parameter.VAR_KEYWORD in kinds

    def why_not_for(self, function: FunctionType) -> str | None:
        code = function.__code__
        names = ", ".join(x for x in code.co_varnames[: code.co_argcount] if x != "self")
        if code.co_argcount - len(function.__defaults__ or ()) > self.most:
            return f"its parameters are ({names}), and the plugin knows fewer"
        if code.co_argcount < self.least and not code.co_flags & inspect.CO_VARARGS:
            return f"its parameters are ({names}), and the plugin needs more"
        return None

    def __call__(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        count = int(min(self.most, len(args)))
        surplus, defaults = args[count:][::-1], (function.__defaults__ or ())[::-1]
        are_defaults = len(surplus) <= len(defaults) and all(map(operator.is_, surplus, defaults))
        if not self.takes_keywords:
            usual = function.__kwdefaults__ or {}
            are_defaults &= all(name in usual and x is usual[name] for name, x in kwargs.items())
            kwargs = {}
        if not are_defaults:
            raise Mismatch("it is given an argument that the plugin does not take")
        return self.read(function, *args[:count], **kwargs)
