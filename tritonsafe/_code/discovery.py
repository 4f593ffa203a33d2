"""Reading entry points, and importing what they name."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from tritonsafe._boot import reraise_interruption

if TYPE_CHECKING:
    from importlib.metadata import Distribution, EntryPoint


class Entry(NamedTuple):
    """Python 3.8's `EntryPoint` has no `module`."""

    name: str
    module: str
    qualname: str

    def load(self) -> Any:
        return load(self.module, self.qualname)


def load(module: str, qualname: str) -> Any:
    names = filter(None, qualname.split("."))
    return functools.reduce(getattr, names, importlib.import_module(module))


def entries(group: str) -> list[Entry]:
    """The entry points of `group`, in order of name. A package hides its later copies.

    `importlib.metadata.entry_points()` would parse every package's file, fail if any one is
    malformed, and on Python 3.8 list a package once for each copy.
    """
    from importlib.metadata import distributions  # slow, unless torch has already imported it

    by_package: dict[str, list[Entry]] = {}
    path = [folder or os.curdir for folder in sys.path if isinstance(folder, str)]
    for package in distributions(path=path):
        try:
            if text := package.read_text("entry_points.txt"):
                points = package.entry_points if group in text else ()
                own = [_as_entry(point) for point in points if point.group == group]
                by_package.setdefault(_name_of(package), own)
        except Exception as error:  # its metadata is malformed
            reraise_interruption(error)
    return sorted({entry for own in by_package.values() for entry in own})


def _as_entry(point: EntryPoint) -> Entry:
    """Its value reads `module:qualname [extras]`."""
    module, _, qualname = point.value.partition("[")[0].partition(":")
    return Entry(point.name, module.strip(), qualname.strip())


def _name_of(package: Distribution) -> str:
    """From a folder such as `name-1.0.dist-info` if it has one, since parsing METADATA is slow."""
    folder = os.path.basename(str(getattr(package, "_path", "")).rstrip("/"))
    stem, suffix = os.path.splitext(folder)
    return stem.partition("-")[0] if suffix.endswith("-info") else package.metadata["Name"]
