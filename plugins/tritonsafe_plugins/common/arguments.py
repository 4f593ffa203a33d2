"""Between a method's own arguments and its family's names for them."""

from __future__ import annotations

import functools
import inspect
import operator
from types import SimpleNamespace
from typing import Any, Sequence

from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.errors import ignoring


class Given(SimpleNamespace):
    """A call: its `owner`, its `extra` keywords, and its arguments. One that it lacks is None."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

    def but(self, **changes: Any) -> Given:
        return Given(**{**vars(self), **changes})


class _Instances(SimpleNamespace):
    """As much of mmengine's `InstanceData` as assigners use."""

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))


@functools.lru_cache(maxsize=64)
class Arguments:
    """A row names them by position, so a fork may rename its parameters.

    `"boxes _ levels"` names the first and third. `"boxes=bboxes,labels=labels"` is one argument
    with those attributes. Of `"a b c | a c"`, the first that the method has room for counts.
    """

    def __init__(self, row: str, code: Any) -> None:
        room = 99 if code.co_flags & inspect.CO_VARARGS else code.co_argcount - 1
        forms = [form.split() for form in row.split("|")]
        words = next((form for form in forms if len(form) <= room), forms[-1])[:room]
        self.names = [dict(x.split("=") for x in w.split(",")) if "=" in w else w for w in words]

    def read(self, method: Any, args: Sequence[Any]) -> dict[str, Any]:
        surplus, defaults = args[len(self.names) :][::-1], (method.__defaults__ or ())[::-1]
        if len(surplus) > len(defaults) or any(map(operator.is_not, surplus, defaults)):
            raise Mismatch("it is given an argument that the plugin does not take")
        found = {}
        for name, x in zip(self.names, args):
            if isinstance(name, dict):
                found.update({ours: getattr(x, theirs, None) for ours, theirs in name.items()})
            elif name != "_":
                found[name] = x
        return found

    def write(self, method: Any, given: Given) -> list[Any]:
        """The reverse. An argument that `given` lacks has its default, or else None."""
        last = range(method.__code__.co_argcount - 2, -1, -1)
        defaults, args = dict(zip(last, (method.__defaults__ or ())[::-1])), []
        for place, name in enumerate(self.names):
            if isinstance(name, dict):
                pairs = ((theirs, getattr(given, ours)) for ours, theirs in name.items())
                fields = {theirs: x for theirs, x in pairs if x is not None}
                args.append(_Instances(**fields) if fields else None)
            else:
                args.append(vars(given).get(name, defaults.get(place)))
        return args


def parameters_of(method: Any) -> tuple[str, ...]:
    """Those after `self`. It is quicker than `inspect`, for a call that may be small."""
    return tuple(method.__code__.co_varnames[1 : method.__code__.co_argcount])


def class_of(method: Any) -> Any:
    return method.__globals__[method.__qualname__.partition(".")[0]]


@functools.lru_cache(maxsize=64)
def has_text(function: Any, text: str) -> bool:
    """For an estimate of memory alone. No result may rest on it."""
    with ignoring(OSError):
        return text in inspect.getsource(function)
    return False
