"""Which boxes touch which tiles, inside a kernel. This compiles from Triton 2.1."""

import triton
import triton.language as tl
from torch import Tensor

INF = tl.constexpr(float("inf"))

#: Triton 2.1's reductions flush subnormal numbers, so bounds are widened by more than any of those.
SLACK = tl.constexpr(2.0**-100)


def aligned(x: Tensor) -> Tensor:
    """`x` laid out for 16-byte loads."""
    x = x.contiguous()
    return x if x.data_ptr() % 16 == 0 else x.clone()


if hasattr(tl, "split"):

    @triton.jit
    def load_corners(boxes: tl.tensor, row: tl.tensor) -> tl.tensor:
        """x1, y1, x2 and y2 of some rows, from one 16-byte load for each."""
        corners = tl.load(boxes + row.to(tl.int64)[:, None] * 4 + tl.arange(0, 4)[None, :])
        xs, ys = tl.split(tl.reshape(corners, (row.shape[0], 2, 2)))
        x1, x2 = tl.split(xs)
        y1, y2 = tl.split(ys)
        return x1, y1, x2, y2

else:  # Triton 2, which also miscompiles choosing a column with `where`

    @triton.jit
    def load_corners(boxes: tl.tensor, row: tl.tensor) -> tl.tensor:
        box = boxes + row.to(tl.int64) * 4
        return tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)


@triton.jit
def bounding_box(
    x1: tl.tensor,
    y1: tl.tensor,
    x2: tl.tensor,
    y2: tl.tensor,
    usual: tl.tensor,
    REACH: tl.constexpr,
) -> tl.tensor:
    """That of a tile. An anchor that is not `usual` reaches everywhere (INF) or nowhere (-INF)."""
    return (
        tl.min(tl.where(usual, x1, -REACH), 0) - SLACK,
        tl.min(tl.where(usual, y1, -REACH), 0) - SLACK,
        tl.max(tl.where(usual, x2, REACH), 0) + SLACK,
        tl.max(tl.where(usual, y2, REACH), 0) + SLACK,
    )


@triton.jit
def touches(
    x1: tl.tensor,
    y1: tl.tensor,
    x2: tl.tensor,
    y2: tl.tensor,
    left: tl.tensor,
    top: tl.tensor,
    right: tl.tensor,
    bottom: tl.tensor,
    pad: tl.tensor,
) -> tl.tensor:
    """Whether a box, widened by `pad`, meets a tile's bounding box. Either may be many."""
    return (x1 - pad <= right) & (y1 - pad <= bottom) & (x2 + pad >= left) & (y2 + pad >= top)
