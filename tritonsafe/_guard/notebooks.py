"""Guarding each cell of IPython, and so of Jupyter and Colab, as it is compiled."""

from __future__ import annotations

import ast
import copy
import sys
from typing import Any, Callable

from tritonsafe._code import risky_sites, source
from tritonsafe._code.wrapping import WrapOnImport
from tritonsafe._errors import Mismatch, no_warnings_from
from tritonsafe._guard import modules, numba_support
from tritonsafe._reporting import log

_MODULE = "IPython.core.interactiveshell"


def current_shell() -> Any:
    module: Any = sys.modules.get(_MODULE)
    kind = getattr(module, "InteractiveShell", None)
    return kind.instance() if kind and kind.initialized() else None


def _compile(
    compile_: Callable[..., Any], compiler: Any, tree: Any, filename: str, *args: Any, **kwargs: Any
) -> Any:
    """IPython compiles a cell one statement at a time."""
    stock, shell = compile_(compiler, tree, filename, *args, **kwargs), current_shell()
    if not (shell and isinstance(tree, ast.AST)):
        return stock
    try:
        tree = copy.deepcopy(tree)
        risky_sites.rewrite_sites(tree, filename)
        with no_warnings_from(filename):
            guarded = compile_(compiler, tree, filename, *args, **kwargs)
    except (Mismatch, RecursionError) as error:
        log.warn(f"a cell is not guarded: {error}")
        return stock
    _prepare(shell)
    return source.remembered(stock, guarded)


def _prepare(shell: Any) -> None:
    """For each statement, since `%reset` empties the namespace."""
    from tritonsafe._guard import runtime

    names = {risky_sites.RUNTIME: runtime.FOUR_HELPERS, risky_sites.SWITCH: None}
    shell.user_global_ns.update(names)
    shell.user_ns_hidden.update(names)
    modules.guarded.add("__main__")


_wrapping = WrapOnImport(f"{_MODULE}:CachingCompiler.__call__", _compile)
stop = _wrapping.stop


def start() -> None:
    numba_support.start()
    _wrapping.start()
