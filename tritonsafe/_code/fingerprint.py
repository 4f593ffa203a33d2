"""Telling whether a function, with its helpers, is a version that a plugin knows.

A fingerprint is a hash of a function's syntax tree. It is the same on every Python, and leaves out
what cannot change a result: layout, comments, docstrings, annotations, the names of local variables
and the text of errors.
"""

from __future__ import annotations

import ast
import dis
import hashlib
from types import CodeType, FunctionType, ModuleType
from typing import Any, Iterable, Mapping, Optional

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
        return of_definition(source.definition(changes.stock_code(function), function.__globals__))
    except Mismatch as mismatch:
        return f"none: {mismatch}"


class _Survey:
    """What was found of some functions, and all that it rests on."""

    def __init__(self, roots: Iterable[tuple[str, Any]], known: Known) -> None:
        self.unknown: list[str] = []
        self._known = dict(known)
        self._code: dict[tuple[str, FunctionType], CodeType] = {}
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        for name, root in roots:
            self._visit(name, root)

    def still_holds(self, known: Known) -> bool:
        return (
            known == self._known
            and all(function.__code__ is code for (_, function), code in self._code.items())
            and all(scope.get(name) is value for scope, name, value in self._globals)
        )

    def _visit(self, name: str, thing: Any) -> None:
        accepted = self._known.get(name, "")
        if accepted is None:
            return
        if type(thing) is FunctionType:
            if (name, thing) in self._code:
                return
            self._code[name, thing] = thing.__code__
            found, name = _of_function(thing), thing.__qualname__
        elif isinstance(thing, (bool, int, float, str, type(None))):
            found = _hashed(repr(thing))
        else:
            found = f"none: it is a {type(thing).__name__}"
        if found not in accepted.split():
            self.unknown.append(f"{name} (fingerprint {found})")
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


_surveys: dict[object, _Survey] = {}


def unknown_code(roots: Mapping[str, Any], known: Known) -> list[str]:
    """A description of each root that `known` does not list, and of each such global that it reads.

    Modules and classes are not looked into.
    """
    functions = [(name, getattr(root, "__func__", root)) for name, root in roots.items()]
    key = tuple((name, f if type(f) is FunctionType else repr(type(f))) for name, f in functions)
    survey = _surveys.get(key)
    if survey is None or not survey.still_holds(known):
        if len(_surveys) >= _MOST_SURVEYS:
            _surveys.clear()
        survey = _surveys[key] = _Survey(functions, known)
    return survey.unknown
