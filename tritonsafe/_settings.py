"""The `TRITONSAFE_*` environment variables.

Stray spaces are ignored, and so is letter case outside paths. 1, true, yes and on are the same, as
are 0, false, no and off. So a folder with one of those names is written as `./0`.
"""

from __future__ import annotations

import math
import os
from typing import Any, Callable, Mapping, NamedTuple

from tritonsafe._boot import TRUE

BACKENDS = ("auto", "triton", "torch")

_PREFIX = "TRITONSAFE_"
_FALSE = ("0", "false", "no", "off")


class Settings(NamedTuple):
    #: True for everything, or else the lower-case names of plugins and patches.
    disable: bool | tuple[str, ...] = ()
    backend: str = "auto"
    guard: tuple[str, ...] = ()
    on_repair: str = "warn"
    verify: bool = False
    scratch_mb: float = 256
    report: str | None = None
    rank: int | None = None
    #: A folder, or whether to use the usual one.
    cache: bool | str = True
    quiet: bool = False
    fast: str = "auto"
    record: bool = True
    watch_nan: bool = True
    skip: int = 0

    @property
    def scratch(self) -> int:
        return int(self.scratch_mb * 2**20)


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return parse


def _flag(text: str) -> bool:
    return _choice(*TRUE, *_FALSE)(text) in TRUE


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip().lower() for name in text.split(",") if name.strip())


def _disable(text: str) -> bool | tuple[str, ...]:
    return (_flag(text) or ()) if text.lower() in TRUE + _FALSE else _names(text)


def _folder(text: str) -> str | None:
    return None if text.lower() in _FALSE else os.path.abspath(os.path.expanduser(text))


def _cache(text: str) -> bool | str:
    return text.lower() in TRUE or _folder(text) or False


def _modules(text: str) -> tuple[str, ...]:
    if text.lower() in _FALSE:
        return ()
    if not all(part.isidentifier() for name in _names(text) for part in name.split(".")):
        raise ValueError("a comma list of module or package names, such as utils.loss,models")
    return _names(text)


def _megabytes(text: str) -> float:
    try:
        if 1 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ValueError("a number of megabytes, at least 1")


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("a whole number")
    return int(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "disable": _disable,
    "backend": _choice(*BACKENDS),
    "guard": _modules,
    "on_repair": _choice("warn", "silent", "raise"),
    "verify": _flag,
    "scratch_mb": _megabytes,
    "report": _folder,
    "rank": _whole_number,
    "cache": _cache,
    "quiet": _flag,
    "fast": _choice("auto", "always", "never"),
    "record": _flag,
    "watch_nan": _flag,
    "skip": _whole_number,
}


def parse(environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The settings, with the default in place of each bad value, and a message for each mistake."""
    values, problems = {}, []
    for variable, text in sorted(environ.items()):
        if not variable.upper().startswith(_PREFIX):
            continue
        field = variable[len(_PREFIX) :].strip().lower()
        if field not in _PARSERS:
            valid = ", ".join(_PREFIX + name.upper() for name in _PARSERS)
            problems.append(f"{variable} is not a setting; the settings are {valid}")
        elif text.strip():
            try:
                values[field] = _PARSERS[field](text.strip())
            except ValueError as expected:
                problems.append(f"{variable}={text!r} is not valid; expected {expected}")
    return Settings(**values), problems


def cache_folder() -> str | None:
    if current.cache is True:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(os.path.join("~", ".cache"))
        return os.path.join(home, "tritonsafe") if os.path.isabs(home) else None
    return current.cache or None


def reload() -> list[str]:
    """Read the environment again, and return the mistakes in it."""
    global current
    current, problems = parse(os.environ)
    for listener in _listeners:
        listener()
    return problems


def listen(listener: Callable[[], None]) -> None:
    """Call it now, and each time that the settings have been read again."""
    _listeners.append(listener)
    listener()


_listeners: list[Callable[[], None]] = []
current = parse(os.environ)[0]
