"""Hooking optimisers, scalers, the backward pass and the trainers, once the switch is set."""

from __future__ import annotations

from typing import Any

from tritonsafe._code.wrapping import Function, WrapOnImport
from tritonsafe._dispatch import backward
from tritonsafe._dispatch.modes import GRAD_SCALER
from tritonsafe._norms import layers
from tritonsafe._skip import gate, judging, limit, skipping, trainers


def _hook_step(stock: Function, optimiser: Any) -> None:
    """torch calls this as an optimiser is made or unpickled."""
    stock(optimiser)
    if limit():
        gate.add_optimiser(optimiser)


def _make_scale(stock: Function, scaler: Any, device: Any) -> None:
    stock(scaler, device)
    judging.training.scalers.add(scaler)


def _load_state(stock: Function, /, *args: Any, **options: Any) -> Any:
    """In a loop with no loader, nothing else shows that the copied statistics are out of date."""
    result = stock(*args, **options)
    if limit():
        judging.before_batch(None)
    return result


_HANDLERS: dict[str, Function] = {
    "torch.nn.modules.module:Module.load_state_dict": _load_state,
    "torch.optim.optimizer:Optimizer._patch_step_function": _hook_step,
    "torch.optim.optimizer:Optimizer._hook_for_profile": _hook_step,  # before torch 2.0
    f"{GRAD_SCALER.__module__}:GradScaler._lazy_init_scale_growth_tracker": _make_scale,
    f"{GRAD_SCALER.__module__}:GradScaler.step": gate.scaled_step,
}

_WRAPS = [WrapOnImport(target, handler, missing_ok=True) for target, handler in _HANDLERS.items()]


@skipping.hook
def start(_: None) -> None:
    backward.watch_engine(judging.before_backward, judging.after_backward)
    layers.follow()
    for wrap in _WRAPS:
        wrap.start()
    trainers.start()
