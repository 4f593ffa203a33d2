"""The loader moves polygons as it moves their image, and finds the box of what shows of each.

Stock looks at every polygon on its own. Most are wholly inside the image or wholly outside it,
which their bounds show, so ours looks closer only at those that cross an edge.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from types import FunctionType, SimpleNamespace
from typing import Any, Iterator, Sequence

import numpy as np
import torch

from tritonsafe.experimental import Call, KnownCode, Recognizer, RuleSet, Traits
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.memory import Array
from tritonsafe_plugins.ultralytics.outlines import DOUBLES, FLOATS, blocks, has_negative_zero

#: Stock is as quick for fewer polygons.
_FEWEST = 16

#: Traits of `apply_segments`: it clips polygons to their boxes, and not if those are to be rotated.
_CLIPS, _SPARES_ROTATED = "clips", "spares_rotated"
#: Traits of `segment2box`: a box reaches to where the outline crosses the image's edge, and a
#: polygon that is wholly beyond an edge always has a box of zeros.
_CUTS, _DROPS_OUTSIDE = "cuts", "drops_outside"


@dataclass(eq=False)
class WarpCall(Call):
    """`RandomPerspective.apply_segments`."""

    op = "warp_polygons"

    #: `(polygons, points, 2)`.
    polygons: Array
    #: `(3, 3)`.
    matrix: Array
    #: The new image's width and height. Older releases have it as an attribute.
    size: Sequence[int]

    def stock(self) -> Any:
        arguments = self.owner, self.polygons, self.matrix, self.size
        return self.function(*arguments[: self.function.__code__.co_argcount])

    def peak_bytes(self) -> float:
        return 4 * self.polygons.nbytes

    def describe(self) -> str:
        return "{:,} polygons of {:,} points".format(*self.polygons.shape)

    def box_count(self) -> int:
        return len(self.polygons)

    def comparable(self, result: Any) -> list[torch.Tensor]:
        return [torch.tensor(x) for x in result]


def read(
    function: FunctionType, owner: Any, polygons: Any, matrix: Any, size: Any = None
) -> WarpCall | None:
    if type(polygons) is not np.ndarray or polygons.shape[2:] != (2,) or len(polygons) < _FEWEST:
        return None
    if function.__code__.co_argcount == 3:
        size = getattr(owner, "size", None)
    is_usual = (
        polygons.size
        and polygons.dtype in FLOATS
        and type(matrix) is np.ndarray
        and matrix.shape == (3, 3)
        and matrix.dtype in FLOATS
        and type(size) in (tuple, list)
        and len(size) == 2
        and all(isinstance(x, (int, np.integer)) and 0 < x < 2**24 for x in size)
    )
    return WarpCall(function, owner, polygons, matrix, size) if is_usual else None


def _moved(polygons: Array, matrix: Array, dtype: Any) -> tuple[Array, Array]:
    """The `(polygons, points, 2)` moved points, and their `(polygons, 4)` bounds."""
    import cv2  # it comes with ultralytics, and interleaves with vector instructions

    points: Array = np.empty((*polygons.shape[:2], 3), dtype)
    for block in blocks(*polygons.shape[:2]):
        x, y = polygons[block].astype(dtype, copy=False).transpose(2, 0, 1)
        cv2.merge([x, y, np.ones(x.shape, dtype)], dst=points[block])
    # BLAS may round by shape and layout, so this product is stock's own.
    products = (points.reshape(-1, 3) @ matrix.T).reshape(points.shape)
    del points

    moved, bounds = (np.empty(x, products.dtype) for x in (polygons.shape, (len(polygons), 4)))
    for block in blocks(*polygons.shape[:2]):
        planes = products[block].transpose(2, 0, 1).copy()
        xy = np.divide(planes[:2], planes[2], out=planes[:2])
        if has_negative_zero(xy):
            raise Mismatch("a point is at -0.0")
        bounds[block, :2], bounds[block, 2:] = xy.min(2).T, xy.max(2).T
        cv2.merge(list(xy), dst=moved[block])
    if not np.isfinite(bounds).all():
        raise Mismatch("a point is not finite")
    return moved, bounds


def _crossings(xy: Array, size: Array) -> tuple[Array, Array]:
    """Where `(2, polygons, points)` outlines meet the image's edges: whose, and `(2, n)` points."""
    steps = np.concatenate([xy[..., 1:], xy[..., :1]], axis=2) - xy
    edges = np.stack([0 * size, size])[..., None, None]
    shares = (edges - xy) / steps  # (2 edges, 2 axes, polygons, points)
    found = np.flatnonzero((shares >= 0) & (shares <= 1))
    _, axis, owners, point = np.unravel_index(found, shares.shape)
    points = xy[:, owners, point] + shares.take(found) * steps[:, owners, point]
    along = points[1 - axis, np.arange(len(found))]
    is_on_edge = (along >= 0) & (along <= size[1 - axis])
    return owners[is_on_edge], points.compress(is_on_edge, axis=1)


