"""Anchors cut into tiles, and the overlaps of boxes with whole tiles."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

from tritonsafe_kernels.culling.host import Array, touching
from tritonsafe_kernels.match.rules import Options, area

#: Anchors per tile. Smaller tiles reject more pairs, but torch's inner loops get too short.
TILE = 64

#: Each 6-bit number with a zero after every bit.
_SPREAD = np.array([int(f"{number:b}", 4) for number in range(64)], np.uint16)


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
        self.low = self.planes[:2].amin(2).numpy()
        self.high = self.planes[2:4].amax(2).numpy()

    def touched_by(self, corners: Array) -> Array:
        """`(boxes, tiles)` bools. Where False, no anchor of the tile intersects the box."""
        return touching(corners, self.low, self.high, self.options.rules.pad)

    @functools.cached_property
    def _extremes(self) -> Array:
        """Each tile's greatest width and height, and its least area."""
        sides = (self.planes[2:4] - self.planes[:2]).amax(2) + self.options.rules.pad
        return torch.cat([sides, self.planes[4:].amin(2)]).numpy()

    def ceilings(self, corners: Array, per_box: Array, tile: Array) -> Array:
        """For each (box, tile) pair, in order of box, a number that none of its IoUs exceeds.

        It is the overlap's own formula on the most favourable terms. Rounding is monotonic, so that
        needs no margin. It is NaN only where they are all 0.
        """
        pad, sides = np.float32(self.options.rules.pad), []
        for axis in (0, 1):
            side = np.minimum(corners[axis + 2].repeat(per_box), self.high[axis].take(tile))
            side -= np.maximum(corners[axis].repeat(per_box), self.low[axis].take(tile))
            side += pad
            sides.append(np.minimum(side, self._extremes[axis].take(tile), out=side).clip(0))
        with np.errstate(all="ignore"):
            inter = sides[0] * sides[1]
            union = corners[4].repeat(per_box) + self._extremes[2].take(tile) - inter
            ceiling: Array = inter / union.clip(0)
        return ceiling

    def spatial_order(self) -> Tensor:
        """An order of the anchors that puts those of similar size and place together."""
        x1, y1, _, _, size = self.planes.view(5, -1)[:, : self.count]
        # Sixteen bits, for which NumPy's stable sort is a radix sort: 4 of size, then 6 each of y
        # and x, interleaved so that a tile is a square and not a strip.
        key = size.clamp(min=1).log2_().mul_(0.5).add_(0.25).clamp_(max=15).numpy()
        key = key.astype(np.uint16) << 12
        for shift, plane in enumerate((x1, y1)):
            low, high = plane.min(), plane.max()
            cell = (plane - low).mul_(63.9 / (high - low)).nan_to_num_().clamp_(0, 63)
            key |= (_SPREAD << shift).take(cell.long().numpy())
        order = np.argsort(key, kind="stable")
        return torch.from_numpy(order)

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
