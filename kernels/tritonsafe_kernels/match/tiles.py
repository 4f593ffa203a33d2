"""Anchors cut into tiles, and the overlaps of boxes with whole tiles."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tritonsafe_kernels.match.rules import Options, area

#: Anchors per tile. Smaller tiles reject more pairs, but torch's inner loops get too short.
TILE = 64

Array = NDArray[Any]


class Tiles:
    """Float32 anchors as planes of x1, y1, x2, y2 and area, each of shape `(tiles, TILE)`."""

    def __init__(self, anchors: Tensor, options: Options, order: Tensor | None = None) -> None:
        self.options, self.order, self.count = options, order, len(anchors)
        ignore = options.ignore
        if order is not None:
            anchors = anchors.index_select(0, order)
            ignore = None if ignore is None else ignore[order]
        planes = anchors.new_empty((5, -(-self.count // TILE) * TILE))
        for plane, column in zip(planes, anchors.unbind(1)):
            plane[: self.count] = column
        planes[:4, self.count :] = anchors[-1, :, None]
        planes[4] = area(planes[:4].unbind(), options.rules)
        # A finite area implies finite corners.
        self.least_area, self.most_area = float(planes[4].min()), float(planes[4].max())
        if ignore is not None:  # give these anchors no width, so that they overlap nothing
            planes[2, : self.count].masked_fill_(ignore, -np.inf)
        planes[2, self.count :] = -np.inf
        self.planes = planes.view(5, -1, TILE)
        self.low = self.planes[:2].amin(2).cpu().numpy()
        self.high = self.planes[2:4].amax(2).cpu().numpy()

    def touched_by(self, corners: Array) -> Array:
        """`(boxes, tiles)` bools. Where False, no anchor of the tile intersects the box."""
        pad = np.float32(self.options.rules.pad)
        touched: Array = (corners[0] - pad)[:, None] <= self.high[0]
        touched &= (corners[1] - pad)[:, None] <= self.high[1]
        touched &= (corners[2] + pad)[:, None] >= self.low[0]
        touched &= (corners[3] + pad)[:, None] >= self.low[1]
        return touched

    def spatial_order(self) -> Tensor:
        """An order of the anchors that puts those of similar size and place together."""
        x1, y1, _, _, size = self.planes.view(5, -1)[:, : self.count]
        # Sixteen bits, for which NumPy's stable sort is a radix sort: 4 of size, 6 each of y and x.
        key = size.clamp(min=1).log2_().mul_(0.5).add_(0.25).clamp_(max=15).floor_()
        for plane in (y1, x1):
            low, high = plane.min(), plane.max()
            cell = (plane - low).mul_(63.9 / (high - low)).nan_to_num_().clamp_(0, 63).floor_()
            key.mul_(64).add_(cell)
        order = np.argsort(key.cpu().numpy().astype(np.uint16), kind="stable")
        return torch.from_numpy(order).to(self.planes.device)

    def overlaps(self, tiles: Tensor, boxes: Tensor, buffers: Tensor, regular: bool) -> Tensor:
        """`(n, k, TILE)` overlaps of `n` tiles with `k` boxes each, given as `(n, k, 1, 5)`.

        The result lives in `buffers`. `regular` promises that no union is near zero.
        """
        rules, over = self.options.rules, self.options.over
        a, b = self.planes.index_select(1, tiles)[:, :, None].unbind(), boxes.unbind(3)
        shape = (*boxes.shape[:2], TILE)
        width, height, spare = buffers[:, : shape[0] * shape[1] * TILE].view(3, *shape).unbind()
        for axis, side in enumerate((width, height)):
            torch.minimum(a[axis + 2], b[axis + 2], out=side)
            side.sub_(torch.maximum(a[axis], b[axis], out=spare))
            if rules.pad:
                side.add_(rules.pad)
            side.relu_()
        inter = width.mul_(height)
        if over == "union":
            whole = torch.add(a[4], b[4], out=height).sub_(inter)
        else:
            whole = a[4] if over == "anchor" else b[4]
        if rules.floor and not regular:
            whole = whole.clamp(min=rules.floor)
        inter.div_(whole)
        return inter.nan_to_num_(0.0) if rules.zero_if_disjoint and not regular else inter
