"""Finding a plugin's modules under any name, by what their source has in it."""

from __future__ import annotations

import ast
import io
import os
import sys
from types import ModuleType
from typing import Any, Callable, Iterable, NamedTuple, Sequence

from tritonsafe import _boot
from tritonsafe._errors import parse
from tritonsafe._patches.expect import mentioned

_INSTALLED = "site-packages", "dist-packages", os.path.dirname(os.__file__)


class Structure(NamedTuple):
    """How to know a module or package under any name. Its source is read, and none of it is run."""

    #: Its usual name, with which the plugin's targets are written.
    module: str
    #: The name of a function or method that it defines.
    function: str
    #: The names, attributes and strings that this function has, between spaces.
    mentions: str = ""
    #: For a package: the modules in it that may hold that function, between spaces.
    files: str = ""

    def is_at(self, place: str) -> bool:
        """`place` is a package's folder, or a module's file without its `.py`."""
        if self.files and not os.path.isdir(place):
            return False
        stems = [os.path.join(place, name) for name in self.files.split()] or [place]
        return any(self._is_in(f"{stem}.py") for stem in stems)

    def moved(self, target: str, name: str, place: str) -> tuple[str, str]:
        """A target and its module's place, once `module` has been found as `name` at `place`."""
        module, _, qualname = target.partition(":")
        usual, parts = self.module.split("."), module.split(".")
        while usual and usual[:1] == parts[:1]:
            del usual[0], parts[0]
        up = len(usual)
        found = ".".join([*name.split(".")[: -up or None], *parts])
        return f"{found}:{qualname}", os.path.abspath(
            os.path.join(place, *[os.pardir] * up, *parts)
        )

    def _is_in(self, path: str) -> bool:
        words = self.mentions.split()
        nodes = ast.walk(_parsed(_text_with(path, [[self.function, *words]]), path))
        functions = (x for x in nodes if isinstance(x, ast.FunctionDef) and x.name == self.function)
        return any(mentioned(function).issuperset(words) for function in functions)


class Sites(NamedTuple):
    """Code that may be in any of the user's modules. Its patches are made as it is found.

    This is not yet stable.
    """

    #: A file is parsed only if it has all the words of one of these.
    words: Sequence[str]
    #: The patches for a module, given its name and its syntax tree.
    patches: Callable[[str, ast.Module], Sequence[Any]]

    def is_at(self, place: str) -> bool:
        """Whether it may be. This imports nothing, since it runs under Python's import lock."""
        return bool(_text_with(f"{place}.py", map(str.split, self.words)))

    def in_module(self, name: str, place: str) -> Sequence[Any]:
        text = _text_with(path := f"{place}.py", map(str.split, self.words))
        return self.patches(name, _parsed(text, path)) if text else ()


def _text_with(path: str, choices: Iterable[Sequence[str]]) -> bytes:
    """A file's text if it has every word of one of the choices, and else none."""
    try:
        with io.FileIO(path) as file:  # a test may have put a mock in the place of `open`
            text = file.read()
    except FileNotFoundError:
        return b""
    except (OSError, ValueError) as error:
        _boot.reraise_interruption(error)
        return b""
    return text if any(all(x.encode() in text for x in words) for words in choices) else b""


def _parsed(text: bytes, path: str) -> Any:
    try:
        return parse(text, path) if text else ast.Module([], [])
    except (SyntaxError, ValueError) as error:
        _boot.reraise_interruption(error)
        return ast.Module([], [])


def places_of(module: Any) -> list[str]:
    """As `Structure.is_at` takes them. It wakes no lazy module, and no namespace package."""
    is_module = issubclass(type(module), ModuleType)
    spec = object.__getattribute__(module, "__dict__").get("__spec__") if is_module else None
    folders = getattr(spec, "submodule_search_locations", None)
    if folders is None:
        folders = [os.path.splitext(spec.origin)[0]] if getattr(spec, "has_location", False) else []  # type: ignore[union-attr]
    return list(map(os.path.abspath, getattr(folders, "_path", folders)))


def is_users(folder: object) -> bool:
    """An installed package has a fixed name, so only the user's own code is searched."""
    return isinstance(folder, str) and not any(part in folder for part in _INSTALLED)


class Search:
    """Calls `found(name, place)` when a module with the structure has been executed.

    For one that has only the usual name, the place is None. Any other is imported untouched.
    """

    def __init__(
        self, structure: Structure | Sites, found: Callable[[str, str | None], None]
    ) -> None:
        self.structure, self.found = structure, found
        self.watched: set[str] = set()

    def start(self) -> None:
        _boot.scouts.append(self._scout)
        if isinstance(self.structure, Structure):
            self._watch(self.structure.module)
        for name, module in list(sys.modules.items()):
            is_ruled_out = name.startswith(("torch.", "numpy.", "tritonsafe"))
            places = () if is_ruled_out else places_of(module)
            if any(map(self.structure.is_at, filter(is_users, places))):
                self._watch(name)

    def stop(self) -> None:
        _boot.scouts[:] = [scout for scout in _boot.scouts if scout != self._scout]
        while self.watched:
            _boot.unwatch(self.watched.pop(), self._executed)

    def _scout(self, name: str, folders: Any) -> None:
        if name.partition(".")[0] in _boot.OUR_PACKAGES:
            return
        for folder in filter(is_users, sys.path if folders is None else folders):
            if self.structure.is_at(os.path.join(folder, name.rpartition(".")[2])):
                self._watch(name)

    def _watch(self, name: str) -> None:
        if name not in self.watched:
            self.watched.add(name)
            _boot.watch(name, self._executed)

    def _executed(self, module: ModuleType) -> None:
        if not issubclass(type(module), ModuleType):  # a stub has taken its place
            return
        self.found(module.__name__, next(filter(self.structure.is_at, places_of(module)), None))
