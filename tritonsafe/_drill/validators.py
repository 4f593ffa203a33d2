"""Starting each framework's validation in the middle of its training."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from typing import Any, Callable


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
