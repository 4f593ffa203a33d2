"""Reading entry points.

Every process that imports torch does this, and a library would parse each package's file for it.
So only eggs and zip files are left to one.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from typing import Any, Iterator, NamedTuple

from tritonsafe._boot import reraise_interruption
from tritonsafe._errors import no_warnings_from


class Entry(NamedTuple):
    name: str
    module: str
    qualname: str

    def load(self) -> Any:
        return load(self.module, self.qualname)


def load(module: str, qualname: str) -> Any:
    names = filter(None, qualname.split("."))
    return functools.reduce(getattr, names, importlib.import_module(module))


def entries(group: str) -> list[Entry]:
    """The entry points of `group`, in order of name. A package hides its later copies."""
    found: dict[str, list[Entry]] = {}
    for folder in (x for x in sys.path if isinstance(x, str)):
        is_packed = folder.endswith(".egg") or os.path.isfile(folder)
        try:
            for package, own in (_packed if is_packed else _in_folder)(folder, group):
                found.setdefault(package, own)
        except Exception as error:  # a zip file's metadata is malformed
            reraise_interruption(error)
    return sorted({entry for own in found.values() for entry in own})


def _in_folder(folder: str, group: str) -> Iterator[tuple[str, list[Entry]]]:
    names = os.listdir(folder or os.curdir) if os.access(folder or os.curdir, os.R_OK) else ()
    for name in (x for x in names if x.endswith((".dist-info", ".egg-info"))):
        if os.access(path := os.path.join(folder, name, "entry_points.txt"), os.R_OK):
            with open(path, encoding="utf-8", errors="replace") as file:
                section = file.read().partition(f"[{group}]")[2].partition("\n[")[0]
            rows = re.findall(r"^ *([^#;=\s][^=\n]*?) *= *([\w.]+) *:? *([\w.]*)", section, re.M)
            yield os.path.splitext(name)[0].partition("-")[0], [Entry(*row) for row in rows]


def _packed(path: str, group: str) -> Iterator[tuple[str, list[Entry]]]:
    import entrypoints

    with no_warnings_from("entrypoints"):  # about others' metadata, and fatal under -W error
        for x in entrypoints.get_group_all(group, [path]):
            yield f"{path} {x.name}", [Entry(x.name, x.module_name, x.object_name or "")]