def _covered_corners(polygons: Array, size: Sequence[int]) -> tuple[Array, Array]:
    """The image's corners that are within polygons: whose, and `(2, n)` points."""
    import cv2  # it comes with ultralytics

    corners = list(itertools.product((0.0, float(size[0])), (0.0, float(size[1]))))
    outlines = polygons.astype(np.float32, copy=False)
    sides = [[cv2.pointPolygonTest(x, corner, False) for corner in corners] for x in outlines]
    owners, which = np.nonzero(np.array(sides) >= 0)
    return owners, np.array(corners, polygons.dtype)[which].T


def _cut_boxes(polygons: Array, size: Sequence[int]) -> Array:
    """`(polygons, 4)`, around the part of each that is in the image, or zeros if none is."""
    xy, limits = polygons.transpose(2, 0, 1).copy(), np.array(size, polygons.dtype)
    is_hidden = ((xy < 0) | (xy > limits[:, None, None])).any(0)
    shown = np.where(is_hidden, np.nan, xy)
    low, high = np.fmin.reduce(shown, axis=2), np.fmax.reduce(shown, axis=2)
    for owners, points in (_crossings(xy, limits), _covered_corners(polygons, size)):
        for axis in range(2):
            np.fmin.at(low[axis], owners, points[axis])
            np.fmax.at(high[axis], owners, points[axis])
    boxes: Array = np.concatenate([low, high]).T
    boxes[np.isnan(boxes)] = 0
    return boxes


@np.errstate(all="ignore")
def warp(call: WarpCall, traits: Traits) -> tuple[Array, Array]:
    """The `(polygons, 4)` boxes, and the `(polygons, points, 2)` moved polygons."""
    dtype, size = np.float64 if DOUBLES in traits else call.polygons.dtype, call.size
    polygons, boxes = _moved(call.polygons, call.matrix, dtype)
    clips = _CLIPS in traits and not (_SPARES_ROTATED in traits and call.owner.preserve_obb)

    low, high = boxes[:, :2], boxes[:, 2:]
    # The releases that do not cut differ on a point that is exactly on an edge.
    is_within = np.less_equal if _CUTS in traits else np.less
    is_inside = (is_within(0, low) & is_within(high, size)).all(1)
    is_dropped = ((high < 0) | (low > size)).any(1) & (_DROPS_OUTSIDE in traits)
    boxes[is_dropped] = 0
    if clips:
        polygons[is_dropped] = 0

    crossing, box_of = (
        np.flatnonzero(~(is_inside | is_dropped)),
        call.function.__globals__["segment2box"],
    )
    for block in blocks(len(crossing), polygons.shape[1]):
        rows = crossing[block]
        some = polygons[rows]
        boxes[rows] = (
            _cut_boxes(some, size) if _CUTS in traits else [box_of(x, *size) for x in some]
        )
        for axis in range(2) if clips else ():
            low, high = boxes[rows, axis, None], boxes[rows, axis + 2, None]
            polygons[rows, :, axis] = np.minimum(np.maximum(some[..., axis], low), high)
    return boxes, polygons


def _probes(call: WarpCall, _: Traits, __: torch.device) -> Iterator[WarpCall]:
    """Inside, on each edge, across, around the image, and beyond it."""
    chance, size = np.random.RandomState(0), (40, 32)
    corners = chance.randint(-3, 4, (24, 4, 2)) * chance.choice([1, 4], (24, 1, 1))
    telling = [
        [(0, 0), (40, 0), (40, 32), (0, 32)],
        [(-9, -9), (50, -9), (50, 50), (-9, 50)],
        [(45, -9), (50, -9), (50, 50), (45, 50)],  # past three edges
        [(-999, 5), (-1e-6, 5), (-999, 9), (-999, 7)],  # it reaches the edge by rounding
        [(30, 5), (1e-7, 5), (30, 9), (30, 7)],  # and so does this, from within
    ]
    polygons = np.concatenate([corners + 4 * chance.randint(-1, 12, (24, 1, 2)), telling])
    tilted = [[0.9, 0.2, 1], [-0.1, 1.1, 2], [0.002, -0.001, 1]]
    for matrix, is_rotated in ((np.eye(3), False), (np.array(tilted), True)):
        yield replace(
            call,
            owner=SimpleNamespace(size=size, preserve_obb=is_rotated),
            polygons=polygons.astype(np.float32),
            matrix=matrix.astype(np.float32),
            size=size,
        )


def _rule_sets(_: WarpCall) -> Iterator[RuleSet]:
    for moving, boxing in itertools.product(
        ([_CLIPS, _SPARES_ROTATED], [_CLIPS], [], [DOUBLES]),
        ([_CUTS, _DROPS_OUTSIDE], [_CUTS], [_DROPS_OUTSIDE], []),
    ):
        yield {"target": moving, "segment2box": boxing}


RECOGNIZER: Recognizer[WarpCall] = Recognizer(
    known=KnownCode(__name__, "warping"), rule_sets=_rule_sets, probes=_probes
)
