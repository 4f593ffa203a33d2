"""Telling from a traceback whether the guard repairs such an error, and in which file."""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
import traceback
from typing import Any, Callable, NamedTuple

from tritonsafe._code import families
from tritonsafe._code.risky_sites import called_name, imports_a_renamed, is_literal
from tritonsafe._errors import parse
from tritonsafe._reporting import notes

_RENAMED = "|".join(families.NUMPY_RENAMED)


class Place(NamedTuple):
    file: str
    line: int
    #: The failing expression's first column, last line and last column. Python has them from 3.11.
    span: tuple[int, int, int] | None = None


def _calls(names: tuple[str, ...]) -> Callable[[Any], bool]:
    return lambda node: isinstance(node, ast.Call) and called_name(node) in names


def _is_subscript(node: Any) -> bool:
    return isinstance(node, ast.Subscript) and not is_literal(node.slice)


def _takes_an_index(node: Any) -> bool:
    is_update = isinstance(node, ast.AugAssign) and _is_subscript(node.target)
    is_write = _is_subscript(node) and isinstance(node.ctx, ast.Store)
    return is_update or is_write or _calls(families.INDEXED)(node)


def _reads_a_renamed(node: Any) -> bool:
    is_numpys = getattr(getattr(node, "value", None), "id", None) in ("np", "numpy")
    is_read = is_numpys and getattr(node, "attr", "") in families.NUMPY_RENAMED
    return is_read or imports_a_renamed(node)


#: For each message, the expressions in which the guard repairs it.
_REPAIRED: dict[str, Callable[[Any], bool]] = {
    "indices should be either on cpu|to be on cpu": lambda n: (
        _is_subscript(n) or _takes_an_index(n)
    ),
    notes.ACROSS_DEVICES.pattern: _takes_an_index,
    "more than INT_MAX elements": lambda n: _is_subscript(n) or _calls(families.SEARCHES)(n),
    r"0 elements into shape .* ambiguous|size 0 into shape (?=.*\b0\b)": _calls(families.RESHAPES),
    "can't be cast to the desired output type": _calls(families.CLAMPS),
    rf"(has no attribute '|cannot import name '|`np\.)({_RENAMED})['`]": _reads_a_renamed,
}


def _library_folders() -> tuple[str, ...]:
    names = "torch", "numpy", "tritonsafe"
    files = (getattr(sys.modules.get(name), "__file__", None) for name in names)
    return tuple(os.path.join(os.path.dirname(file), "") for file in files if file)


def _last_place(error: BaseException) -> Place | None:
    """The line that called torch or NumPy. A worker's error arrives in its parent as text."""
    quoted = re.findall(r'^  File "(.+)", line (\d+), in (.+)', str(error), re.MULTILINE)
    frames = [(name, Place(file, int(line))) for file, line, name in quoted] or [
        (frame.name, Place(frame.filename, frame.lineno or 0, _span_of(frame)))
        for frame in traceback.extract_tb(error.__traceback__)
    ]
    last = None
    for name, place in frames:
        if name in ("__torch_function__", "__torch_dispatch__"):  # inside a tensor's subclass
            break
        if not place.file.startswith(_library_folders()):
            last = place
    return last


def _span_of(frame: Any) -> tuple[int, int, int] | None:
    has_span = getattr(frame, "end_colno", None)
    return (frame.colno, frame.end_lineno, frame.end_colno) if has_span else None


def _suspects(place: Place) -> list[Any]:
    """The expression that failed, or else all those on its line."""
    try:
        tree = parse("".join(linecache.getlines(place.file)))
    except (SyntaxError, ValueError):
        return []
    nodes: list[Any] = [
        n for n in ast.walk(tree) if isinstance(n, (ast.expr, ast.AugAssign, ast.ImportFrom))
    ]
    nodes = [node for node in nodes if node.lineno <= place.line <= node.end_lineno]
    exact = [n for n in nodes if (n.col_offset, n.end_lineno, n.end_col_offset) == place.span]
    return exact or nodes


def repairable_at(error: BaseException) -> Place | None:
    """The place to guard, if that would deal with `error`."""
    place = _last_place(error)
    if place is None:
        return None
    for message, is_site in _REPAIRED.items():
        if re.search(message, str(error)):
            suspects = _suspects(place)
            is_in_doubt = is_site is _takes_an_index and any(map(_is_arithmetic, suspects))
            return place if any(map(is_site, suspects)) and not is_in_doubt else None
    return None


def _is_arithmetic(node: Any) -> bool:
    """It gives the same message as an index does."""
    if not isinstance(node, (ast.BinOp, ast.Compare)):
        return False
    return not any(isinstance(part, ast.Constant) for part in ast.iter_child_nodes(node))
