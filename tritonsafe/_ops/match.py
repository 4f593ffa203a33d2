"""`match_boxes`."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from tritonsafe._dispatch.availability import launcher
from tritonsafe._dispatch.implementations import Arguments, Implementation, kernel, with_scratch
from tritonsafe._dispatch.limits import INT_MAX
from tritonsafe._dispatch.modes import how_to_run, is_recording_cuda_graph, without_subclass
from tritonsafe._dispatch.registry import Case, Op
from tritonsafe._ops import samples
from tritonsafe._ops.arguments import as_integer, require_choice, require_tensor
from tritonsafe._ops.custom import custom_op
from tritonsafe._reporting.repairs import report_repair
from tritonsafe_kernels.match import dense, tiled
from tritonsafe_kernels.match.rules import MAX_THRESHOLDS, RULES, Options, overlap, reassigns

#: On a CPU, the tiled path's set-up is repaid from about this many pairs.
_TILED_FROM = 60_000


class Matches(NamedTuple):
    """The result of `match_boxes`, with one entry for each anchor.

    Attributes:
        box: int64: the box that the anchor is given, whatever its label.
        label: int8: the label of the band that `iou` falls in, or 1 for a low-quality match.
        iou: the anchor's best overlap with any box, never -0.0. It is -1 if the anchor is ignored.
    """

    box: Tensor
    label: Tensor
    iou: Tensor


def _samples(device: torch.device) -> Iterator[Arguments]:
    boxes, anchors = samples.awkward_matching(device)
    plain = Options(RULES["detectron2"], (0.3, 0.7), (0, -1, 1), "ties", 0.0, None, "union", None)
    yield boxes, anchors, plain
    other = plain._replace(rules=RULES["mmdet"], low_quality="first", ignore=_some_ignored(anchors))
    yield torch.cat([boxes + 500, boxes]), anchors, other


def _check_inputs(boxes: Tensor, anchors: Tensor, options: Options) -> Iterator[Arguments]:
    """The caller's options on awkward input: few boxes, then enough to be shared among programs."""
    some, anchors = samples.awkward_matching(anchors.device)
    if options.ignore is not None:
        options = options._replace(ignore=_some_ignored(anchors))
    yield some, anchors, options
    yield torch.cat([some + 0.7, some + 500, some + 900, some]), anchors, options


def _cases(device: torch.device, full_size: bool) -> Iterator[Case]:
    boxes, anchors = samples.awkward_matching(device)
    anchors = torch.cat([anchors + 7.3 * shift for shift in range(200 if full_size else 2)])
    special = boxes.clone()
    special[0], special[1], special[2, 0], special[3, 3] = 9, -50, math.nan, math.inf
    for (name, rules), low_quality in itertools.product(RULES.items(), ("ties", "first")):
        options = Options(rules, (0.3, 0.7), (0, -1, 1), low_quality, 0.0, None, "union", None)
        match = partial(match_boxes, rules=name, thresholds=(0.3, 0.7), low_quality=low_quality)
        for kind, some in (("ties and duplicates", boxes), ("zero area, NaN and inf", special)):
            stock = partial(dense.match_whole, some, anchors, options)
            yield Case(f"{name}, {low_quality}, {kind}", partial(match, some, anchors), stock)


def _some_ignored(anchors: Tensor) -> Tensor:
    return (samples.scrambled(len(anchors), below=9) == 0).to(anchors.device)


def _tiled_refuses(boxes: Tensor, anchors: Tensor, options: Options) -> str | None:
    if options.iou is not None:
        return "it cannot see into a custom iou function"
    if boxes.dtype != torch.float32 or anchors.dtype != torch.float32:
        return f"boxes and anchors must be float32, got {boxes.dtype} and {anchors.dtype}"
    return None


def _kernel_refuses(boxes: Tensor, anchors: Tensor, options: Options) -> str | None:
    if len(options.thresholds) > MAX_THRESHOLDS:
        return f"thresholds must have at most {MAX_THRESHOLDS} entries"
    if len(anchors) >= 2**32 or len(boxes) >= 2**30:
        return "there must be fewer than 2^32 anchors and 2^30 boxes"
    return _tiled_refuses(boxes, anchors, options)


def _tiling_pays(boxes: Tensor, anchors: Tensor, options: Options) -> bool:
    """Its lists are on the host, so a GPU, which would wait for them, gets the dense pieces."""
    is_large = len(boxes) * len(anchors) >= _TILED_FROM and len(anchors) >= 256
    return is_large and anchors.device.type == "cpu"


