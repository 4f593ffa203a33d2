"""Guarding each cell of IPython, and so of Jupyter and Colab, as it is compiled."""

from __future__ import annotations

import ast
import copy
import functools
import sys
from typing import Any

from tritonsafe import _boot
from tritonsafe._code import risky_sites, source
from tritonsafe._errors import Mismatch
from tritonsafe._guard import modules, numba_support
from tritonsafe._reporting import log

_MODULE = "IPython.core.interactiveshell"

_is_on = False


def current_shell() -> Any:
    module: Any = sys.modules.get(_MODULE)
    kind = getattr(module, "InteractiveShell", None)
    return kind.instance() if kind and kind.initialized() else None


def _hook_compiler(module: Any) -> None:
    """IPython compiles a cell one statement at a time, with an instance of this class."""
    compiler = module.CachingCompiler
    stock_call = compiler.__call__
    if getattr(stock_call, "is_ours", False):
        return

    @functools.wraps(stock_call)
    def call(self: Any, tree: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        stock, shell = stock_call(self, tree, filename, *args, **kwargs), current_shell()
        if not (_is_on and shell and isinstance(tree, ast.AST)):
            return stock
        try:
            tree = copy.deepcopy(tree)
            risky_sites.rewrite_sites(tree, filename)
            with source.quietly():
                guarded = stock_call(self, tree, filename, *args, **kwargs)
        except (Mismatch, RecursionError) as error:
            log.warn(f"a cell is not guarded: {error}")
            return stock
        _prepare(shell)
        return source.remembered(stock, guarded)

    call.is_ours = True  # type: ignore[attr-defined]
    compiler.__call__ = call


def _prepare(shell: Any) -> None:
    """For each statement, since `%reset` empties the namespace."""
    from tritonsafe._guard import runtime

    names = {risky_sites.RUNTIME: runtime.HELPERS, risky_sites.SWITCH: None}
    shell.user_global_ns.update(names)
    shell.user_ns_hidden.update(names)
    modules.guarded.add("__main__")


def start() -> None:
    global _is_on
    if not _is_on:
        _is_on = True
        numba_support.start()
        _boot.watch(_MODULE, _hook_compiler)


def stop() -> None:
    global _is_on
    _is_on = False
    _boot.unwatch(_MODULE, _hook_compiler)
