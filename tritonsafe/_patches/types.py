"""The kinds of patch. docs/plugins.md is the guide."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from typing import (
    Any,
    Callable,
    Literal,
    Mapping,
    NamedTuple,
    get_args,
)

from tritonsafe._errors import parse
from tritonsafe._patches.expect import Check

#: What `torch.compile` does with a patch: leave it out, break the graph to run it, or trace it.
UnderCompile = Literal["stock", "break", "trace"]


@dataclass(frozen=True)
class Patch:
    #: `"module:qualname"`. The patch is applied whenever that module has been imported.
    target: str
    #: What goes wrong without the patch, for `tritonsafe status`.
    reason: str

    def __post_init__(self) -> None:
        form = r"[\w.]+:([\w.]+|\*)" if isinstance(self, Guard) else r"[\w.]+:[\w.]+"
        if not isinstance(self.target, str) or not re.fullmatch(form, self.target):
            raise ValueError(f"target must be 'module:qualname', got {self.target!r}")
        for name in ("replacement", "fused", "check", "substitute", "need"):
            value = getattr(self, name, callable)
            is_left_out = value is None and name not in ("replacement", "fused")
            if not (callable(value) or is_left_out):
                raise TypeError(f"{name} must be callable, got {value!r}")
        if (way := getattr(self, "under_compile", "stock")) not in get_args(UnderCompile):
            raise ValueError(f"under_compile must be one of {get_args(UnderCompile)}, got {way!r}")


def _require_expressions(*texts: str) -> None:
    for text in texts:
        try:
            parse(text, mode="eval")
        except (SyntaxError, TypeError):
            raise ValueError(f"expected the text of a Python expression, got {text!r}") from None


@dataclass(frozen=True)
class Guard(Patch):
    """Put a function or class under the guard.

    The target `"name:*"` is a whole module, or a package with all that is imported from it, and its
    `check` is given the module. What that has guarded stays so until `deactivate()`, even if the
    plugin fails.
    """

    check: Check | None = None


@dataclass(frozen=True)
class Replace(Patch):
    """Run `replacement(stock, *arguments)` in a function's place.

    It is given every argument, with defaults filled in, and by position where that is allowed.
    Generators cannot be replaced.

    If it raises, the stock code takes over. If it had already called `stock` once, with the
    caller's own arguments, that call's result is used. After any other call of `stock`, or after
    changing a tensor argument in place, the error reaches the caller with a note, because running
    the stock code again would be wrong. Changes to other objects are not seen.

    To stop the run on purpose, give the error to `add_note`, or `raise` it in the plugin's own
    package. The second does not work for the types that mean a bug: ArithmeticError,
    AssertionError, AttributeError, ImportError, LookupError, NameError, NotImplementedError and
    TypeError.

    Args:
        check: given the stock function, it returns a reason to skip the patch, or None.
        under_compile: what `torch.compile` runs. `"stock"` is the stock code. `"break"` is the
            patch, outside the graph; under `fullgraph=True` it is the stock code, with one warning.
            `"trace"` is the patch, traced like the code around it and not counted in `status`;
            before torch 2.4 it acts as `"break"`.
        substitute: given the stock function, it returns a `Substitute` with typical settings.
            `tritonsafe status` has no call to go by, so it asks that one for the patch's tier.
        announces: whether its first call shows that the codebase is running, so that the log may
            say that it is protected.
    """

    replacement: Callable[..., Any]
    check: Check | None = None
    under_compile: UnderCompile = "stock"
    substitute: Callable[[Any], Any] | None = None
    announces: bool = True


@dataclass(frozen=True)
class Intercept(Patch):
    """Pass the values of some of a function's expressions through handlers.

    `handlers` maps an expression's text to a function from its value to the value to use, as in
    `{"loss.mean": handler}`. The patch is skipped unless each expression occurs. A handler can stop
    the run on purpose, as the replacement of a `Replace` can. `announces` is as for `Replace`.
    """

    handlers: Mapping[str, Callable[[Any], Any]]
    check: Check | None = None
    announces: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_expressions(*self.handlers)


@dataclass(frozen=True)
class Fuse(Patch):
    """Turn `y = producer(*args)` and then `consumer(y)` into `fused(producer, consumer, *args)`.

    `producer` and `consumer` are the texts of the two callables. The patch is skipped unless
    nothing else reads `y`. `fused` returns NotImplemented to leave a call to the stock code.

    Either callable may be wrapped in `retry_if_cuda_oom`. Any other wrapper might read `y`, so it
    must be part of the callable's text. `under_compile` and `substitute` are as for `Replace`.
    """

    producer: str
    consumer: str
    fused: Callable[..., Any]
    check: Check | None = None
    under_compile: UnderCompile = "stock"
    substitute: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_expressions(self.producer, self.consumer)


class Diagonals(Fuse):
    """A `Fuse` for each `consumer(f(a, b))` where `f` has `producer` in its name.

    `f` may also return a pair, of which only the first is read.
    """


class Split(NamedTuple):
    """One word of `InPieces.split`."""

    name: str
    key: str | None
    axis: int
    chooser: str | None


def parameters_of(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


@dataclass(frozen=True)
class InPieces(Patch):
    """When a function does not fit in memory, run it on some of its rows at a time.

    It must keep no state, and treat each row on its own, which is checked at each rescue. The
    patch is skipped if the function lacks a parameter that `split` or `need` names.

    Args:
        split: the parameters that have a row for each object, between spaces. `masks:1` has them on
            axis 1, `target.masks` is one key of a dict, and `masks[index]` is a table that `index`
            chooses from.
        need: the function's peak in bytes, from those of its parameters that this one names.
        advice: what the user can change if the result itself does not fit.
        least: the fewest rows for a piece, or a function that finds that from the stock function.
    """

    split: str
    need: Callable[..., float] | None = None
    advice: str = ""
    check: Check | None = None
    least: int | Callable[[Any], int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.splits()

    def splits(self) -> list[Split]:
        words = self.split.split() if isinstance(self.split, str) else []
        found = [re.fullmatch(r"(\w+)(?:\[(\w+)]|(?:\.(\w+))?(?::(\d))?)", x) for x in words]
        if not (found and all(found)):
            wanted = "parameters, with any axis from 0 to 9, as 'boxes masks:1'"
            raise ValueError(f"split must name {wanted}, got {self.split!r}")
        return [Split(x[1], x[3], int(x[4] or 0), x[2]) for x in found if x]

    def why_not_for(self, function: Any) -> str | None:
        named = {name for x in self.splits() for name in (x.name, x.chooser) if name}
        named.update(parameters_of(self.need) if self.need else ())
        missing = sorted(named.difference(parameters_of(function)))
        return f"it has no parameter {', '.join(missing)}" if missing else None
