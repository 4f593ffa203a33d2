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
import marshal
import sys
from types import CodeType
from typing import Any, Callable, Dict, Iterator

from tritonsafe._code import cache, risky_sites
from tritonsafe._errors import Mismatch, no_warnings_from, parse

#: Changes a function's definition in place, or raises `Mismatch`.
Edit = Callable[[ast.FunctionDef], None]
Pairs = Dict[CodeType, CodeType]

#: The module in which pytest rewrites asserts.
PYTEST = "_pytest.assertion.rewrite"

_FUTURE_FLAGS = __future__.annotations.compiler_flag

#: From guarded code to the stock code. Code objects that are equal may be from different files.
_stock: dict[tuple[str, CodeType], CodeType] = {}
#: For each file, the modules from the cache that are not yet in there: stock code, and guarded.
_unpaired: dict[str, list[tuple[bytes, CodeType]]] = {}


def unguarded(code: CodeType) -> CodeType:
    for stock, guarded in _unpaired.get(code.co_filename, ()):
        remembered(marshal.loads(stock), guarded)
    _unpaired.pop(code.co_filename, None)  # only now, since another thread may be asking too
    return _stock.get((code.co_filename, code), code)


def has_guarded_any() -> bool:
    return bool(_stock or _unpaired)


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


def _compile(tree: ast.Module, filename: str, flags: int) -> Any:
    with no_warnings_from(filename):  # the first compilation has shown them
        return compile(tree, filename, "exec", flags, dont_inherit=True)


def _remember(pairs: Pairs) -> Pairs:
    _stock.update({(new.co_filename, new): old for old, new in pairs.items() if new != old})
    return pairs


def remembered(stock: CodeType, guarded: CodeType) -> CodeType:
    """`guarded`, whose functions can from now on be given their stock code back."""
    _remember(_pair(stock, guarded))
    return guarded


def _rewriting_config(scope: dict[str, Any]) -> Any:
    """pytest's configuration, if it has loaded the module, and otherwise None."""
    loader: Any = scope.get("__loader__")
    return loader.config if type(loader).__module__ == PYTEST else None


def _rewrite_asserts(tree: ast.Module, text: str | bytes, filename: str, config: Any) -> None:
    if config is not None:
        data = text if isinstance(text, bytes) else text.encode()
        sys.modules[PYTEST].rewrite_asserts(tree, data, filename, config)


def _compile_both(
    text: str | bytes, filename: str, flags: int = 0, config: Any = None
) -> tuple[CodeType, CodeType]:
    """A whole file's stock code and guarded code."""
    try:
        tree = parse(text, filename)
        _rewrite_asserts(tree, text, filename, config)
        stock = _compile(tree, filename, flags)
        risky_sites.rewrite(tree, filename)
        return stock, _compile(tree, filename, flags)
    except RecursionError:
        raise Mismatch("it is nested too deeply") from None
    except SyntaxError:
        raise Mismatch("it no longer matches its source") from None


def cached_module(filename: str, text: bytes) -> CodeType | None:
    """What `guarded_module` has returned for these, in this process or another."""
    if found := cache.Entry(filename, text).read():
        _unpaired.setdefault(filename, []).append((found[1], found[0]))
    return found and found[0]


def guarded_module(filename: str, text: bytes) -> CodeType:
    """The guarded code of a module that is about to be executed."""
    stock, guarded = _compile_both(text, filename)
    cache.Entry(filename, text).write(guarded, stock)
    return remembered(stock, guarded)


def guarded_test_module(filename: str, text: bytes, scope: dict[str, Any]) -> CodeType:
    """The same for one that pytest is loading. Its configuration matters, so it is not cached."""
    return remembered(*_compile_both(text, filename, config=_rewriting_config(scope)))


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
def _guarded_file(text: str, filename: str, flags: int, config: Any) -> Pairs:
    return _remember(_pair(*_compile_both(text, filename, flags, config)))


def _changed(
    code: CodeType, text: str, config: Any, edit: Edit | None, guard: bool, alone: bool
) -> Any:
    filename, line, flags = code.co_filename, code.co_firstlineno, code.co_flags & _FUTURE_FLAGS
    if edit is None and not alone:
        return _guarded_file(text, filename, flags, config).get(code)
    tree = parse(text, filename)
    _prune(tree.body, line)
    if alone:
        tree.body = [node for node in tree.body if _contains(node, line)]
    _rewrite_asserts(tree, text, filename, config)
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
    text, config = _text_of(code, scope), _rewriting_config(scope)
    try:
        # A notebook compiles each statement of a cell alone, which gives slightly different code.
        for alone in (False, True):
            changed: CodeType | None = _changed(code, text, config, edit, guard, alone)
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
