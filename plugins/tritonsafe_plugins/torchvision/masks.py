"""What the steps on masks share: their call, their rescue, and the memory for their results."""

from __future__ import annotations

import abc
import ctypes
import math
import mmap
import sys
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tritonsafe.experimental import Call, Rows, fits, is_plain, join_pieces, risky_lengths
from tritonsafe.plugin import Mismatch

#: From this size, glibc's `malloc` gives fresh pages, and filling them would fault on each one.
_FRESH_BYTES = 2**25


@dataclass(eq=False)
class MaskCall(Call):
    """A call of a function whose result has a row for each mask, or for each box."""

    #: `(masks, ..., height, width)`.
    masks: Tensor

    #: What the user can change if the result itself does not fit.
    advice: ClassVar[str] = ""

    @property
    def count(self) -> int:
        """Its rows."""
        return len(self.masks)

    @abc.abstractmethod
    def part(self, rows: Rows) -> MaskCall:
        """The same call, for some of its rows."""

    def describe(self) -> str:
        return f"{len(self.masks):,} masks"

    def box_count(self) -> int:
        return len(self.masks)


def stock_in_pieces(call: MaskCall) -> Any:
    return join_pieces(
        lambda rows: call.part(rows).stock(),
        call.count,
        call.part(slice(1)).peak_bytes(),
        call.masks.device,
        advice=call.advice,
        avoid=risky_lengths(call.tensors()) - {1},
    )


def plain(x: Tensor) -> Tensor:
    """A view of `x` with no subclass, which is what stock's first step makes of a `Mask`."""
    view = x[:]
    if not is_plain(view):
        raise Mismatch("a subclass or a dispatch mode follows each operation")
    return view


def plain_bytes(masks: Tensor) -> Tensor:
    """`plain`, for `(masks, height, width)` of bytes or bools."""
    if masks.dim() != 3 or masks.dtype not in (torch.uint8, torch.bool):
        raise Mismatch(f"the masks are {tuple(masks.shape)} of {masks.dtype}")
    return plain(masks)


def require_room(size: float, device: torch.device) -> None:
    """A call that is declined here goes on to `stock_in_pieces`, whose error has the advice."""
    if not fits(size, device):
        raise Mismatch("tritonsafe's own code does not fit either")


def blank(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.zeros`, if that fits. On Linux, a large one's pages cost nothing until they are used.

    `np.zeros` does the same, but a tensor over NumPy's memory cannot be resized.
    """
    size = math.prod(shape) * torch.empty(0, dtype=dtype, device="cpu").element_size()
    require_room(size, device)
    result = torch.empty(shape, dtype=dtype, device=device)
    is_large = device.type == "cpu" and size >= _FRESH_BYTES and sys.platform == "linux"
    return result if is_large and _drop_pages(result.data_ptr(), size) else result.zero_()


def _drop_pages(address: int, size: int) -> bool:
    """Whether that memory now reads as zeros, as Linux promises of private, anonymous pages."""
    page = mmap.PAGESIZE
    start, stop = address + -address % page, (address + size) // page * page
    # An allocator may use another kind of memory, in which these would survive.
    marks = [ctypes.c_uint8.from_address(x) for x in (start, stop - 1)]
    for mark in marks:
        mark.value = 1
    madvise = ctypes.CDLL(None).madvise
    error = madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    ctypes.memset(address, 0, start - address)
    ctypes.memset(stop, 0, address + size - stop)
    return not error and not any(mark.value for mark in marks)


def probe_masks(count: int, height: int, width: int, device: torch.device) -> Tensor:
    """`(count, height, width)` bytes: a full mask, a pixel in each corner, then ragged patches."""
    masks = torch.zeros(count, height, width, dtype=torch.uint8, device="cpu")
    pattern = (torch.arange(height * width, device="cpu") ** 2 % 251).view(height, width)
    masks[0] = masks[1, 0, 0] = masks[2, 0, -1] = masks[3, -1, 0] = masks[4, -1, -1] = 1
    for number in range(5, count):
        top, left = 7 * number % (height - 2), 11 * number % (width - 2)
        window = slice(top, top + number), slice(left, left + 2 * number)
        masks[number][window] = pattern[window]
    return masks.to(device)
