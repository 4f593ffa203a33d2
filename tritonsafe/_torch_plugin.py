"""torch's own plugin: it keeps the run's record, names the batch of any death or NaN, explains
ragged batches, keeps a loader within its shared memory, keeps batch norm's statistics finite and
DDP's ranks in step, and skips what `TRITONSAFE_SKIP` allows.

This loads in every process that imports torch, so each replacement imports its code when it runs.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any, Callable

from tritonsafe import Intercept, Plugin, Replace, _settings
from tritonsafe._code import changes
from tritonsafe._patches.expect import expect

Stock = Callable[..., Any]


def _collate(stock: Stock, batch: Any) -> Any:
    from tritonsafe._data import collating

    return collating.collate(stock, batch)


def _make_iterator(stock: Stock, loader: Any) -> Any:
    from tritonsafe._dispatch.modes import call_outside_graph

    # `torch.compile` would look at each function that runs during this, the first import.
    following = call_outside_graph(importlib.import_module, "tritonsafe._data.following")
    if loader.num_workers:
        call_outside_graph(_hook_transport)
    return following.make_iterator(stock, loader)


def _create_fetcher(stock: Stock, /, *args: Any) -> Any:
    from torch.utils.data import get_worker_info

    from tritonsafe._data import following
    from tritonsafe._dispatch.modes import call_outside_graph

    if get_worker_info():  # a spawned one has inherited no hooks
        call_outside_graph(_hook_transport)
    return following.create_fetcher(stock, *args)


def _hook_transport() -> None:
    """These hooks go with the row of `_new_shared`, so that one name switches them all off."""
    from torch.storage import _StorageBase

    functions = changes.functions_of(getattr(_StorageBase, "_new_shared", None))
    if any(changes.stock_code(x) is not x.__code__ for x in functions):
        from tritonsafe._transport import hooks

        hooks.install(None)


def _new_shared(stock: Stock, cls: type, size: int, *, device: Any) -> Any:
    from tritonsafe._transport import hooks

    return hooks.new_shared(stock, cls, size, device)


def _check_new_shared(stock: Stock) -> str | None:
    if sys.platform != "linux":
        return "it is needed only on Linux"
    if not hasattr(sys.modules["torch.storage"], "UntypedStorage"):
        return "it needs torch 1.13 or later"
    return expect(params="cls size device", uses="_new_using_fd_cpu")(stock)


def _reset(stock: Stock, /, *args: Any) -> None:
    from tritonsafe._data import following

    following.reset(stock, *args)


def _wrap_error(stock: Stock, /, *args: Any) -> None:
    from tritonsafe._data import deaths

    deaths.wrap_error(stock, *args)


def _make_reducer(stock: Stock, /, *args: Any) -> None:
    from tritonsafe._ddp import hooks

    hooks.make_reducer(stock, *args)


def _on_scaler(value: Any) -> Any:
    from tritonsafe._norms import scaler

    return scaler.start(value)


def _unpickle_scaler(stock: Stock, scaler: Any, state: Any) -> None:
    stock(scaler, state)
    if scaler.is_enabled():
        _on_scaler(None)


def _start_skipping() -> None:
    if _settings.current.skip:
        from tritonsafe._skip import hooks

        hooks.start(None)


#: Before torch 2.3 there was one for CUDA alone.
_AMP = "torch.amp" if "torch.amp.grad_scaler" in sys.modules else "torch.cuda.amp"
_RUINED_STATISTICS = "a step that it skips may have left batch norm's statistics NaN for good"

plugin = Plugin(
    "torch",
    [
        Replace(
            "torch.utils.data._utils.collate:default_collate",
            reason="the error for a ragged batch names neither the field nor the samples",
            replacement=_collate,
            check=expect(params="batch"),
        ),
        Replace(
            "torch.utils.data.dataloader:DataLoader._get_iterator",
            reason="workers have nowhere to say what they are loading",
            replacement=_make_iterator,
            check=expect(params="self", uses="num_workers"),
        ),
        Replace(
            "torch.utils.data.dataloader:_DatasetKind.create_fetcher",
            reason="an error, a kill, a hang or a NaN does not name its batch",
            replacement=_create_fetcher,
            check=expect(params="kind dataset auto_collation collate_fn drop_last"),
        ),
        Replace(
            "torch.utils.data.dataloader:_BaseDataLoaderIter._reset",
            reason="an error does not name a batch that workers have loaded",
            replacement=_reset,
            check=expect(params="self loader first_iter"),
        ),
        Replace(
            "torch.storage:_StorageBase._new_shared",
            reason="a loader's workers run out of shared memory or of open files",
            replacement=_new_shared,
            check=_check_new_shared,
        ),
        Replace(
            "torch._utils:ExceptionWrapper.__init__",
            reason="a worker's error does not name the sample that it was loading",
            replacement=_wrap_error,
            check=expect(params="self exc_info where"),
        ),
        Replace(
            "torch.nn.parallel.distributed:DistributedDataParallel._ddp_init_helper",
            reason="a rank whose batch has no objects skips a layer, and leaves the others waiting",
            replacement=_make_reducer,
            check=expect(uses="Reducer"),
        ),
        Intercept(
            f"{_AMP}.grad_scaler:GradScaler.__init__",
            reason=_RUINED_STATISTICS,
            handlers={"init_scale": _on_scaler},  # only a scaler that is enabled reads it
        ),
        Replace(
            f"{_AMP}.grad_scaler:GradScaler.__setstate__",
            reason=_RUINED_STATISTICS,
            replacement=_unpickle_scaler,
            check=expect(params="self state"),
        ),
    ],
)

_settings.listen(_start_skipping)
