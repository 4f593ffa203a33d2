"""`reduce_dict`, with which DETR's forks average their losses over the ranks, for the log.

A rank with no objects has no denoising losses, so its tensor is shorter than the others'. Each rank
of a detector leaves its losses' names in the store, just as the function comes to its all-reduce.
Only a rank with no objects reads them. If the all-reduce would fail, that rank starts again with a
zero for each loss that it lacks. No collective is added.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist

from tritonsafe._code import callers
from tritonsafe._ddp import evidence, repairing
from tritonsafe._ddp.store import RankStore, store_of
from tritonsafe._patches.types import Intercept, Patch, Replace
from tritonsafe._reporting.repairs import report_repair


class _MissingLosses(BaseException):
    """Leaves the stock function before its all-reduce. No `except Exception` there can catch it."""


class _CurrentCall(threading.local):
    #: The names of the running call's losses.
    names: list[str] | None = None


class _History:
    """The all-reduces of one process group. Every rank comes to as many, so a count names one."""

    def __init__(self) -> None:
        self.count = 0
        self.store: RankStore | None = None
        #: The names that this rank has last posted, and those of its last batch with objects.
        self.posted: list[str] | None = None
        self.usual: list[str] | None = None
        #: A rank has not answered, so none is waited for again.
        self.has_given_up = False


_current_call = _CurrentCall()
_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


def patches(target: str, all_reduce: str) -> list[Patch]:
    """Programs of every kind have a `reduce_dict`, so its calls are no sign of a detector."""
    reason = "a rank with no objects has fewer losses, which hangs the job"
    return [
        Intercept(target, reason, {all_reduce: before_all_reduce}, announces=False),
        Replace(target, reason, reduce_dict, announces=False),
    ]


def reduce_dict(stock: Callable[..., Any], losses: Any, /, *args: Any, **options: Any) -> Any:
    """Run the stock function, and once more with zeros if this rank turns out to lack losses."""
    is_plain = isinstance(losses, dict) and all(type(name) is str for name in losses)
    _current_call.names = sorted(losses) if is_plain else None
    try:
        return stock(losses, *args, **options)
    except _MissingLosses as stop:
        missing = stop.args
    finally:
        _current_call.names = None
    some = ", ".join(missing[:3]) + (", ..." if len(missing) > 3 else "")
    report_repair("reduce_dict", f"this rank lacks the others' losses {some}; took them to be zero")
    zero = torch.zeros_like(next(iter(losses.values())))
    return stock({**losses, **dict.fromkeys(missing, zero)}, *args, **options)


def before_all_reduce(all_reduce: Callable[..., Any]) -> Callable[..., Any]:
    """Intercepts the stock function's `all_reduce`, and raises if losses are missing."""
    names, _current_call.names = _current_call.names, None
    if names is not None:
        missing: list[str] = []
        _compare_names(names, missing)
        if missing:
            raise _MissingLosses(*missing)
    return all_reduce


@repairing.hook
def _compare_names(names: list[str], missing: list[str]) -> None:
    """Fills `missing` with the other ranks' names, if without them the all-reduce must fail."""
    group = dist.group.WORLD
    if group is None or not store_of(group):
        return
    history = _histories.setdefault(group, _History())
    history.count += 1
    has_objects = evidence.has_objects(next(callers.variables("targets"), None))
    if has_objects is None and history.store is None:
        return
    store = history.store = history.store or RankStore(group, "losses")
    if names != history.posted:
        store.post("names", [history.count, names])
        history.posted = names
    store.post("count", history.count)
    if has_objects is not False:
        history.usual = names
    elif names != history.usual and not history.has_given_up:
        missing += _missing_names(history, store, names)


def _missing_names(history: _History, store: RankStore, names: list[str]) -> list[str]:
    """Wait for the other ranks to reach this all-reduce, and return what `names` lacks."""
    if store.gather("count", lambda count: count >= history.count) is None:
        history.has_given_up = True
        return []
    posts = [store.read("names", rank) for rank in range(store.size)]
    if any(post is None or post[0] > history.count for post in posts):
        return []
    fullest = max((own for _, own in posts), key=len)
    return sorted(set(fullest) - set(names)) if set(names) < set(fullest) else []
