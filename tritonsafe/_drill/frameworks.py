"""Keeping each library's native writers, caches, trackers and uploads inside the drill."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any, Callable

from tritonsafe import _boot
from tritonsafe._code.wrapping import Function, WrapOnImport
from tritonsafe._drill import overlay

#: Trackers that a job starts by itself.
_OFFLINE = {
    **dict.fromkeys(("WANDB_MODE", "SWANLAB_MODE"), "disabled"),
    **dict.fromkeys(("COMET_MODE", "NEPTUNE_MODE"), "offline"),
    **dict.fromkeys(("COMET_AUTO_LOG_DISABLE", "CLEARML_OFFLINE_MODE"), "1"),
    "COMET_START_ONLINE": "0",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "YOLO_AUTOINSTALL": "false",
}

#: Folders that native code writes to. Each gets a new one. Downloads go through the overlay.
_CACHES = (
    *("TRITON_CACHE_DIR", "TRITON_DUMP_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
    *("PYTORCH_KERNEL_CACHE_PATH", "CUDA_CACHE_PATH", "CCACHE_DIR", "HF_XET_CACHE"),
    *("MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR", "AMD_COMGR_CACHE_DIR"),
)

#: Files that native code writes to, if they are set.
_LOGS = "NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE"

_LIGHTNINGS = "lightning.pytorch", "pytorch_lightning"


def environment(folder: str, real_writes: bool) -> dict[str, str]:
    """The variables that a job is given. This makes the folders that they name."""
    variables = {**_OFFLINE, "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    if real_writes:
        return variables
    folders = {"TMPDIR": f"{folder}/tmp", **{name: f"{folder}/{name}" for name in _CACHES}}
    for path in folders.values():
        os.makedirs(path, exist_ok=True)
    logs = {name: f"{folder}/{name}" for name in _LOGS if name in os.environ}
    return {**variables, **folders, **logs, "HF_HUB_DISABLE_XET": "1"}  # xet downloads natively


def _redirecting(place: int, names: str, move: Callable[[Any], Any]) -> Function:
    """A handler that passes a path through `move`. It is at `place`, or has one of `names`."""

    def moved(value: Any) -> Any:
        return move(value) if isinstance(value, (str, os.PathLike)) else value

    def call(stock: Function, /, *args: Any, **options: Any) -> Any:
        given = (moved(x) if number == place else x for number, x in enumerate(args))
        return stock(
            *given, **{k: moved(x) if k in names.split() else x for k, x in options.items()}
        )

    return call


def _database(name: Any) -> Any:
    """A database of SQLite's has its latest changes in files beside it."""
    text = os.fspath(name)
    prefix = "file:" if text.startswith("file:") else ""
    path, mark, query = text[len(prefix) :].partition("?") if prefix else (text, "", "")
    if path in ("", ":memory:") or "mode=memory" in query:
        return name
    for beside in filter(os.path.exists, (f"{path}-wal", f"{path}-journal")):
        overlay.writable(beside, keep=True)
    return f"{prefix}{overlay.writable(path, keep=True)}{mark}{query}"


def _unless_remote(stock: Function, owner: Any, /, *args: Any, **options: Any) -> Any:
    """Checkpoints are neither saved to an object store, nor deleted there."""
    paths = [*args, *options.values(), getattr(owner, "out_dir", None)]
    is_url = any(isinstance(path, str) and "://" in path for path in paths)
    backend = type(getattr(owner, "file_backend", None)).__name__  # mmengine's
    if is_url or backend not in ("NoneType", "LocalBackend"):
        return None
    return stock(owner, *args, **options)


def _with_drill_environment(
    variables: dict[str, str], stock: Function, /, *args: Any, **options: Any
) -> Any:
    """A child that is given an environment of its own is part of the job too."""
    if options.get("env") is not None:
        options["env"] = {**variables, **options["env"]}
    if options.get("cwd") is not None:
        options["cwd"] = overlay.readable(options["cwd"])
    return stock(*args, **options)


def _do_nothing(*_: object, **__: object) -> None:
    return None


def _with_arguments(**values: Any) -> Function:
    def call(stock: Function, /, *args: Any, **options: Any) -> Any:
        bound = inspect.signature(stock).bind(*args, **options)
        bound.arguments.update(values)
        return stock(*bound.args, **bound.kwargs)

    return call


def _without_hub(stock: Function, arguments: Any) -> None:
    stock(arguments)
    arguments.push_to_hub, arguments.report_to = False, []


def _own_callbacks(stock: Function, handler: Any, callback: Any) -> None:
    kind = callback if isinstance(callback, type) else type(callback)
    if not any(x.__module__.startswith("transformers.integrations") for x in kind.__mro__):
        stock(handler, callback)


