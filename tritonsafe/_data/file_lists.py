"""The name of a sample that does not carry one, from its data set's own list of files.

A data set may map its indices in any way, and a wrong name is worse than none. So the source of
its `__getitem__` is read, to see that the index goes to the list as it is.
"""

from __future__ import annotations

import ast
import re
import weakref
from functools import partial
from types import FunctionType
from typing import Any, Callable, NamedTuple

import numpy as np

from tritonsafe._code import changes, source
from tritonsafe._data.fields import attributes
from tritonsafe._data.samples import LONGEST_TEXT, name_in, on_host, short_text
from tritonsafe._errors import Mismatch
from tritonsafe._patches.expect import mentioned
from tritonsafe._reporting.images import by_id
from tritonsafe_kernels.errors import ignoring

#: A list with such a name tells the images apart, though it has no files' names.
_IDS = re.compile(r"(^|_)(ids|names|stems)$")

#: An assignment that mentions only these and the index leaves it the same number.
_CONVERSIONS = {"int", "item", "tolist"}


class Indexing(NamedTuple):
    """What a `__getitem__` does with its index."""

    #: The attributes that it reads at the index itself, as in `self.files[index]`.
    direct: list[str]
    #: Whether it reads anything at another place, or gives a method another index.
    reads_elsewhere: bool


_answers: weakref.WeakKeyDictionary[FunctionType, Any] = weakref.WeakKeyDictionary()


def _indexing(definition: ast.FunctionDef) -> Indexing:
    parameters = [x.arg for x in (*definition.args.posonlyargs, *definition.args.args)]
    if len(parameters) < 2:
        return Indexing([], True)
    owner, index = parameters[:2]
    direct, reads_elsewhere = [], False
    assignments = (x for x in ast.walk(definition) if isinstance(x, ast.Assign))
    converted = [x.targets[0] for x in assignments if _is_index(x.value, index)]
    for node in ast.walk(definition):
        is_assigned = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        if is_assigned and mentioned(node) == {index} and node not in converted:
            return Indexing([], True)
        if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Attribute):
            if getattr(node.value.value, "id", None) != owner:
                continue
            if _is_index(node.slice, index):
                direct.append(node.value.attr)
            else:
                reads_elsewhere = True
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "__getitem__":
            reads_elsewhere |= not (node.args and _is_index(node.args[-1], index))
        elif isinstance(node, ast.Call) and owner in mentioned(node.func):
            passed = (x for x in node.args if index in mentioned(x))
            reads_elsewhere |= not all(_is_index(x, index) for x in passed)
    return Indexing(direct, reads_elsewhere)


def _is_index(node: ast.AST, index: str) -> bool:
    has_arithmetic = any(isinstance(x, (ast.BinOp, ast.UnaryOp)) for x in ast.walk(node))
    return mentioned(node) - _CONVERSIONS == {index} and not has_arithmetic


def _file(entry: Any) -> str | None:
    """The file in a list's entry, which may be a record, or a pair such as ImageFolder's."""
    return name_in(entry[0] if type(entry) in (tuple, list) and entry else entry)


def _id(entry: Any) -> str | None:
    return by_id(entry) if type(entry) in (int, np.int64) else short_text(entry)


def _is_list(value: Any) -> bool:
    is_array = type(value) is np.ndarray and value.ndim == 1
    return (is_array or type(value) in (list, tuple)) and len(value) > 0


def _may_be_an_order(value: Any) -> bool:
    """Whether it is a list of different whole numbers, through which a helper may map the index."""
    is_array = on_host(value) and value.ndim == 1
    if not (is_array or type(value) in (list, tuple, range)):
        return False
    some = value[:1000].tolist() if is_array else value[:1000]
    return len(some) > 1 and all(type(x) is int for x in some) and len(set(some)) == len(some)


def _measured_by(definition: ast.FunctionDef) -> list[str]:
    """The `x` of a `__len__` that returns just `len(self.x)`."""
    call = getattr(definition.body[-1], "value", None)
    if not (isinstance(call, ast.Call) and mentioned(call.func) == {"len"}):
        return []
    own = (x for x in call.args if isinstance(x, ast.Attribute) and isinstance(x.value, ast.Name))
    return [x.attr for x in own]


def _read(method: object, question: Callable[[ast.FunctionDef], Any]) -> Any:
    """The answer for that method's source, or None if it has none."""
    if not isinstance(method, FunctionType):
        return None
    if method not in _answers:
        _answers[method] = None
        with ignoring(Mismatch):
            definition = source.definition(changes.stock_code(method), method.__globals__)
            _answers[method] = question(definition)
    return _answers[method]


def namer(data_set: object) -> Callable[[int], str | None] | None:
    """A function from an index to its sample's name, or None if that would be a guess."""
    own = attributes(data_set)
    lists = {name: x for name, x in own.items() if _is_list(x)}
    files = [name for name, x in lists.items() if _file(x[0])]
    ids = [name for name, x in lists.items() if _IDS.search(name) and _id(x[0])]
    kind = type(data_set)
    indexing = _read(getattr(kind, "__getitem__", None), _indexing) if files or ids else None
    if indexing is None:
        return None
    usable = indexing.direct
    if not (indexing.reads_elsewhere or any(map(_may_be_an_order, own.values()))):
        # A helper may read the list that gives the data set its length.
        usable = [*usable, *(_read(getattr(kind, "__len__", None), _measured_by) or ())]
    for names, read in ((files, _file), (ids, _id)):
        if name := next((x for x in names if x in usable), None):
            return partial(_name_at, own, name, read)
    return None


def _name_at(
    own: dict[str, Any], name: str, read: Callable[[Any], str | None], index: int
) -> str | None:
    """The data set may have been given another list since."""
    if type(entries := own[name]) not in (list, tuple, np.ndarray):
        return None
    entry = entries[index]
    return entry if type(entry) is str and len(entry) <= LONGEST_TEXT else read(entry)
