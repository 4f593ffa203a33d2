"""A strided copy in Triton."""

from typing import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.addressing import MOVE_BLOCK, locate, positions, words
from tritonsafe_kernels.autograd import differentiable
from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.layout import as_words, plan_walk
from tritonsafe_kernels.memory import allocate


@triton.jit(do_not_specialize=["units"])
def copy_kernel(
    source: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    units: tl.int64,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    unit = positions(BLOCK)
    live = (unit < units)[:, None]
    offset, _, _ = locate(table, RANK, BLOCK)
    tl.store(out + words(unit, LANES), tl.load(source + words(offset, LANES), live), live)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous copy of `x` with `shape`, which holds no -1."""

    def forward() -> Tensor:
        out = allocate(shape, x.dtype, x.device)
        if out.numel():
            source = as_words(x)
            walk = plan_walk(source.shape, source.element_size(), x.device, source.stride())
            launch(
                copy_kernel,
                triton.cdiv(walk.units, MOVE_BLOCK),
                x.device,
                source,
                as_words(out),
                walk.table,
                walk.units,
                RANK=walk.rank,
                LANES=walk.lanes,
                BLOCK=MOVE_BLOCK,
            )
        return out

    before = x.shape
    return differentiable(forward, lambda grad: [grad.reshape(before)], [x])
