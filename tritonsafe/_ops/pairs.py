"""`box_pairs`, `top_pairs` and `best_pairs`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor

from tritonsafe._dispatch.availability import launcher
from tritonsafe._dispatch.implementations import Arguments, Implementation, kernel, with_scratch
from tritonsafe._dispatch.modes import how_to_run, is_dynamo_tracing, without_subclass
from tritonsafe._dispatch.registry import Case, Op
from tritonsafe._ops import samples
from tritonsafe._ops.arguments import as_integer, require_one_device, require_tensor
from tritonsafe._ops.custom import custom_op
from tritonsafe_kernels.pairs import fallback, host

#: Pairs, groups, boxes and anchors are numbered in 31 bits.
_MOST = 2**31 - 2

#: On a CPU, the set-up of tiles is repaid from about this many tests, and that of padding from
#: this many pairs.
_TILED_FROM, _PADDED_FROM = 100_000, 2_000

_WIDENED = (torch.float32, torch.float16, torch.bfloat16)


def _awkward_boxes(device: torch.device, columns: int, copies: int = 1) -> tuple[Tensor, Tensor]:
    """Two images, with corners that coincide, NaN, and a box that holds everything."""
    boxes, anchors = samples.awkward_matching(device)
    anchors = torch.cat([anchors + 7.3 * shift for shift in range(copies)])
    boxes[1, 0], anchors[5, 1] = math.nan, math.nan
    boxes[2, :2], boxes[2, 2:] = -math.inf, math.inf
    return boxes.view(2, -1, 4), anchors[:, :columns].reshape(2, -1, columns)


def _box_samples(device: torch.device) -> Iterator[Arguments]:
    boxes, points = _awkward_boxes(device, 2)
    yield boxes, points.view(1, -1, 2), 0.0
    yield *_awkward_boxes(device, 4), -1.5


def _box_check_inputs(boxes: Tensor, anchors: Tensor, margin: float) -> Iterator[Arguments]:
    yield *_awkward_boxes(boxes.device, anchors.shape[2]), margin


def _box_cases(device: torch.device, full_size: bool) -> Iterator[Case]:
    for name, columns, margin in (("points", 2, 0.0), ("boxes", 4, -1.5)):
        boxes, anchors = _awkward_boxes(device, columns, 200 if full_size else 1)
        stock = partial(fallback.whole_box_pairs, boxes, anchors, margin)
        yield Case(name, partial(box_pairs, boxes, anchors, margin=margin), stock)


def _needs_float32(boxes: Tensor, anchors: Tensor, margin: float) -> str | None:
    if boxes.dtype != torch.float32:
        return f"boxes and anchors must be float32, got {boxes.dtype}"
    return None


def _tiling_pays(boxes: Tensor, anchors: Tensor, margin: float) -> bool:
    return boxes.device.type == "cpu" and boxes.numel() // 4 * anchors.shape[1] >= _TILED_FROM


def _awkward_list(device: torch.device, count: int = 5, size: int = 400) -> tuple[Tensor, Tensor]:
    """Groups of very different lengths, some out of range, with ties and every kind of value."""
    groups = (samples.scrambled(size, below=(count + 2) ** 2) ** 0.5).long().sort().values - 1
    values = samples.scrambled(size, below=61, seed=9).float() / 7 - 4
    special = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1e-40, -1e-40]
    values[:: size // 8] = torch.tensor(special, device="cpu")
    return groups.masked_fill(groups == 1, 2).to(device), values.to(device)


def _sorted_matrix(groups: Tensor, values: Tensor, k: int, count: int) -> Tensor:
    """`top_pairs` from the matrix of groups x pairs."""
    order = torch.sort(values.nan_to_num(math.inf, 1e38) + 0, descending=True, stable=True).indices
    own = groups[order] == torch.arange(count, device=groups.device)[:, None]
    found, first = torch.sort(own.float(), descending=True, stable=True)
    return order[first[:, :k]].masked_fill(found[:, :k] == 0, -1)


def _top_cases(device: torch.device, full_size: bool) -> Iterator[Case]:
    count, size = (300, 40_000) if full_size else (5, 400)
    arguments = *_awkward_list(device, count, size), 13 if full_size else 4, count
    yield Case("ties, NaN", partial(top_pairs, *arguments), partial(_sorted_matrix, *arguments))


def _best_cases(device: torch.device, full_size: bool) -> Iterator[Case]:
    count, size = (2000, 16_000) if full_size else (50, 400)
    groups, values = _awkward_list(device, count, size)
    groups = groups[samples.scrambled(size, below=size).to(device)]
    ours = partial(best_pairs, groups, values, count)
    yield Case("ties, NaN", ours, lambda: _sorted_matrix(groups, values, 1, count)[:, 0])


def _top_samples(device: torch.device) -> Iterator[Arguments]:
    yield *_awkward_list(device), 40, 5


def _best_samples(device: torch.device) -> Iterator[Arguments]:
    yield *(x.flip(0) for x in _awkward_list(device, 50, 1200)), 50


BOX_PAIRS = Op(
    "box_pairs",
    with_scratch(fallback.box_pairs),
    kernel(launcher("pairs", "box_pairs"), refuses=_needs_float32, check_inputs=_box_check_inputs),
    Implementation(
        "tiled", "torch", 10, with_scratch(host.box_pairs), _needs_float32, _tiling_pays
    ),
    samples=_box_samples,
    cases=_box_cases,
)

TOP_PAIRS = Op(
    "top_pairs",
    fallback.top_pairs,
    kernel(launcher("pairs", "top_pairs"), check_inputs=lambda x, *_: _top_samples(x.device)),
    Implementation(
        "padded",
        "torch",
        10,
        with_scratch(host.top_pairs),
        is_worthwhile=lambda groups, *_: (
            groups.device.type == "cpu" and len(groups) >= _PADDED_FROM
        ),
    ),
    samples=_top_samples,
    cases=_top_cases,
)

BEST_PAIRS = Op(
    "best_pairs",
    fallback.best_pairs,
    kernel(launcher("pairs", "best_pairs"), check_inputs=lambda x, *_: _best_samples(x.device)),
    samples=_best_samples,
    cases=_best_cases,
)


def _find(boxes: Tensor, anchors: Tensor, margin: float, backend: str | None) -> Any:
    if boxes.numel() == 0 or anchors.numel() == 0:
        BOX_PAIRS.require(backend, boxes.device)
        return fallback.whole_box_pairs(boxes, anchors, margin)
    return BOX_PAIRS(backend, boxes.device, boxes, anchors, margin)


def _top(groups: Tensor, values: Tensor, k: int, count: int, backend: str | None) -> Any:
    if len(groups) == 0 or count * k == 0:
        TOP_PAIRS.require(backend, groups.device)
        return groups.new_full((count, k), -1)
    if groups.device.type == "cpu" and (groups[1:] < groups[:-1]).any():
        raise ValueError("groups must be in ascending order, as box_pairs gives its boxes")
    return TOP_PAIRS(backend, groups.device, groups, values, k, count)


def _best(groups: Tensor, values: Tensor, count: int, backend: str | None) -> Any:
    if len(groups) == 0 or count == 0:
        BEST_PAIRS.require(backend, groups.device)
        return groups.new_full((count,), -1)
    return BEST_PAIRS(backend, groups.device, groups, values, count)


def _two_lists(boxes: Tensor, *_: Any) -> Any:
    pairs = torch.library.get_ctx().new_dynamic_size()
    return tuple(boxes.new_empty((pairs,), dtype=torch.int64) for _ in range(2))


custom_op(
    "box_pairs",
    "(Tensor boxes, Tensor anchors, float margin, str? backend) -> (Tensor, Tensor)",
    lambda *args: tuple(x.clone() for x in _find(*args)),  # its results may share no memory
    _two_lists,
)
custom_op(
    "top_pairs",
    "(Tensor groups, Tensor values, SymInt k, SymInt count, str? backend) -> Tensor",
    _top,
    lambda groups, values, k, count, backend: groups.new_empty((count, k)),
)
custom_op(
    "best_pairs",
    "(Tensor groups, Tensor values, SymInt count, str? backend) -> Tensor",
    _best,
    lambda groups, values, count, backend: groups.new_empty((count,)),
)


def box_pairs(
    boxes: Tensor, anchors: Tensor, *, margin: float = 0.0, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Every box and anchor that meet, without the boxes x anchors mask.

    They meet if `anchor.x2 - box.x1 > margin` and `box.x2 - anchor.x1 > margin`, and the same for
    y. So a point must be inside the box by more than `margin`. NaN meets nothing.

    The kernel and the tiled CPU path take float32. Other floating dtypes get the real mask, a few
    rows at a time. There may be up to 2^31 - 2 boxes, and as many anchors.

    Args:
        boxes: `(G, 4)` or `(images, G, 4)`, as x1, y1, x2, y2. Pad with NaN.
        anchors: `(A, 2)` points or `(A, 4)` boxes. With a first axis of images, each has its own.
        margin: by default a point on an edge is outside. It may be negative.

    Returns:
        Two int64 lists, of boxes and of anchors, in the order that `nonzero` gives. The boxes of a
        batch are numbered on from image to image.
    """
    for name, x, columns in (("boxes", boxes, (4,)), ("anchors", anchors, (2, 4))):
        require_tensor(name, x)
        if x.dim() not in (2, 3) or x.shape[-1] not in columns:
            shape = f"([images,] n, {' or '.join(map(str, columns))})"
            raise ValueError(f"{name} must have shape {shape}, got {tuple(x.shape)}")
        if not x.is_floating_point():
            raise TypeError(f"{name} must have a floating dtype, got {x.dtype}")
        if x.numel() > _MOST * x.shape[-1]:
            raise ValueError(f"there must be at most {_MOST:,} {name}, got {tuple(x.shape)}")
    if anchors.dim() == 3 and anchors.shape[:1] != boxes.shape[:-2]:
        shapes = f"{tuple(anchors.shape)} and {tuple(boxes.shape)}"
        raise ValueError(f"anchors and boxes must have the same number of images, got {shapes}")
    require_one_device("boxes and anchors", boxes, anchors)
    if not isinstance(margin, (int, float)) or not -1e38 < margin < 1e38:
        raise ValueError(f"margin must be a finite number, got {margin!r}")

    dtype = torch.promote_types(boxes.dtype, anchors.dtype)
    boxes, anchors = (x.detach().to(dtype) for x in (boxes, anchors))
    boxes, anchors = (x if x.dim() == 3 else x[None] for x in (boxes, anchors))
    way = how_to_run("box_pairs", can_trace=True)
    if way == "stock":
        return fallback.whole_box_pairs(boxes, anchors, margin)
    if way == "traced":
        box, anchor = torch.ops.tritonsafe.box_pairs(boxes, anchors, float(margin), backend)
    else:
        boxes, anchors = without_subclass(boxes), without_subclass(anchors)
        box, anchor = _find(boxes, anchors, float(margin), backend)
    return box, anchor


