"""Telling whether a function, with its helpers, is a version that a plugin knows.

A fingerprint is a hash of a function's syntax tree. It is the same on every Python, and leaves out
what cannot change a result: layout, comments, docstrings, annotations, the names of local variables
and the text of errors. A function has none if it has no source, or if its defaults have been
changed from those in its source.
"""

from __future__ import annotations

import ast
import dis
import hashlib
import operator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Hashable, Iterable, Mapping, Optional

from tritonsafe._code import changes, source
from tritonsafe._errors import Mismatch

#: Each name's fingerprints, between spaces, or None if it plays no part in the result.
Known = Mapping[str, Optional[str]]

_MOST_SURVEYS = 64

_IGNORED_FIELDS = ("annotation", "ctx", "kind", "msg", "returns", "type_comment", "type_params")


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:10]


def of_definition(definition: ast.FunctionDef) -> str:
    nodes = list(ast.walk(definition))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    local_names = stored - {node.arg for node in nodes if isinstance(node, ast.arg)}
    numbers: dict[str, int] = {}

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(item) for item in node if not _is_docstring(item)]
        if not isinstance(node, ast.AST):
            return node
        kind = type(node).__name__
        if isinstance(node, ast.Name) and node.id in local_names:
            return numbers.setdefault(node.id, len(numbers))
        if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
            return kind, plain(node.exc.func)
        if isinstance(node, ast.AnnAssign):
            return "Assign", ("targets", plain([node.target])), ("value", plain(node.value))
        fields = dict(ast.iter_fields(node))
        if kind == "Index":  # this and ExtSlice are Python 3.8's
            return plain(fields["value"])
        if kind == "ExtSlice":
            return "Tuple", ("elts", plain(fields["dims"]))
        kept = {name: value for name, value in fields.items() if name not in _IGNORED_FIELDS}
        return (
            kind,
            *((name, plain(kept[name])) for name in sorted(kept) if kept[name] not in (None, [])),
        )

    return _hashed(repr(plain([definition.args, *definition.body])))


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _globals_read(code: CodeType) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(
            instruction.argval
            for part in (code, *source.nested_code(code))
            for instruction in dis.get_instructions(part)
            if instruction.opname == "LOAD_GLOBAL"
        )
    )


def _of_function(function: FunctionType) -> str:
    try:
        definition = source.definition(changes.stock_code(function), function.__globals__)
    except Mismatch as mismatch:
        return f"none: {mismatch}"
    if not _has_written_defaults(function, definition.args):
        return "none: its defaults are not those of its source"
    return of_definition(definition)


def _has_written_defaults(function: FunctionType, written: ast.arguments) -> bool:
    """Only literals and globals can be compared. The probes answer for any other default."""
    nodes = [*written.defaults, *filter(None, written.kw_defaults)]
    values = _defaults(function)

    def is_same(node: ast.expr, value: Any) -> bool:
        if isinstance(node, ast.Name):
            return function.__globals__.get(node.id, value) is value
        try:
            return repr(ast.literal_eval(node)) == repr(value)
        except ValueError:
            return True

    return len(nodes) == len(values) and all(map(is_same, nodes, values))


def _defaults(function: FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _parts(function: FunctionType) -> list[Any]:
    """What can be assigned to a function to change its result."""
    return [function.__code__, *_defaults(function)]


def _are_same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


_CONSTANTS = bool, int, float, str, type(None)


class Survey:
    """What was found of some functions, and all that it rests on."""

    def __init__(self, roots: Iterable[tuple[str, Any]], known: Known) -> None:
        #: A description of each root that `known` does not list, and of each such global.
        self.unknown: list[str] = []
        #: Each of them that was looked at, known or not: its name, its fingerprint, any function.
        self.seen: list[tuple[str, str, Any]] = []
        self._known = dict(known)
        self._parts: dict[tuple[str, FunctionType], list[Any]] = {}
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        for name, root in roots:
            self._visit(name, root)

    def still_holds(self, known: Known) -> bool:
        return (
            known == self._known
            and all(_are_same(_parts(f), parts) for (_, f), parts in self._parts.items())
            and all(scope.get(name) is value for scope, name, value in self._globals)
        )

    def _visit(self, name: str, thing: Any) -> None:
        accepted = self._known.get(name, "")
        if accepted is None:
            return
        if type(thing) is FunctionType:
            if (name, thing) in self._parts:
                return
            self._parts[name, thing] = _parts(thing)
            found = _of_function(thing)
        elif isinstance(thing, _CONSTANTS):
            found = _hashed(repr(thing))
        else:
            found = f"none: it is a {type(thing).__name__}"
        self.seen.append((name, found, thing if type(thing) is FunctionType else None))
        if found not in accepted.split():
            label = thing.__qualname__ if type(thing) is FunctionType else name
            self.unknown.append(f"{label} (fingerprint {found})")
        elif type(thing) is FunctionType:
            self._visit_globals(thing)

    def _visit_globals(self, function: FunctionType) -> None:
        scope = function.__globals__
        for name in _globals_read(changes.stock_code(function)):
            value = scope.get(name)
            self._globals.append((scope, name, value))
            is_helper = value is not function and not isinstance(value, (ModuleType, type))
            if name in scope and is_helper:  # the others are builtins
                self._visit(name, value)


_surveys: dict[object, Survey] = {}


def survey(roots: Mapping[str, Any], known: Known, asker: Hashable) -> Survey:
    """Of the roots and the globals that they read. Modules and classes are not looked into.

    Each `asker` gets the same object for as long as none of that changes.
    """
    functions = [(name, getattr(root, "__func__", root)) for name, root in roots.items()]
    key = asker, *((name, _identity(f)) for name, f in functions)
    found = _surveys.get(key)
    if found is None or not found.still_holds(known):
        if len(_surveys) >= _MOST_SURVEYS:
            _surveys.clear()
        found = _surveys[key] = Survey([(name, _detached(f)) for name, f in functions], known)
    return found


def _is_local(thing: Any) -> bool:
    return type(thing) is FunctionType and "<locals>" in thing.__qualname__


def _identity(thing: Any) -> Hashable:
    if type(thing) is not FunctionType:
        return repr(type(thing))
    return (thing.__code__, id(thing.__globals__)) if _is_local(thing) else thing


def _detached(thing: Any) -> Any:
    """A local function without its closure, or any default that may hold the user's model."""
    if not _is_local(thing):
        return thing
    cells = tuple(CellType() for _ in thing.__code__.co_freevars)
    copy = FunctionType(changes.stock_code(thing), thing.__globals__, None, None, cells)
    if all(isinstance(x, _CONSTANTS) for x in _defaults(thing)):
        copy.__defaults__, copy.__kwdefaults__ = thing.__defaults__, thing.__kwdefaults__
    copy.__qualname__ = thing.__qualname__
    return copy
