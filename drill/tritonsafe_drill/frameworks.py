"""What a drill knows of each framework: its native writers, its trackers, and its validation."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import traceback
from typing import Any, Callable

from tritonsafe import _boot
from tritonsafe_drill import overlay

#: Trackers that a job starts by itself.
ENVIRONMENT = {
    **dict.fromkeys(("WANDB_MODE", "SWANLAB_MODE"), "disabled"),
    **dict.fromkeys(("COMET_MODE", "NEPTUNE_MODE"), "offline"),
    **dict.fromkeys(("COMET_AUTO_LOG_DISABLE", "CLEARML_OFFLINE_MODE"), "1"),
    "COMET_START_ONLINE": "0",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "YOLO_AUTOINSTALL": "false",
}

_LIGHTNINGS = "lightning.pytorch", "pytorch_lightning"


def _moving(place: int, names: str, move: Callable[[Any], Any]) -> Callable[..., Any]:
    """For native code that is given a path, by position or by one of these names."""

    def moved(value: Any) -> Any:
        return move(value) if isinstance(value, (str, os.PathLike)) else value

    def call(stock: Any, /, *args: Any, **options: Any) -> Any:
        given = (moved(x) if number == place else x for number, x in enumerate(args))
        return stock(
            *given, **{k: moved(x) if k in names.split() else x for k, x in options.items()}
        )

    return call


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _with(**values: Any) -> Callable[..., Any]:
    def call(stock: Any, /, *args: Any, **options: Any) -> Any:
        bound = inspect.signature(stock).bind(*args, **options)
        bound.arguments.update(values)
        return stock(*bound.args, **bound.kwargs)

    return call


def _without_hub(stock: Any, arguments: Any) -> None:
    stock(arguments)
    arguments.push_to_hub, arguments.report_to = False, []


def _own_callbacks(stock: Any, handler: Any, callback: Any) -> None:
    kind = callback if isinstance(callback, type) else type(callback)
    if not any(x.__module__.startswith("transformers.integrations") for x in kind.__mro__):
        stock(handler, callback)


def _dummy_loggers(package: str, stock: Any, connector: Any, *args: Any, **options: Any) -> None:
    stock(connector, *args, **options)
    dummy = sys.modules[f"{package}.loggers.logger"].DummyLogger
    connector.trainer.loggers = [dummy() for _ in connector.trainer.loggers]


def _by_index(stock: Any, data_set: Any, sampler: Any, total: int = 0, /, **options: Any) -> Any:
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


_WRITE, _READ = overlay.writable, overlay.readable

#: Each function, and what is called in its place with the function and its arguments.
_REPLACED: dict[str, Callable[..., Any]] = {
    "torch.serialization:save": _moving(1, "f", _WRITE),
    "torch.serialization:load": _moving(0, "f", _READ),
    "torch.jit._serialization:save": _moving(1, "f", _WRITE),
    "torch.distributed.rendezvous:FileStore": _moving(0, "", _WRITE),
    "safetensors:serialize_file": _moving(1, "filename", _WRITE),
    "safetensors.torch:load_file": _moving(0, "filename", _READ),
    "cv2:imwrite": _moving(0, "filename", _WRITE),
    "cv2:imread": _moving(0, "filename", _READ),
    "ultralytics.utils.callbacks.base:add_integration_callbacks": _nothing,
    "ultralytics.yolo.utils.callbacks.base:add_integration_callbacks": _nothing,
    "mmengine.visualization.visualizer:Visualizer.__init__": _with(vis_backends=None),
    "mmengine.runner.runner:Runner.save_checkpoint": _nothing,  # it may be to an object store
    "mmcv.runner.base_runner:BaseRunner.register_logger_hooks": _nothing,
    "detectron2.data.build:build_batch_data_loader": _by_index,
    "detectron2.utils.events:TensorboardXWriter.write": _nothing,
    "transformers.training_args:TrainingArguments.__post_init__": _without_hub,
    "transformers.trainer_callback:CallbackHandler.add_callback": _own_callbacks,
    "transformers.trainer:Trainer.init_hf_repo": _nothing,
    "transformers.trainer:Trainer.push_to_hub": _nothing,
    "transformers.trainer:Trainer._push_from_checkpoint": _nothing,
    **{f"{x}.trainer.trainer:Trainer.save_checkpoint": _nothing for x in _LIGHTNINGS},
    **{
        f"{x}.trainer.connectors.logger_connector.logger_connector:_LoggerConnector.configure_logger":
            functools.partial(_dummy_loggers, x)
        for x in _LIGHTNINGS
    },
}  # fmt: skip


def _replace(qualname: str, handler: Callable[..., Any], module: Any) -> None:
    """As soon as its module has run, so that those which import it by name get ours."""
    *path, name = qualname.split(".")
    owner = functools.reduce(lambda x, y: getattr(x, y, None), path, module)
    if (stock := getattr(owner, name, None)) is not None:

        @functools.wraps(stock, updated=())
        def replacement(*args: Any, **options: Any) -> Any:
            return handler(stock, *args, **options)

        setattr(owner, name, replacement)


def start() -> None:
    for target, handler in _REPLACED.items():
        module, _, qualname = target.partition(":")
        _boot.watch(module, functools.partial(_replace, qualname, handler))


def _ultralytics(trainer: Any) -> None:
    if getattr(trainer, "validator", None):
        trainer.validate()


def _mmengine(loop: Any) -> None:
    if loop.runner.val_loop:
        loop.runner.val_loop.run()


def _with_hooks(trainer: Any) -> None:
    """detectron2 and mmcv 1."""
    for hook in trainer._hooks:
        if hasattr(hook, "_do_eval"):
            hook._do_eval()
        elif hasattr(hook, "_do_evaluate"):
            hook._do_evaluate(trainer)


def _lightning(loop: Any) -> None:
    if loop.trainer.enable_validation:
        loop.trainer.validating = True
        loop.val_loop.run()


def _transformers(trainer: Any) -> None:
    if trainer.eval_dataset is not None:
        trainer.evaluate()


#: By the package and the name of the class that runs the training loop.
_VALIDATORS: dict[tuple[str, str], Callable[[Any], None]] = {
    ("ultralytics", "BaseTrainer"): _ultralytics,
    ("mmengine", "BaseLoop"): _mmengine,
    ("mmcv", "BaseRunner"): _with_hooks,
    ("detectron2", "TrainerBase"): _with_hooks,
    ("lightning", "_TrainingEpochLoop"): _lightning,
    ("pytorch_lightning", "_TrainingEpochLoop"): _lightning,
    ("transformers", "Trainer"): _transformers,
}


def validator() -> Callable[[], None] | None:
    """What runs the validation of the trainer that is among the callers."""
    found = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        with contextlib.suppress(KeyError):
            owner = frame.f_locals["self"] if "self" in frame.f_code.co_varnames else None
            for kind in type(owner).__mro__:
                if run := _VALIDATORS.get((kind.__module__.partition(".")[0], kind.__name__)):
                    found = functools.partial(run, owner)
    return found
