"""What has been done to each function, and undoing it.

A function can be guarded by any number of owners, have expressions intercepted by one, and be
replaced by one. Its code is rebuilt from the stock code whenever that set changes.
"""

from __future__ import annotations

import ast
import contextlib
import gc
import inspect
import sys
import threading
import weakref
from types import CodeType, FunctionType
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Tuple

from tritonsafe._errors import Mismatch, parse

#: A global of each patched module: the table of hooks.
HOOKS = "__tritonsafe_hooks__"

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

Hook = Callable[..., Any]

#: Picks expressions in a definition, each with the hook that its value is to pass through.
Selector = Callable[[ast.FunctionDef], Sequence[Tuple[ast.expr, Hook]]]

#: Makes the hook that runs in a function's place, given a copy of the function to fall back on.
Wrapper = Callable[[FunctionType], Hook]


class _Changes(NamedTuple):
    stock: CodeType
    installed: CodeType
    guards: frozenset[str] = frozenset()
    interception: tuple[str, Selector] | None = None
    replacement: tuple[str, Wrapper] | None = None
    #: The guarded code that it was imported with, which saves compiling its file again.
    imported: CodeType | None = None


_changed: weakref.WeakKeyDictionary[FunctionType, _Changes] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def _guarded_source() -> Any:
    """`source`, once it has guarded any code. Most processes never load it."""
    source: Any = sys.modules.get("tritonsafe._code.source")
    return source if hasattr(source, "has_guarded_any") and source.has_guarded_any() else None


def _changes(function: FunctionType) -> _Changes:
    code = function.__code__
    known = _changed.get(function)
    if known is not None and known.installed is code:
        return known
    stock = source.unguarded(code) if (source := _guarded_source()) else code
    if stock is code:
        return _Changes(stock, code)
    return _Changes(stock, code, frozenset(["import"]), imported=code)


def _copy(function: FunctionType, code: CodeType) -> FunctionType:
    copy = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    return copy


def stock_code(function: FunctionType) -> CodeType:
    return _changes(function).stock


def stock_copy(function: FunctionType) -> FunctionType:
    """`function` as it was before any change."""
    return _copy(function, stock_code(function))


def _install(function: FunctionType, changes: _Changes, helpers: object = None) -> None:
    """Nothing is touched until all that can fail has been done."""
    hooks: dict[str, Hook] = {}

    def key_for(hook: Hook, kind: object) -> str:
        hooks[f"{id(function)}:{kind}"] = hook
        return f"{id(function)}:{kind}"

    def edit(definition: ast.FunctionDef) -> None:
        assert changes.interception is not None
        chosen = enumerate(changes.interception[1](definition))
        _Interceptor({node: key_for(hook, number) for number, (node, hook) in chosen}).visit(
            definition
        )

    code, scope = changes.stock, function.__globals__
    if changes.guards and changes.imported and not changes.interception:
        code = changes.imported
    elif changes.guards or changes.interception:
        from tritonsafe._code import source

        code = source.recompiled(code, scope, changes.interception and edit, bool(changes.guards))
    if changes.replacement:
        hook = changes.replacement[1](_copy(function, code))
        code = _trampoline(changes.stock, key_for(hook, "replacement"))

    if helpers is not None and code != changes.stock:
        from tritonsafe._code import risky_sites

        scope.update({risky_sites.RUNTIME: helpers, risky_sites.SWITCH: None})
    if hooks:
        scope.setdefault(HOOKS, {}).update(hooks)
    function.__code__ = code
    _changed[function] = changes._replace(installed=code)


def _trampoline(stock: CodeType, key: str) -> CodeType:
    """Code that can stand in for `stock`, and calls hook `key` with every argument.

    It claims `stock`'s file and line, so `inspect` and TorchScript still read the stock source.
    """
    if stock.co_flags & _SUSPENDS:
        raise Mismatch("a generator or coroutine cannot be replaced")
    names = iter(stock.co_varnames)
    positional = [next(names) for _ in range(stock.co_argcount)]
    keywords = [next(names) for _ in range(stock.co_kwonlyargcount)]
    rest = [f"*{next(names)}"] if stock.co_flags & inspect.CO_VARARGS else []
    extra = [f"**{next(names)}"] if stock.co_flags & inspect.CO_VARKEYWORDS else []

    arguments = [*positional, *rest, *(f"{name}={name}" for name in keywords), *extra]
    if stock.co_posonlyargcount:
        positional.insert(stock.co_posonlyargcount, "/")
    star = ["*"] if keywords and not rest else rest
    parameters = [*positional, *star, *keywords, *extra]
    # Code can only be swapped for code with as many free variables.
    free = ", ".join(stock.co_freevars)
    text = (
        f"def outer({free}):\n"
        f" def inner({', '.join(parameters)}): {f'nonlocal {free}; ' if free else ''}"
        f"return {HOOKS}[{key!r}]({', '.join(arguments)})"
    )
    code = compile(text, stock.co_filename, "exec", dont_inherit=True)
    for _ in ("outer", "inner"):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    same: dict[str, Any] = {
        name: getattr(stock, name)
        for name in ("co_name", "co_qualname", "co_firstlineno")
        if hasattr(stock, name)
    }
    return code.replace(**same)


