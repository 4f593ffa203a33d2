"""Finding the process's layers of a class.

Neither a GradScaler nor an optimiser knows its model, and a compiled model runs no hook of a layer.
So the garbage collector is asked, which takes some tens of milliseconds and is seldom done.
"""

from __future__ import annotations

import gc
import math
import weakref
from time import monotonic
from typing import Any, Iterator

from torch.nn.modules.batchnorm import _NormBase

#: A program may make an optimiser for each step. Searches take a second, and then this share.
_SHARE_OF_TIME = 0.01

#: By their `id`. They are kept between searches, since `gc.freeze` hides objects.
_norms: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_may_have_changed = True
_next_search = -math.inf


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)


def instances(kind: type) -> list[Any]:
    """Not by `isinstance`, which would wake lazy proxies."""
    return [x for x in gc.get_referrers(*_subclasses(kind)) if issubclass(type(x), kind)]


def expect_new() -> None:
    """There is a sign of a new model, such as a new optimiser."""
    global _may_have_changed
    _may_have_changed = True


def norms_in_training() -> list[Any]:
    """The layers whose running statistics a forward pass would change."""
    global _may_have_changed, _next_search
    if _may_have_changed and (start := monotonic()) >= _next_search:
        _norms.update({id(x): x for x in instances(_NormBase)})
        _may_have_changed = False
        in_arrears = max(_next_search, start - 1 / _SHARE_OF_TIME)
        _next_search = in_arrears + (monotonic() - start) / _SHARE_OF_TIME
    alive = (reference() for reference in _norms.valuerefs())
    return [x for x in alive if getattr(x, "training", False)]