def top_pairs(
    groups: Tensor, values: Tensor, k: int, count: int, *, backend: str | None = None
) -> Tensor:
    """The `k` pairs of each group that have the greatest values, such as each box's best anchors.

    Args:
        groups: int64, one for each pair, in ascending order. Only a CPU checks that, since a GPU
            would need a host sync. A pair whose group is not in `range(count)` is left out.
        values: one for each pair: float32, float16 or bfloat16.
        k: how many pairs to take from each group.
        count: the number of groups. There may be up to 2^31 - 2, and as many pairs.

    Returns:
        `(count, k)` int64 places in the list, greatest first, and -1 where a group has run out.
        NaN is greatest, and of equal values the earlier pair comes first.
    """
    values, k, count = _checked(groups, values), _size("k", k), _size("count", count)
    way = how_to_run("top_pairs", can_trace=True)
    if way == "stock":
        return fallback.top_pairs(groups, values, k, count)
    run = torch.ops.tritonsafe.top_pairs if way == "traced" else _top
    top: Tensor = run(groups, values, k, count, backend)
    return top


def best_pairs(groups: Tensor, values: Tensor, count: int, *, backend: str | None = None) -> Tensor:
    """The pair of each group that has the greatest value, such as each anchor's best box.

    It is `top_pairs(groups, values, 1, count)[:, 0]`, for `groups` in any order.
    """
    values, count = _checked(groups, values), _size("count", count)
    way = how_to_run("best_pairs", can_trace=True)
    if way == "stock":
        return fallback.best_pairs(groups, values, count)
    run = torch.ops.tritonsafe.best_pairs if way == "traced" else _best
    best: Tensor = run(groups, values, count, backend)
    return best


def _checked(groups: Tensor, values: Tensor) -> Tensor:
    """`values` as float32."""
    require_tensor("groups", groups)
    require_tensor("values", values)
    if groups.dim() != 1 or groups.shape != values.shape:
        shapes = f"{tuple(groups.shape)} and {tuple(values.shape)}"
        raise ValueError(f"groups and values must be lists of one length, got shapes {shapes}")
    if groups.dtype != torch.int64:
        raise TypeError(f"groups must be int64, got {groups.dtype}")
    if values.dtype not in _WIDENED:
        raise TypeError(f"values must be float32, float16 or bfloat16, got {values.dtype}")
    if not is_dynamo_tracing() and groups.shape[0] > _MOST:
        raise ValueError(f"there must be at most {_MOST:,} pairs, got {groups.shape[0]:,}")
    require_one_device("groups and values", groups, values)
    return values.detach().float()


def _size(name: str, value: Any) -> int:
    size = value if isinstance(value, int) else as_integer(name, value)
    if not 0 <= size <= _MOST:
        raise ValueError(f"{name} must be from 0 to {_MOST:,}, got {size}")
    return size
