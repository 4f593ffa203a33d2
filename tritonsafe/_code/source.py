"""Compiling a function again from a changed syntax tree.

The whole file is compiled, so that closures, `super()` and mangled names come out as before. It is
compiled unchanged too: only if that gives the function's own code is the source really its source.
"""

from __future__ import annotations
import __future__

import ast
import collections
import functools
import linecache
import warnings
from types import CodeType
from typing import Any, Callable, Dict, Iterator

from tritonsafe._code import risky_sites
from tritonsafe._errors import Mismatch

#: Changes a function's definition in place, or raises `Mismatch`.
Edit = Callable[[ast.FunctionDef], None]
Pairs = Dict[CodeType, CodeType]

_FUTURE_FLAGS = __future__.annotations.compiler_flag

#: From guarded code to the stock code. Code objects that are equal may be from different files.
_stock: dict[tuple[str, CodeType], CodeType] = {}


def unguarded(code: CodeType) -> CodeType:
    return _stock.get((code.co_filename, code), code)


def has_guarded_any() -> bool:
    return bool(_stock)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def _pair(stock: CodeType, changed: CodeType) -> Pairs:
    groups: Any = collections.defaultdict(lambda: ([], []))
    for side, module in enumerate((stock, changed)):
        for code in nested_code(module):
            groups[code.co_name, code.co_firstlineno][side].append(code)
    return {a: b for old, new in groups.values() if len(old) == len(new) for a, b in zip(old, new)}


def _compile(source: Any, filename: str, flags: int = 0) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the first compilation has shown them
        return compile(source, filename, "exec", flags, dont_inherit=True)


def _remember(pairs: Pairs) -> Pairs:
    _stock.update({(new.co_filename, new): old for old, new in pairs.items() if new != old})
    return pairs


def guarded_module(stock: CodeType, source: str | bytes) -> CodeType:
    """The guarded code of a module that is about to be executed."""
    try:
        tree = _compile(source, stock.co_filename, ast.PyCF_ONLY_AST)
        risky_sites.rewrite(tree, stock.co_filename)
        guarded: CodeType = _compile(tree, stock.co_filename)
    except RecursionError:
        raise Mismatch("it is nested too deeply") from None
    _remember(_pair(stock, guarded))
    return guarded


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))  # type: ignore[no-any-return]


def _contains(node: Any, line: int) -> bool:
    return bool(_first_line(node) <= line <= node.end_lineno)


def _prune(body: list[ast.stmt], line: int) -> None:
    """Empty the functions that do not contain `line`, which saves compiling them."""
    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and not _contains(node, line):
            node.body = [ast.copy_location(ast.Pass(), node.body[0])]
        elif isinstance(node, ast.ClassDef):
            _prune(node.body, line)


@functools.lru_cache(maxsize=4)
def _guarded_file(text: str, filename: str, flags: int) -> Pairs:
    tree = _compile(text, filename, ast.PyCF_ONLY_AST)
    stock = _compile(tree, filename, flags)
    risky_sites.rewrite(tree, filename)
    return _remember(_pair(stock, _compile(tree, filename, flags)))


def _changed(code: CodeType, text: str, edit: Edit | None, guard: bool, alone: bool) -> Any:
    filename, line, flags = code.co_filename, code.co_firstlineno, code.co_flags & _FUTURE_FLAGS
    if edit is None and not alone:
        return _guarded_file(text, filename, flags).get(code)
    tree = _compile(text, filename, ast.PyCF_ONLY_AST)
    _prune(tree.body, line)
    if alone:
        tree.body = [node for node in tree.body if _contains(node, line)]
    stock = _compile(tree, filename, flags)
    if code not in nested_code(stock):
        return None
    for node in ast.walk(tree):
        if edit and isinstance(node, ast.FunctionDef) and _first_line(node) == line:
            edit(node)
            break
    if guard:
        risky_sites.rewrite(tree, filename)
    return _remember(_pair(stock, _compile(tree, filename, flags))).get(code)


def _text_of(code: CodeType, scope: dict[str, Any]) -> str:
    linecache.checkcache(code.co_filename)
    try:
        text = "".join(linecache.getlines(code.co_filename, scope))
    except (SyntaxError, UnicodeDecodeError) as error:  # newer Pythons give no lines instead
        raise Mismatch(f"its source cannot be decoded ({error})") from None
    if not text:
        raise Mismatch("it has no source")
    return text


def recompiled(code: CodeType, scope: dict[str, Any], edit: Edit | None, guard: bool) -> CodeType:
    """`code`, whose globals are `scope`, with `edit` made and, if `guard`, guarded."""
    text = _text_of(code, scope)
    try:
        # A notebook compiles each statement of a cell alone, which gives slightly different code.
        for alone in (False, True):
            changed: CodeType | None = _changed(code, text, edit, guard, alone)
            if changed is not None:
                return changed
    except (SyntaxError, ValueError, RecursionError):
        pass
    raise Mismatch("it no longer matches its source")


def definition(code: CodeType, scope: dict[str, Any]) -> ast.FunctionDef:
    """The syntax tree that `code` was really compiled from."""
    found: list[ast.FunctionDef] = []
    recompiled(code, scope, found.append, guard=False)
    if not found:
        raise Mismatch("it is not a plain function")
    return found[-1]
