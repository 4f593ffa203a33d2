"""`masks_to_boxes`, which data sets call for each sample: a mask's box is its occupied window."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe.experimental import Call, KnownCode, Recognizer, Runner, Traits, is_out_of_memory
from tritonsafe.plugin import Mismatch, report_repair
from tritonsafe_kernels.layout import as_array
from tritonsafe_kernels.masks.windows import windows
from tritonsafe_plugins.torchvision.masks import plain_bytes, probe_masks

#: A blank mask gets a box of zeros. Before torchvision 0.26 it raises.
TAKES_BLANKS = "takes_blanks"


@dataclass(eq=False)
class BoundingCall(Call):
    op = "masks_to_boxes"
    min_bytes = 2**17

    #: `(masks, height, width)`.
    masks: Tensor

    def stock(self) -> Any:
        return self.function(self.masks)

    def peak_bytes(self) -> float:
        """A copy as bools."""
        return self.masks.numel()

    def describe(self) -> str:
        return f"{len(self.masks):,} masks"


def read(function: FunctionType, masks: Any) -> BoundingCall | None:
    return BoundingCall(function, None, masks) if isinstance(masks, Tensor) else None


def run(runner: Runner[BoundingCall], call: BoundingCall, _: Callable[[], Any]) -> Any:
    """Where stock raises for a blank mask, that gets a box of zeros, as in later releases."""
    masks = call.masks
    try:
        return runner.run(call) if masks.device.type == "cpu" else call.stock()
    except RuntimeError as error:
        if is_out_of_memory(error) or masks.flatten(1).any(1).all():
            raise
    report_repair(
        "masks_to_boxes", f"{tuple(masks.shape)} has a blank mask; gave it a box of zeros"
    )
    zeros = torch.zeros((1, 4), device=masks.device)
    return torch.cat([call.function(mask[None]) if mask.any() else zeros for mask in masks])


def bound(call: BoundingCall, traits: Traits) -> Tensor:
    """`(masks, 4)` corners, of which the second is a mask's last pixel."""
    occupied = windows(as_array(plain_bytes(call.masks)))
    if TAKES_BLANKS not in traits and not occupied[:, 1].all():
        raise Mismatch("a mask is blank")
    corners = occupied.take([2, 0, 3, 1], 1) - (0, 0, 1, 1)
    return torch.from_numpy(corners.clip(0)).float()


def _probes(call: BoundingCall, traits: Traits, device: torch.device) -> list[BoundingCall]:
    masks = probe_masks(17, 37, 43, device)
    if TAKES_BLANKS in traits:
        masks[9] = 0
    return [replace(call, masks=masks), replace(call, masks=masks > 0)]


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "bounding"),
    ignored=("_log_api_usage_once", "masks_to_boxes"),
    rule_sets=lambda _: [{"target": [TAKES_BLANKS]}, {"target": []}],
    probes=_probes,
)