def _dummy_loggers(
    package: str, stock: Function, connector: Any, *args: Any, **options: Any
) -> None:
    stock(connector, *args, **options)
    dummy = sys.modules[f"{package}.loggers.logger"].DummyLogger
    connector.trainer.loggers = [dummy() for _ in connector.trainer.loggers]


def _by_index(
    stock: Function, data_set: Any, sampler: Any, total: int = 0, /, **options: Any
) -> Any:
    """detectron2 hides its indices in an iterable data set."""
    from torch.utils.data import DataLoader, IterableDataset

    total = total or options.pop("total_batch_size")
    if isinstance(data_set, IterableDataset):
        return stock(data_set, sampler, total, **options)
    build = stock.__globals__
    return DataLoader(
        data_set,
        options.get("single_gpu_batch_size") or total // build["get_world_size"](),
        sampler=sampler,
        num_workers=options.get("num_workers", 0),
        collate_fn=options.get("collate_fn") or build["trivial_batch_collator"],
        worker_init_fn=build["worker_init_reset_seed"],
    )


#: Native writers that ordinary jobs use. The sandbox would refuse them a real path.
_REDIRECTED: dict[str, Function] = {
    "torch.serialization:save": _redirecting(1, "f", overlay.writable),
    "torch.jit._serialization:save": _redirecting(1, "f", overlay.writable),
    "torch.jit._script:RecursiveScriptModule.save": _redirecting(1, "f", overlay.writable),
    "torch.jit._script:ScriptModule.save": _redirecting(1, "f", overlay.writable),
    "torch.autograd.profiler:profile.export_chrome_trace": _redirecting(
        1, "path", overlay.writable
    ),
    "torchvision.io.image:write_file": _redirecting(0, "filename", overlay.writable),
    "torchvision.io.image:read_file": _redirecting(
        0, "path", overlay.readable
    ),  # it asks for the size
    "tokenizers:Tokenizer.save": _redirecting(1, "path", overlay.writable),
    "torch.distributed.rendezvous:FileStore": _redirecting(0, "", overlay.writable),
    "safetensors:serialize_file": _redirecting(1, "filename", overlay.writable),
    "cv2:imwrite": _redirecting(0, "filename", overlay.writable),
    "sqlite3.dbapi2:connect": _redirecting(0, "database", _database),
}

#: Each function, and what is called in its place with the function and its arguments.
_REPLACED: dict[str, Function] = {
    "ultralytics.utils.callbacks.base:add_integration_callbacks": _do_nothing,
    "ultralytics.yolo.utils.callbacks.base:add_integration_callbacks": _do_nothing,
    "mmengine.visualization.visualizer:Visualizer.__init__": _with_arguments(vis_backends=None),
    "mmengine.runner.runner:Runner.save_checkpoint": _unless_remote,
    "mmengine.hooks.checkpoint_hook:CheckpointHook._save_checkpoint": _unless_remote,
    "mmengine.hooks.checkpoint_hook:CheckpointHook._save_best_checkpoint": _unless_remote,
    "mmcv.runner.base_runner:BaseRunner.register_logger_hooks": _do_nothing,
    "detectron2.data.build:build_batch_data_loader": _by_index,
    "detectron2.utils.events:TensorboardXWriter.write": _do_nothing,
    "transformers.training_args:TrainingArguments.__post_init__": _without_hub,
    "transformers.trainer_callback:CallbackHandler.add_callback": _own_callbacks,
    "transformers.trainer:Trainer.init_hf_repo": _do_nothing,
    "transformers.trainer:Trainer.push_to_hub": _do_nothing,
    "transformers.trainer:Trainer._push_from_checkpoint": _do_nothing,
    **{f"{x}.trainer.trainer:Trainer.save_checkpoint": _unless_remote for x in _LIGHTNINGS},
    **{f"{x}.strategies.strategy:Strategy.remove_checkpoint": _unless_remote for x in _LIGHTNINGS},
    **{
        f"{x}.trainer.connectors.logger_connector.logger_connector:_LoggerConnector.configure_logger":
            functools.partial(_dummy_loggers, x)
        for x in _LIGHTNINGS
    },
}  # fmt: skip


def start(folder: str, real_writes: bool) -> None:
    names = [*environment(folder, real_writes), _boot.DRILL, "TRITONSAFE_REPORT"]
    variables = {name: os.environ[name] for name in names if name in os.environ}
    table = dict(_REPLACED) if real_writes else {**_REPLACED, **_REDIRECTED}
    table["subprocess:Popen.__init__"] = functools.partial(_with_drill_environment, variables)
    for target, handler in table.items():
        WrapOnImport(target, handler, missing_ok=True).start()
