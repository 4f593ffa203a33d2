"""Finding the process's norm layers.

Neither a GradScaler nor an optimiser knows its model, and a compiled model runs no hook of a layer.
So the garbage collector is asked once, and later layers are noted as they are made or copied.
"""

from __future__ import annotations

import ast
import gc
import weakref
from typing import Any, Iterator

from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase

from tritonsafe._code import changes
from tritonsafe._dispatch import modes

#: By their `id`.
_norms: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _subclasses(kind: type[Any]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)


def instances(kind: type) -> list[Any]:
    """It takes some tens of milliseconds. `isinstance` would wake lazy proxies."""
    return [x for x in gc.get_referrers(*_subclasses(kind)) if issubclass(type(x), kind)]


def _note(module: Any) -> Any:
    if not modes.is_dynamo_tracing() and issubclass(type(module), _NormBase):
        _norms[id(module)] = module
    return module


def _select_self(definition: ast.FunctionDef) -> list[tuple[ast.expr, changes.Hook]]:
    names = (x for x in ast.walk(definition) if isinstance(x, ast.Name) and x.id == "self")
    return [(next(names), _note)]


def follow() -> None:
    """Raises `Mismatch` if torch has no source."""
    (initialiser,) = changes.functions_of(_NormBase.__init__)
    if changes.stock_code(initialiser) is initialiser.__code__:
        changes.intercept_once(initialiser, "tritonsafe", _select_self)
        changes.intercept_once(Module.__setstate__, "tritonsafe", _select_self)
        _norms.update({id(x): x for x in instances(_NormBase)})


def norms() -> list[Any]:
    return [x for reference in _norms.valuerefs() if (x := reference()) is not None]
