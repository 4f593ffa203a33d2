"""Custom ops, which keep an op's own dispatch inside the graph that `torch.compile` records."""

from __future__ import annotations

from typing import Any, Callable

import torch

from tritonsafe._dispatch.modes import HAS_CUSTOM_OPS, called_by_framework


def custom_op(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], **autograd: Any
) -> None:
    """Register `torch.ops.tritonsafe.<name>`, from torch 2.4. `fake` gives its result's layout."""
    if not HAS_CUSTOM_OPS:
        return

    def run_for_framework(*args: Any) -> Any:
        with called_by_framework:  # the graph does not say whether a plugin made the call
            return run(*args)

    op = torch.library.custom_op(
        f"tritonsafe::{name}", run_for_framework, mutates_args=(), schema=schema
    )
    op.register_fake(fake)
    if autograd:
        op.register_autograd(autograd.pop("backward"), **autograd)
