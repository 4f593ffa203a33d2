"""Reading entry points. The only module that knows which library does that."""

from __future__ import annotations

import sys
from typing import Any, Callable, Iterator, NamedTuple

import entrypoints

from tritonsafe._code.quiet import no_warnings_from
from tritonsafe_kernels.errors import ignoring, reraise_interruption


class Entry(NamedTuple):
    name: str
    module: str
    load: Callable[[], Any]


def entries(group: str) -> list[Entry]:
    """The entry points of `group`, in order of name."""
    # Its warnings are about other packages' metadata, and fatal under -W error.
    with no_warnings_from("entrypoints"):
        try:
            points = entrypoints.get_group_all(group, [p for p in sys.path if isinstance(p, str)])
        except Exception as error:  # one malformed file anywhere on the path fails that whole scan
            reraise_interruption(error)
            points = list(_one_package_at_a_time(group))
    unique = {(p.name, p.module_name, p.object_name or ""): p.load for p in points}
    return [Entry(key[0], key[1], unique[key]) for key in sorted(unique)]


def _one_package_at_a_time(group: str) -> Iterator[Any]:
    import importlib.metadata  # slow to import, and seldom needed

    for distribution in importlib.metadata.distributions():
        with ignoring(Exception):
            for point in distribution.entry_points:
                if point.group == group:
                    yield entrypoints.EntryPoint.from_string(point.value, point.name)
