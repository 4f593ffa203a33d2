"""Helpers for the authors of plugins. docs/plugins.md is the guide."""

import torch

from tritonsafe._dispatch.verification import verify
from tritonsafe._errors import Mismatch, add_note
from tritonsafe._patches.expect import expect
from tritonsafe._patches.structure import Structure
from tritonsafe._patches.substitute import Substitute
from tritonsafe._reporting.labels import count_boxes
from tritonsafe._reporting.ragged import explain_shapes
from tritonsafe._reporting.repairs import report_repair

__all__ = [
    "Mismatch",
    "Structure",
    "Substitute",
    "add_note",
    "count_boxes",
    "expect",
    "explain_shapes",
    "has_kernel",
    "report_repair",
    "verify",
]


def has_kernel(op: str, device: torch.device) -> bool:
    """Whether `op` has a kernel, or a registered implementation, that may run on `device`.

    Where it has none on a GPU, the stock code is the quicker choice for as long as it fits.
    """
    from tritonsafe._ops import table  # loading a plugin should not load every op

    return table.has_kernel(op, device)
