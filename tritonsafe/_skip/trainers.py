"""Dropping a step in each trainer, and keeping a skipped one from ending the run."""

from __future__ import annotations

import ast
import math
import sys
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch

from tritonsafe import _boot
from tritonsafe._code import changes, droppable
from tritonsafe._code.risky_sites import called_name
from tritonsafe._code.wrapping import Function, WrapOnImport, wrap
from tritonsafe._dispatch import modes
from tritonsafe._errors import Mismatch
from tritonsafe._reporting import log
from tritonsafe._skip import gradients, limit
from tritonsafe._skip.dropping import dropping
from tritonsafe_kernels.errors import ignoring


def _no_closure_result(closure: Any) -> Any:
    """As when `training_step` returns None, which is Lightning's own way to skip a batch."""
    if closure._zero_grad_fn is not None:
        closure._zero_grad_fn()
    return sys.modules[type(closure).__module__].ClosureResult(None)


def _untoggle(loop: Any) -> None:
    """A step of Lightning's manual optimisation may have frozen other optimisers' weights."""
    frozen = loop.trainer.lightning_module._param_requires_grad_state
    while frozen:
        weight, requires_grad = frozen.popitem()
        weight.requires_grad = requires_grad


def _no_loss(trainer: Any) -> torch.Tensor:
    """`Trainer` goes on to its optimiser, and a GradScaler then needs a scale and a gradient."""
    zero = torch.zeros((), device=trainer.args.device)
    if trainer.accelerator.scaler:
        trainer.accelerator.scaler.scale(zero)
    weights = [x for x in gradients.parameters([trainer.optimizer]) if x.requires_grad]
    if all(x.grad is None for x in weights):
        weights[0].grad = torch.zeros_like(weights[0])
    # With that filter, it logs the mean loss in the place of NaN.
    return zero + (math.nan if trainer.args.logging_nan_inf_filter else 0)


def _with_override(name: str, handler: Function, of: str = "") -> Function:
    """For a trainer's `train`, since a subclass may have a step that does not call its base's.

    Args:
        name: the step's method.
        of: the trainer's attribute that has that method, if the trainer itself does not.
    """

    def train(stock: Function, trainer: Any, /, *args: Any, **options: Any) -> Any:
        kind = type(getattr(trainer, of, trainer))
        step: Any = getattr(kind, name, None)
        is_own = step and step.__module__.split(".")[0] != stock.__module__.split(".")[0]
        if is_own and getattr(step, "handler", None) is not handler:
            wrap(kind, name, lambda own: lambda *x, **y: handler(own, *x, **y))
            getattr(kind, name).handler = handler
        return stock(trainer, *args, **options)

    return train


def _unless_skipping(stock: Function, /, *args: Any, **options: Any) -> Any:
    return None if limit() else stock(*args, **options)


def _write_metrics(stock: Function, /, *args: Any, **options: Any) -> None:
    """detectron2 raises on rank 0 alone, for any rank's loss. All are about to skip the step."""
    with ignoring(*[FloatingPointError] if limit() else []):
        stock(*args, **options)


def _recover_from_nan(stock: Function, trainer: Any, /, *args: Any, **options: Any) -> Any:
    """ultralytics would run the epoch again if its last loss was NaN, although that was skipped."""
    if limit() and trainer.loss is not None:
        trainer.loss = trainer.loss.detach().nan_to_num()
    return stock(trainer, *args, **options)


def _rewrite_loop(definition: ast.FunctionDef) -> list[tuple[ast.expr, changes.Hook]]:
    """ultralytics' step is no function of its own, so its loop is rewritten as a plain one is."""
    droppable.rewrite(definition)
    return []


def _finite(rois: torch.Tensor) -> torch.Tensor:
    """A NaN box crashes RoIAlign on a CPU, before it can make the loss NaN and be skipped."""
    return rois if modes.is_capturing() or not limit() else rois.nan_to_num(0, 0, 0)


def _select_rois(definition: ast.FunctionDef) -> list[tuple[ast.expr, changes.Hook]]:
    calls = (x for x in ast.walk(definition) if isinstance(x, ast.Call))
    return [(x.args[1], _finite) for x in calls if called_name(x) == definition.name]


def _intercept(name: str, selector: changes.Selector, module: ModuleType) -> None:
    try:
        changes.intercept_once(attrgetter(name)(module), "tritonsafe", selector)
    except (AttributeError, Mismatch) as error:
        log.warn(f"TRITONSAFE_SKIP does not cover {module.__name__}.{name}: {error}")


_DETECTRON2, _MMENGINE = dropping(lambda _: None), dropping(lambda _: {})
_TRANSFORMERS, _LIGHTNING = dropping(_no_loss), dropping(_no_closure_result)

_HANDLERS: dict[str, Function] = {
    "detectron2.engine.train_loop:SimpleTrainer.run_step": _DETECTRON2,
    "detectron2.engine.train_loop:AMPTrainer.run_step": _DETECTRON2,
    "detectron2.engine.train_loop:TrainerBase.train": _with_override("run_step", _DETECTRON2),
    "detectron2.engine.train_loop:SimpleTrainer._write_metrics": _write_metrics,
    "mmengine.model.base_model.base_model:BaseModel.train_step": _MMENGINE,
    "mmengine.model.wrappers.distributed:MMDistributedDataParallel.train_step": _MMENGINE,
    "mmengine.runner.runner:Runner.train": _with_override("train_step", _MMENGINE, of="model"),
    "mmdet.engine.hooks.checkloss_hook:CheckInvalidLossHook.after_train_iter": _unless_skipping,
    "transformers.trainer:Trainer.training_step": _TRANSFORMERS,
    "transformers.trainer:Trainer.train": _with_override("training_step", _TRANSFORMERS),
    "ultralytics.engine.trainer:BaseTrainer._handle_nan_recovery": _recover_from_nan,
}
for _loops in ("lightning.pytorch.loops.optimization", "pytorch_lightning.loops.optimization"):
    _HANDLERS[f"{_loops}.automatic:Closure.closure"] = _LIGHTNING
    _HANDLERS[f"{_loops}.manual:_ManualOptimization.advance"] = dropping(_untoggle)

_INTERCEPTIONS = {
    "ultralytics.engine.trainer": partial(_intercept, "BaseTrainer._do_train", _rewrite_loop),
    "ultralytics.yolo.engine.trainer": partial(_intercept, "BaseTrainer._do_train", _rewrite_loop),
    "torchvision.ops.roi_align": partial(_intercept, "roi_align", _select_rois),
    "torchvision.ops.ps_roi_align": partial(_intercept, "ps_roi_align", _select_rois),
}

_WRAPS = [WrapOnImport(target, handler, missing_ok=True) for target, handler in _HANDLERS.items()]


def start() -> None:
    for method in _WRAPS:
        method.start()
    for module, intercept in _INTERCEPTIONS.items():
        _boot.unwatch(module, intercept)
        _boot.watch(module, intercept)