MATCH = Op(
    "match_boxes",
    with_scratch(dense.match),
    kernel(
        launcher("match", "match"),
        refuses=_kernel_refuses,
        check_inputs=_check_inputs,
        oldest_triton=(2, 1),
    ),
    Implementation("tiled", "torch", 10, with_scratch(tiled.match), _tiled_refuses, _tiling_pays),
    samples=_samples,
    cases=_cases,
)


def _dispatch(boxes: Tensor, anchors: Tensor, options: Options, backend: str | None) -> Any:
    if len(boxes) == 0 or len(anchors) == 0:
        MATCH.require(backend, anchors.device)
        return dense.match_whole(boxes, anchors, options)
    return MATCH(
        backend, anchors.device, without_subclass(boxes), without_subclass(anchors), options
    )


def _run_compiled(
    boxes: Tensor, anchors: Tensor, backend: str | None, rules: str, *rest: Any
) -> Any:
    if len(boxes) * len(anchors) >= INT_MAX:  # a plugin cannot log this from inside a graph
        sizes = f"{len(boxes):,} boxes x {len(anchors):,} anchors"
        detail = f"{sizes} in compiled code; matched them without the matrix"
        report_repair("match_boxes", detail, boxes=len(boxes))
    return tuple(_dispatch(boxes, anchors, _options_from_arguments(rules, *rest), backend))


def _result_shapes(
    boxes: Tensor, anchors: Tensor, backend: str | None, rules: str, *rest: Any
) -> Any:
    return dense.match_whole(
        boxes.new_empty((0, 4)), anchors, _options_from_arguments(rules, *rest)
    )


def _options_from_arguments(rules: str, *rest: Any) -> Options:
    return Options._make((RULES[rules], *rest, None))


custom_op(
    "match_boxes",
    "(Tensor boxes, Tensor anchors, str? backend, str rules, float[] thresholds, int[] labels, "
    "str? low_quality, float min_iou, Tensor? ignore, str over) -> (Tensor, Tensor, Tensor)",
    _run_compiled,
    _result_shapes,
)


def _as_custom_op(boxes: Tensor, anchors: Tensor, options: Options, backend: str | None) -> Any:
    rules, *rest, _ = options
    return torch.ops.tritonsafe.match_boxes(boxes, anchors, backend, rules.name, *rest)


def match_boxes(
    boxes: Tensor,
    anchors: Tensor,
    *,
    rules: str = "detectron2",
    thresholds: Sequence[float] = (0.5,),
    labels: Sequence[int] | None = None,
    low_quality: str | None = None,
    min_iou: float = 0.0,
    ignore: Tensor | None = None,
    over: str = "union",
    iou: Callable[[Tensor, Tensor], Tensor] | None = None,
    backend: str | None = None,
) -> Matches:
    """Give each anchor its best box and a label, without the boxes x anchors matrix.

    The result has the bits of the chosen framework's IoU and matcher. Among equal overlaps the
    first box wins. With no boxes, every anchor has box 0 and the lowest band's label.

    The kernel and the tiled CPU path take float32, and the kernel up to three thresholds. Other
    input is matched on the real matrix, a few rows at a time, with the same result.

    Args:
        boxes: `(G, 4)` as x1, y1, x2, y2.
        anchors: `(A, 4)`, on the same device.
        rules: whose rounding and tie rules to follow. See the table below.
        thresholds: ascending. An overlap equal to a threshold is in the band above it.
        labels: one int8 value for each band. By default 0 for the lowest, 1 for the highest, and
            -1 between them.
        low_quality: also give label 1 to each box's best anchors: all that tie (`"ties"`), or the
            first (`"first"`). Under mmdet's rules, and with `"first"`, such an anchor is also given
            that box, and the last box wins. A box that overlaps nothing ties with every anchor.
        min_iou: a box whose best overlap is lower makes no low-quality match.
        ignore: `(A,)` bool. These anchors have overlap -1 with every box.
        over: divide the intersection by the `"union"`, or by the `"anchor"`'s or `"box"`'s area.
        iou: a function from `(g, k)` boxes and `(A, k)` anchors to their `(g, A)` overlaps, for
            other shapes such as rotated boxes. It is called on a few boxes at a time, and the
            overlaps that are returned then have no gradient.

    The frameworks' rules differ as follows::

        rules               arithmetic                              0 / 0   label for NaN
        detectron2          float32                                 0        1
        torchvision         half precision is widened               NaN      1
        mmdet               the input's dtype; union at least 1e-6  0       -1
        maskrcnn_benchmark  float32; 1 is added to each side        NaN      1
    """
    _check_tensors(boxes, anchors, ignore, columns=4 if iou is None else None)
    require_choice("rules", rules, *RULES)
    require_choice("low_quality", low_quality, None, "ties", "first")
    require_choice("over", over, "union", "anchor", "box")
    if not isinstance(min_iou, (int, float)) or not min_iou >= 0:
        raise ValueError(f"min_iou must be a number that is at least 0, got {min_iou!r}")
    if iou is not None and not callable(iou):
        raise TypeError(f"iou must be a function, got {type(iou).__name__}")
    options = Options(
        RULES[rules], *_bands(thresholds, labels), low_quality, float(min_iou), ignore, over, iou
    )
    if iou is None:
        boxes, anchors = _convert_as_stock_does(boxes, anchors, options)

    way = how_to_run("match_boxes", can_trace=iou is None)
    if way == "stock" and not is_recording_cuda_graph():
        return Matches(*dense.match_whole(boxes, anchors, options))
    match = _as_custom_op if way == "traced" else _dispatch
    found = Matches(*match(boxes.detach(), anchors.detach(), options, backend))
    needs_grad = torch.is_grad_enabled() and (boxes.requires_grad or anchors.requires_grad)
    if not needs_grad or iou is not None or boxes.shape[0] == 0 or anchors.shape[0] == 0:
        return found

    # The same overlaps, computed again from each anchor's best box where autograd can see.
    best = found.box
    if options.low_quality and reassigns(options):
        plain = Options(options.rules, [0.5], [0, 1], None, 0.0, ignore, over, None)
        best = match(boxes.detach(), anchors.detach(), plain, backend)[0]
    again = overlap(boxes[best], anchors, options)
    return Matches(
        found.box, found.label, again if ignore is None else again.masked_fill(ignore, -1)
    )


