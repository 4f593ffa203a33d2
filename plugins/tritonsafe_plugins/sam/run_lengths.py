"""`mask_to_rle_pytorch`: the lengths of each mask's runs, down one column after another."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.experimental import (
    Call,
    KnownCode,
    Recognizer,
    Traits,
    limits,
    map_pieces,
    risky_lengths,
    stock_on_piece,
)
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.counting import require_binary
from tritonsafe_plugins.common.encoding import Encoded, probe_masks


@dataclass(eq=False)
class EncodingCall(Call):
    op = "mask_to_rle"

    #: `(masks, height, width)`.
    masks: Tensor

    def stock(self) -> Any:
        return self.function(self.masks)

    def peak_bytes(self) -> float:
        """A transposed copy and its differences. Their search is what has a limit."""
        masks = self.masks
        has_limit = masks.device.type != "cpu" and limits.GPU_SEARCH_HAS_LIMIT
        if has_limit and masks.numel() - len(masks) >= limits.INT_MAX:
            return math.inf
        return 2 * masks.numel() * masks.element_size()

    def describe(self) -> str:
        return str(tuple(self.masks.shape))


def read(function: FunctionType, masks: Any, /, *rest: Any, **options: Any) -> EncodingCall | None:
    if rest or options or not isinstance(masks, Tensor) or masks.dim() != 3:
        return None
    return EncodingCall(function, None, masks)


def encode(call: EncodingCall, _: Traits) -> Encoded:
    masks = call.masks
    if masks.is_floating_point() or masks.is_complex():
        raise Mismatch(f"the masks are {masks.dtype}")
    require_binary(masks)
    return tritonsafe.encode_masks(masks, compressed=False)


def encode_by_masks(call: EncodingCall) -> Encoded:
    """The stock code on some masks at a time."""
    masks = call.masks

    def of_masks(rows: slice) -> Any:
        return stock_on_piece(replace(call, masks=masks[rows]))

    mask_bytes = 2 * masks[0].numel() * masks.element_size()
    pieces = map_pieces(of_masks, len(masks), mask_bytes, masks.device, risky_lengths(masks))
    return [rle for piece in pieces for rle in piece]


def _probes(call: EncodingCall, _: Traits, __: torch.device) -> list[EncodingCall]:
    return [replace(call, masks=masks) for masks in probe_masks()]


RECOGNIZER = Recognizer(known=KnownCode(__name__, "encoder"), probes=_probes)
