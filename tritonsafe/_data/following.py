"""Putting the hooks on a loader's iterator, and on the backward passes that its batches lead to."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from torch.utils.data import get_worker_info
from torch.utils.data.dataloader import (
    DataLoader,
    _BaseDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

from tritonsafe._code import callers
from tritonsafe._data import (
    current,
    deaths,
    fetching,
    fields,
    journal,
    naming,
    sharing,
    tracking,
    weak,
)
from tritonsafe._dispatch import backward
from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._errors import Mismatch
from tritonsafe._nan import hooks as nan
from tritonsafe._record import slots, writing
from tritonsafe._reporting.deaths import watch as watch_deaths
from tritonsafe._skip import limit, loading, samples
from tritonsafe_kernels.errors import ignoring

_can_watch_steps = True


def make_iterator(stock: Callable[[Any], Any], loader: Any) -> Any:
    """With workers, the record must be there before they start."""
    if loader.num_workers:
        call_outside_graph(journal.start, None)
        call_outside_graph(sharing.share_with_workers, None)
    return stock(loader)


def reset(
    stock: Callable[..., None],
    iterator: _BaseDataLoaderIter,
    loader: DataLoader[Any],
    is_first: bool,
) -> None:
    """Follow an iterator that has workers. It sends for batches while it is still being made."""
    stock(iterator, loader, is_first)
    call_outside_graph(_follow, loader, iterator)


def create_fetcher(stock: Callable[..., Any], /, *args: Any) -> Any:
    """Any iterator with no workers makes one, even if its loader is a subclass's own."""
    fetcher = stock(*args)
    if get_worker_info():
        return _follow_workers_fetcher(fetcher)
    return call_outside_graph(_follow_fetcher, fetcher)


@naming.hook
def _follow_workers_fetcher(fetcher: Any) -> None:
    if (link := sharing.received(fetcher.collate_fn)) and (info := get_worker_info()):
        data_set = fetcher.dataset
        observer = fetching.observe_in_worker(fetcher, link, info.id)
        if link.skip:
            loading.tolerate(fetcher, data_set, observer, link.skip)


@naming.hook
def _follow_fetcher(fetcher: Any) -> None:
    makers = (x for x in callers.variables("self", "loader") if isinstance(x[1], DataLoader))
    iterator, loader = next(makers, (None, None))
    if isinstance(iterator, _BaseDataLoaderIter):
        _follow(loader, iterator)
        if tracker := tracking.tracker_of(iterator):
            data_set, is_torchs = fetcher.dataset, type(iterator) is _SingleProcessDataLoaderIter
            tracker.observer = fetching.Observer(
                fetcher, writing.current, tracker.number, is_torchs
            )
            if isinstance(tracker.next_data, samples.Pass):
                loading.tolerate(fetcher, data_set, tracker.observer, limit())


@naming.hook
def _follow(loader: DataLoader[Any], iterator: _BaseDataLoaderIter) -> None:
    """Track the batches of a new pass."""
    watch_deaths(deaths.report)
    listener = journal.start(None)
    weak.allow_swapping()
    _watch_steps()
    with ignoring(AttributeError, TypeError):  # a subclass with ways of its own
        size = loader.batch_size or fields.attributes(loader.batch_sampler).get("batch_size")
        if not (tracker := tracking.tracker_of(iterator)):
            next_data = samples.Pass(loader) if limit() else None
            tracker = tracking.BatchTracker(iterator, size, next_data)
        if isinstance(tracker.next_data, samples.Pass):
            tracker.next_data.begin()
        tracker.listener, tracker.has_trained_in_this_pass = listener, False
        tracker.on_pause = nan.on_pause


def _watch_steps() -> None:
    global _can_watch_steps
    try:
        if _can_watch_steps:
            backward.watch_engine(_before_backward, _after_backward)
            nan.start(None)
    except Mismatch:  # torch has no source here, or a plugin has patched the function
        _can_watch_steps = False


@naming.hook
def _before_backward(roots: Sequence[Any]) -> None:
    if not backward.is_inner_pass():
        held = current.begin_step(roots)
        journal.on_phase(slots.BACKWARD, held)
        nan.before_backward(roots, held)


@naming.hook
def _after_backward(_: object) -> None:
    if not backward.is_inner_pass():
        if following := current.end_step():
            journal.on_phase(slots.RUNNING, following)
        nan.after_backward(None)
