"""Telling whether a function, with its helpers, is a version that a plugin knows.

A fingerprint is a hash of a function's syntax tree. It is the same on every Python, and leaves out
what cannot change a result: layout, comments, docstrings, annotations, the names of local variables
and the text of errors.
"""

from __future__ import annotations

import ast
import dis
import functools
import hashlib
from types import CodeType, FunctionType, ModuleType
from typing import Any, Iterator, Mapping

from tritonsafe._code import changes, source
from tritonsafe._errors import Mismatch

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


@functools.lru_cache(maxsize=256)
def _globals_read(code: CodeType) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(
            instruction.argval
            for part in (code, *source.nested_code(code))
            for instruction in dis.get_instructions(part)
            if instruction.opname == "LOAD_GLOBAL"
        )
    )


#: Code objects that are equal may be from different files.
_fingerprints: dict[tuple[str, CodeType], str] = {}


def _of_code(code: CodeType, scope: dict[str, Any]) -> str:
    key = code.co_filename, code
    if key not in _fingerprints:
        try:
            _fingerprints[key] = of_definition(source.definition(code, scope))
        except Mismatch as mismatch:
            _fingerprints[key] = f"none: {mismatch}"
    return _fingerprints[key]


def unknown_code(roots: Mapping[str, Any], known: Mapping[str, str | None]) -> list[str]:
    """A description of each root that `known` does not list, and of each such global that it reads.

    `known` gives a name's fingerprints, between spaces, or None if it plays no part in the result.
    Modules and classes are not looked into.
    """
    seen: set[tuple[str, int]] = set()

    def visit(name: str, thing: Any) -> Iterator[str]:
        thing, accepted = getattr(thing, "__func__", thing), known.get(name, "")
        if accepted is None or (name, id(thing)) in seen:
            return
        seen.add((name, id(thing)))
        if type(thing) is FunctionType:
            code, scope = changes.stock_code(thing), thing.__globals__
            found, label = _of_code(code, scope), thing.__qualname__
        elif isinstance(thing, (bool, int, float, str, type(None))):
            found, label = _hashed(repr(thing)), name
        else:
            found, label = f"none: it is a {type(thing).__name__}", name
        if found not in accepted.split():
            yield f"{label} (fingerprint {found})"
        elif type(thing) is FunctionType:
            for helper in _globals_read(code):
                value = scope.get(helper, thing)  # it is absent if it is a builtin
                if value is not thing and not isinstance(value, (ModuleType, type)):
                    yield from visit(helper, value)

    return [unknown for name, root in roots.items() for unknown in visit(name, root)]
