"""COCO's run-length encoding, for the functions that give pycocotools one mask at a time.

Each framework has a subclass of `EncodingCall`, which says where its masks are and where their
encodings go.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, Dict, List, Sequence

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.experimental import Call, KnownCode, Recognizer, Traits
from tritonsafe_plugins.common.counting import require_binary

#: For each mask, `{"size": [height, width], "counts": bytes}`.
Encoded = List[Dict[str, Any]]

REASON = "it transposes and scans every pixel of each mask, on the host"

#: The modules whose `encode` gives the bytes that ours does.
_ENCODERS = ("pycocotools.mask", "faster_coco_eval.core.mask")

#: Stock encodes fewer pixels than this in about the time that it takes to choose and start ours.
_LEAST_PIXELS = 2**19


@dataclass(eq=False)
class EncodingCall(Call):
    op = "encode_masks"

    #: Each is `(masks, height, width)`.
    stacks: Sequence[Tensor]

    @abc.abstractmethod
    def result_with(self, encoded: list[Encoded]) -> Any:
        """The installed code's result, given the encodings of each stack."""

    @abc.abstractmethod
    def probe(self, masks: Tensor) -> EncodingCall:
        """A call like this one, with only these `(masks, height, width)`."""

    def mask_module(self) -> Any:
        """The module whose `encode` the installed code calls."""
        return self.function.__globals__.get("mask_util")

    def encoder(self) -> Any:
        return getattr(self.mask_module(), "encode", None)

    def tensors(self) -> list[Tensor]:
        return list(self.stacks)

    def peak_bytes(self) -> float:
        """The transposed copy of one mask."""
        return max(masks.shape[1] * masks.shape[2] for masks in self.stacks)

    def box_count(self) -> float:
        return sum(map(len, self.stacks))

    def describe(self) -> str:
        height, width = self.stacks[0].shape[1:]
        return f"{self.box_count():,} masks of {height} x {width}"


def if_covered(call: EncodingCall) -> EncodingCall | None:
    """For a `read` function: the call, unless it is one to leave to the stock code."""
    stacks = call.stacks
    if not all(map(_is_covered, stacks)) or sum(x.numel() for x in stacks) < _LEAST_PIXELS:
        return None
    home = getattr(call.encoder(), "__globals__", {}).get("__name__")
    return call if home in _ENCODERS else None


def _is_covered(masks: Any) -> bool:
    if not (isinstance(masks, Tensor) and masks.layout is torch.strided and not masks.is_meta):
        return False
    if masks.dim() != 3 or 0 in masks.shape[1:] or masks.dtype not in (torch.bool, torch.uint8):
        return False
    # Stock has nothing to transpose in masks that lie column by column, and is quick.
    return masks.device.type != "cpu" or masks.stride(2) == 1


def encode(call: EncodingCall, _: Traits) -> Any:
    require_binary(*call.stacks)
    return call.result_with([tritonsafe.encode_masks(masks) for masks in call.stacks])


def probe_masks() -> list[Tensor]:
    """Runs that start at each edge, that go on from one column to the next, and many short ones."""
    masks = torch.zeros(6, 63, 59, dtype=torch.bool, device="cpu")
    masks[1] = masks[2, 0, 0] = masks[2, -1, -1] = masks[3, :, 4:6] = True
    masks[4, -2:, 7] = masks[4, :3, 8] = masks[5, 0, -1] = True
    noise = torch.arange(240, device="cpu").view(3, 10, 8) ** 2 % 7 > 1
    return [masks, noise.to(torch.uint8)]


def _probes(call: EncodingCall, _: Traits, __: torch.device) -> list[EncodingCall]:
    return [call.probe(masks) for masks in probe_masks()]


def recognizer(module: str, table: str = "encoder", **options: Any) -> Recognizer[EncodingCall]:
    """For the known code that is beside `module`. `options` are those of `Recognizer`."""
    known = KnownCode(module, table)
    return Recognizer(known=known, probes=_probes, settings=EncodingCall.encoder, **options)
