"""Reading a YAML file, within limits. Its aliases can make a few lines into billions of values."""

from __future__ import annotations

from typing import Any

import yaml

from tritonsafe._scan import files
from tritonsafe._scan.errors import Unreadable

MOST_BYTES, _MOST_DEPTH, _MOST_VALUES = 2**22, 100, 1_000_000


def _excess(text: str) -> tuple[int, str] | None:
    """The line at which a limit is passed, and the limit."""
    values, sizes, opened = 0, {}, []
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > _MOST_DEPTH:
            return event.start_mark.line + 1, f"nested more than {_MOST_DEPTH} deep"
        if values > _MOST_VALUES:
            return event.start_mark.line + 1, f"expands to more than {_MOST_VALUES:,} values"
    return None


def read(path: str) -> Any:
    # PyYAML refuses tabs that libyaml takes.
    text = files.read_text(path, MOST_BYTES).replace("\t", " ")
    try:
        if not (excess := _excess(text)):
            return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = [f"line {mark.line + 1}, column {mark.column + 1}"] if mark else []
        raise Unreadable(path, *place, f"cut short or not plain YAML ({error.problem})") from None
    except Exception as error:  # its constructors let through whatever int() or date() raises
        raise Unreadable(path, f"not YAML ({' '.join(str(error).split())})") from None
    raise Unreadable(path, f"line {excess[0]}", excess[1])