def _check_tensors(boxes: Tensor, anchors: Tensor, ignore: Any, columns: int | None) -> None:
    for name, x in (("boxes", boxes), ("anchors", anchors)):
        require_tensor(name, x)
        if x.dim() != 2 or (columns is not None and x.shape[1] != columns):
            raise ValueError(f"{name} must have shape (n, {columns or 'k'}), got {tuple(x.shape)}")
        if x.is_complex() or x.dtype == torch.bool:
            raise TypeError(f"{name} must have a real or integer dtype, got {x.dtype}")
    if boxes.device != anchors.device:
        raise ValueError(
            f"boxes must be on the anchors' device, {anchors.device}, got {boxes.device}"
        )
    if ignore is not None:
        require_tensor("ignore", ignore)
        if (ignore.dtype, ignore.shape, ignore.device) != (
            torch.bool,
            anchors.shape[:1],
            boxes.device,
        ):
            raise ValueError(
                f"ignore must be a torch.bool tensor of shape ({len(anchors)},) on {boxes.device}, "
                f"got {ignore.dtype} of shape {tuple(ignore.shape)} on {ignore.device}"
            )


def _bands(thresholds: Any, labels: Any) -> tuple[list[float], list[int]]:
    try:
        limits = [float(threshold) for threshold in thresholds]
    except (TypeError, ValueError):
        raise TypeError(f"thresholds must be a sequence of numbers, got {thresholds!r}") from None
    if not limits or not all(low <= high for low, high in zip(limits, [*limits[1:], limits[-1]])):
        raise ValueError(f"thresholds must be one or more ascending numbers, got {thresholds!r}")
    if labels is None:
        return limits, [0, *[-1] * (len(limits) - 1), 1]
    if not isinstance(labels, (list, tuple)) or len(labels) != len(limits) + 1:
        raise ValueError(f"labels must have {len(limits) + 1} entries, one a band, got {labels!r}")
    values = [as_integer("each of labels", label) for label in labels]
    if not all(-128 <= value < 128 for value in values):
        raise ValueError(f"labels must be from -128 to 127, got {labels!r}")
    return limits, values


def _convert_as_stock_does(
    boxes: Tensor, anchors: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """Convert to float32 up front wherever that is what stock's arithmetic comes to."""
    dtypes = (boxes.dtype, anchors.dtype)
    mixed = torch.float32 in dtypes and (torch.float16 in dtypes or torch.bfloat16 in dtypes)
    if options.rules.float32 or (options.rules.widen and mixed):
        return boxes.float(), anchors.float()
    return boxes, anchors