class _Interceptor(ast.NodeTransformer):
    def __init__(self, keys: dict[ast.expr, str]) -> None:
        self._keys = keys

    def visit(self, node: Any) -> Any:
        self.generic_visit(node)
        if node not in self._keys:
            return node
        call = parse(f"{HOOKS}[{self._keys[node]!r}]()", mode="eval").body
        for part in ast.walk(call):
            ast.copy_location(part, node)
        call.args = [node]
        return call


def guard(function: FunctionType, owner: str, helpers: object) -> None:
    """`helpers` is what the guarded code calls."""
    with _lock:
        changes = _changes(function)
        _install(function, changes._replace(guards=changes.guards | {owner}), helpers)


def intercept(function: FunctionType, owner: str, selector: Selector) -> None:
    with _lock:
        changes = _require_unclaimed(function, owner, "interception")
        _install(function, changes._replace(interception=(owner, selector)))


def intercept_once(thing: Any, owner: str, selector: Selector) -> None:
    """For a function of torch's that is hooked when first needed. None is left alone."""
    for function in functions_of(thing):
        if _changes(function).interception is None:
            intercept(function, owner, selector)


def replace(function: FunctionType, owner: str, wrapper: Wrapper) -> None:
    with _lock:
        changes = _require_unclaimed(function, owner, "replacement")
        _install(function, changes._replace(replacement=(owner, wrapper)))


def _require_unclaimed(function: FunctionType, owner: str, kind: str) -> _Changes:
    """One owner may both intercept and replace; two owners would not know of each other."""
    changes = _changes(function)
    for claim in (changes.interception, changes.replacement):
        if claim is not None and (claim[0] != owner or claim is getattr(changes, kind)):
            raise Mismatch(f"plugin {claim[0]} has already patched it")
    return changes


def undo(function: FunctionType, owner: str) -> None:
    with _lock:
        changes = _changes(function)
        kept: dict[str, Any] = {
            kind: None
            for kind in ("interception", "replacement")
            if (claim := getattr(changes, kind)) and claim[0] == owner
        }
        try:
            _install(function, changes._replace(guards=changes.guards - {owner}, **kept))
        except Mismatch:  # its source has changed since
            _install(function, _Changes(changes.stock, changes.stock))


def undo_all() -> None:
    with _lock:
        # Functions made by guarded code are not known one by one.
        for function in list(all_functions() if _guarded_source() else _changed):
            stock = _changes(function).stock
            if function.__code__ is not stock:
                function.__code__ = stock
        _changed.clear()


def is_replaced(function: FunctionType) -> bool:
    return _changes(function).replacement is not None


def is_guarded(code: CodeType) -> bool:
    """Whether a function with this code has been put under the guard, one by one."""
    return any(known.guards and known.installed is code for known in list(_changed.values()))


def all_functions() -> Iterator[FunctionType]:
    yield from list(_changed)
    for thing in gc.get_objects():
        if type(thing) is FunctionType and thing not in _changed:
            yield thing


def functions_of(thing: Any, name: str | None = None) -> list[FunctionType]:
    """The function inside any decorators, or all those that a class itself defines.

    With the `name` that it was defined under, it is found behind decorators that hide it too.
    """
    if isinstance(thing, type):
        return [
            function
            for key, member in vars(thing).items()
            if not isinstance(member, type) or member.__qualname__ == f"{thing.__qualname__}.{key}"
            for function in functions_of(member, key)
        ]
    if isinstance(thing, property):
        return [
            f for part in (thing.fget, thing.fset, thing.fdel) for f in functions_of(part, name)
        ]
    if isinstance(thing, (staticmethod, classmethod)) or inspect.ismethod(thing):
        return functions_of(thing.__func__, name)
    for attribute in ("__wrapped__", "func"):  # the second is of partial and cached_property
        inner = inspect.getattr_static(thing, attribute, None)
        if inspect.ismemberdescriptor(inner):
            inner = getattr(thing, attribute, None)
        if callable(inner) and inner is not thing:
            return functions_of(inner, name)
    if not isinstance(thing, FunctionType):
        return []
    return [
        next((f for f in _functions_in_closure(thing, set()) if f.__code__.co_name == name), thing)
    ]


def _functions_in_closure(
    function: FunctionType, seen: set[FunctionType]
) -> Iterator[FunctionType]:
    """`function`, then the functions in its closure, and so on."""
    seen.add(function)
    yield function
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            inner = cell.cell_contents
            if isinstance(inner, FunctionType) and inner not in seen:
                yield from _functions_in_closure(inner, seen)
