"""`mask_iou` and `encode_masks`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe._dispatch.availability import launcher
from tritonsafe._dispatch.implementations import Arguments, Implementation, kernel, with_scratch
from tritonsafe._dispatch.modes import call_outside_graph, how_to_run, without_subclass
from tritonsafe._dispatch.registry import Case, Op
from tritonsafe._ops import samples
from tritonsafe._ops.arguments import require_one_device, require_tensor
from tritonsafe_kernels.layout import NUMPY_TYPES
from tritonsafe_kernels.masks import fallback, host
from tritonsafe_kernels.masks.fallback import Overlaps

#: A pixel's position, and the length of a run, are 32-bit numbers.
_MOST_PIXELS = 2**31 - 1

_DTYPES = (*NUMPY_TYPES, torch.bfloat16)


def _awkward(device: torch.device, dtype: torch.dtype = torch.bool, width: int = 131) -> Tensor:
    """Blank, full and noisy masks, and runs that go on from one column or mask to the next."""
    masks = torch.zeros(6, 37, width, dtype=torch.bool, device="cpu")
    masks[1] = masks[2, 0, 0] = masks[2, -1, -1] = masks[3, 5:30, 100:] = True
    masks[4, -2:, 7] = masks[4, :3, 8] = masks[4, 0, -1] = True
    masks[5] = samples.scrambled(37, width, below=3) == 0
    return masks.to(dtype).to(device)


def _pair_like(a: Tensor, b: Tensor) -> Iterator[Arguments]:
    yield _awkward(a.device, a.dtype), _awkward(b.device, b.dtype)[1:].flip(2)


def _masks_like(masks: Tensor, compressed: bool) -> Iterator[Arguments]:
    yield _awkward(masks.device, masks.dtype), compressed


def _self_test_masks(device: torch.device, full_size: bool) -> Iterator[tuple[str, Tensor]]:
    for dtype in (torch.bool, torch.float32):
        masks = _awkward(device, dtype, width=2**15 + 1 if full_size else 131)
        yield f"{dtype}, contiguous", masks
        yield f"{dtype}, transposed", masks.transpose(1, 2)


def _iou_cases(device: torch.device, full_size: bool) -> Iterator[Case]:
    def stock(a: Tensor, b: Tensor) -> Tensor:
        return _iou(fallback.whole_overlaps(a, b))

    for name, masks in _self_test_masks(device, full_size):
        pair = masks, masks[1:].flip(2)
        yield Case(name, partial(mask_iou, *pair), partial(stock, *pair))


def _encoding_cases(device: torch.device, full_size: bool) -> Iterator[Case]:
    for name, masks in _self_test_masks(device, full_size):
        stock = partial(ENCODE_MASKS.reference.function, masks, True)
        yield Case(name, partial(encode_masks, masks), stock)


def _host_refuses(*args: Any) -> str | None:
    tensors = (x for x in args if isinstance(x, Tensor))
    fits = all(x.device.type == "cpu" and x.dtype in NUMPY_TYPES for x in tensors)
    return None if fits else "it takes NumPy's dtypes on the CPU"


MASK_IOU = Op(
    "mask_iou",
    with_scratch(fallback.overlaps),
    kernel(with_scratch(launcher("masks", "overlaps")), check_inputs=_pair_like),
    Implementation("windows", "torch", 10, with_scratch(host.overlaps), _host_refuses),
    samples=lambda device: [(_awkward(device), _awkward(device)[1:].flip(2))],
    cases=_iou_cases,
)

ENCODE_MASKS: Op = Op(
    "encode_masks",
    with_scratch(fallback.encode),
    kernel(with_scratch(launcher("masks", "encode")), check_inputs=_masks_like),
    Implementation("windows", "torch", 10, host.encode, _host_refuses),
    samples=lambda device: [(_awkward(device), True), (_awkward(device), False)],
    cases=_encoding_cases,
)


def mask_iou(a: Tensor, b: Tensor, *, backend: str | None = None) -> Tensor:
    """The IoU of each mask of `a` with each of `b`, from exact counts of their pixels.

    It makes no floats of whole masks, and gives the same result under autocast and TF32.

    Args:
        a: `(N, height, width)`, bool or of a real dtype. A pixel is set if it is not zero, so
            compare logits or probabilities with their threshold first.
        b: `(M, height, width)`, on the same device. A mask may have up to 2^31 - 1 pixels.

    Returns:
        `(N, M)` float32, with no gradient. It is 0 where both masks are blank.
    """
    return _iou(mask_overlaps(a, b, backend=backend))


def _iou(counts: Overlaps) -> Tensor:
    union = counts.area_a[:, None] + counts.area_b - counts.shared
    return counts.shared.float() / union.clamp(min=1).float()


def mask_overlaps(a: Tensor, b: Tensor, *, backend: str | None = None) -> Overlaps:
    """The counts of pixels behind `mask_iou`, for a framework's own formula."""
    way = how_to_run("mask_iou", can_trace=False)
    if way == "stock":
        return fallback.whole_overlaps(a, b)
    counts: Overlaps = call_outside_graph(_overlaps, a, b, backend)
    return counts


def _overlaps(a: Tensor, b: Tensor, backend: str | None) -> Overlaps:
    a, b = _checked("a", a), _checked("b", b)
    if a.shape[1:] != b.shape[1:]:
        shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
        raise ValueError(f"a and b must have one height and width, got shapes {shapes}")
    require_one_device("a and b", a, b)
    if a.numel() == 0 or b.numel() == 0:
        MASK_IOU.require(backend, a.device)
        return Overlaps(*MASK_IOU.reference.function(a, b))
    return Overlaps(*MASK_IOU(backend, a.device, a, b))


def encode_masks(
    masks: Tensor, *, compressed: bool = True, backend: str | None = None
) -> list[dict[str, Any]]:
    """COCO's run-length encoding of each mask. From a GPU, only the runs cross to the host.

    Args:
        masks: `(N, height, width)`, as for `mask_iou`.
        compressed: whether the counts are the bytes that `pycocotools.mask.encode` gives for masks
            of 0 and 1. If not, they are a list of the runs' lengths, as in SAM.

    Returns:
        For each mask, `{"size": [height, width], "counts": counts}`.
    """
    encoded: list[dict[str, Any]] = call_outside_graph(_encode, masks, bool(compressed), backend)
    return encoded


def _encode(masks: Tensor, compressed: bool, backend: str | None) -> Any:
    masks = _checked("masks", masks)
    if how_to_run("encode_masks", can_trace=False) == "eager":
        if masks.numel():
            return ENCODE_MASKS(backend, masks.device, masks, compressed)
        ENCODE_MASKS.require(backend, masks.device)
    return ENCODE_MASKS.reference.function(masks, compressed)


def _checked(name: str, masks: Tensor) -> Tensor:
    require_tensor(name, masks)
    if masks.dim() != 3:
        raise ValueError(f"{name} must have shape (masks, height, width), got {tuple(masks.shape)}")
    if masks.dtype not in _DTYPES or masks.layout is not torch.strided:
        kind = masks.dtype if masks.layout is torch.strided else masks.layout
        raise TypeError(f"{name} must be dense, and bool or of a real dtype, got {kind}")
    if math.prod(masks.shape[1:]) > _MOST_PIXELS:
        raise ValueError(f"a mask must have at most {_MOST_PIXELS:,} pixels, got {masks.shape[1:]}")
    return without_subclass(masks.detach())
