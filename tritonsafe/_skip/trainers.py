"""Dropping a step in each trainer, and keeping a skipped one from ending the run."""

from __future__ import annotations

import ast
import math
import sys
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any, Callable

import torch

from tritonsafe import _boot
from tritonsafe._code import changes, droppable
from tritonsafe._code.wrapping import Function, WrapOnImport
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
    return [(x.args[1], _finite) for x in calls if getattr(x.func, "attr", "") == definition.name]


def _intercept(name: str, selector: changes.Selector, module: ModuleType) -> None:
    try:
        changes.intercept_once(attrgetter(name)(module), "tritonsafe", selector)
    except (AttributeError, Mismatch) as error:
        log.warn(f"TRITONSAFE_SKIP does not cover {module.__name__}.{name}: {error}")


_HANDLERS: dict[str, Callable[..., Any]] = {
    "detectron2.engine.train_loop:SimpleTrainer.run_step": dropping(lambda _: None),
    "detectron2.engine.train_loop:AMPTrainer.run_step": dropping(lambda _: None),
    "detectron2.engine.train_loop:SimpleTrainer._write_metrics": _write_metrics,
    "mmengine.model.base_model.base_model:BaseModel.train_step": dropping(lambda _: {}),
    "mmengine.model.wrappers.distributed:MMDistributedDataParallel.train_step": dropping(
        lambda _: {}
    ),
    "mmdet.engine.hooks.checkloss_hook:CheckInvalidLossHook.after_train_iter": _unless_skipping,
    "lightning.pytorch.loops.optimization.automatic:Closure.closure": dropping(_no_closure_result),
    "pytorch_lightning.loops.optimization.automatic:Closure.closure": dropping(_no_closure_result),
    "transformers.trainer:Trainer.training_step": dropping(_no_loss),
    "ultralytics.engine.trainer:BaseTrainer._handle_nan_recovery": _recover_from_nan,
}

_INTERCEPTIONS = {
    "ultralytics.engine.trainer": partial(_intercept, "BaseTrainer._do_train", _rewrite_loop),
    "ultralytics.yolo.engine.trainer": partial(_intercept, "BaseTrainer._do_train", _rewrite_loop),
    "torchvision.ops.roi_align": partial(_intercept, "roi_align", _select_rois),
    "torchvision.ops.ps_roi_align": partial(_intercept, "ps_roi_align", _select_rois),
}

_WRAPS = [WrapOnImport(target, handler, missing_ok=True) for target, handler in _HANDLERS.items()]


def start() -> None:
    for wrap in _WRAPS:
        wrap.start()
    for module, intercept in _INTERCEPTIONS.items():
        _boot.unwatch(module, intercept)
        _boot.watch(module, intercept)
