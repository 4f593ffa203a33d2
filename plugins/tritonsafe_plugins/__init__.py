"""The built-in plugins. Each module here is one codebase's rows, and loads with torch.

What a row names is in `_adapters`, which builds on `_families`. Both load with the codebase.
"""

from __future__ import annotations

from typing import Any, Sequence

from tritonsafe._patches.expect import Check, expect
from tritonsafe._patches.types import (
    Diagonals,
    Fuse,
    Guard,
    Intercept,
    Later,
    Patch,
    Replace,
    UnderCompile,
)

CROWDED = "its boxes x anchors tensors overflow memory on a crowded image, and slow each step"
BY_IMAGE = "it assigns one image at a time, with thousands of launches and many host syncs"
MASKS = "it holds a mask for each positive, several times over, until the backward pass"
FLOATS = "it makes floats of all its masks at once"
PAIRS = "its objects x objects tensors overflow memory on a crowded image"
PASTING = "on a GPU it takes up to 4 GB besides the pasted masks"
ONLY_COUNTS = "labels that failed to load go unnoticed; this only counts boxes"
WHOLE_BATCH = "it compares every query with the boxes of the whole batch, or with their padding"
OTHER_DEVICE = "it indexes a CPU tensor with an index or a mask on the GPU"


#: `Plugin.images`, for code whose targets are a dict for each image.
IN_TARGETS = Later(f"{__name__}.common.batches:in_targets")


def later(path: str, *options: object) -> Later:
    """The function at `"module:qualname"` in `_adapters`."""
    return Later(f"{__name__}.{path}", options)


def adapted(
    target: str, adapter: str, arguments: str, reason: str = CROWDED, check: Check | None = None
) -> Replace:
    """A function that an `Adapter` stands for. `Arguments` says how its own are named."""
    call, example = later(f"{adapter}.call", arguments), later(f"{adapter}.example", arguments)
    suits = later("common.checks:takes", arguments, check)
    return Replace(target, reason, call, suits, under_compile="break", substitute=example)


def batched(target: str, adapter: str, arguments: str) -> Replace:
    """A head's loop through its images, which a `Fused` adapter takes over on a GPU."""
    suits = later("common.checks:takes", arguments, None)
    return Replace(target, BY_IMAGE, later(f"{adapter}.call", arguments), suits)


def matching(
    target: str, adapters: str, iou: str, matcher: str, under_compile: UnderCompile = "break"
) -> Fuse:
    """A function that gives the matrix from `iou` to `matcher`."""
    reason = "the boxes x anchors matrix of a crowded image overflows memory or nonzero"
    match, example = later(f"{adapters}:match"), later(f"{adapters}:example", iou)
    return Fuse(target, reason, iou, matcher, match, None, under_compile, substitute=example)


def hungarian(target: str, adapter: str = "detr.matcher:DetrMatcher", check: Any = None) -> Replace:
    """A DETR's matcher."""
    return adapted(target, adapter, "", WHOLE_BATCH, check)


def paired(target: str) -> Diagonals:
    """A function that takes `torch.diag` of a matrix of IoUs."""
    reason = "it builds a matches x matches matrix for its diagonal"
    diagonal = Later(f"{__name__}.detr.diagonals:diagonal")
    return Diagonals(target, reason, "iou", "torch.diag", diagonal, under_compile="break")


def denoising(target: str) -> Replace:
    """The `forward` of a decoder that has `layers`, and takes the mask of denoising queries."""
    reason = "the denoising queries of a crowded image overflow memory"
    return Replace(target, reason, Later(f"{__name__}.common.detr.decoder:forward"))


def in_row_chunks(target: str, params: str, only: str) -> Replace:
    """A matcher's `set_low_quality_matches_`."""
    reason = "nonzero fails on a ready matrix of over INT_MAX elements"
    in_chunks = Later(f"{__name__}.common.matching.algorithm:in_row_chunks")
    return Replace(target, reason, in_chunks, expect(params=params, only=only), "break")


def thresholded(target: str, upsample: str, per_pixel: int, threshold: str) -> Intercept:
    """A function that calls `upsample` on masks, and goes on to the expression `threshold`."""
    deferring = Later(f"{__name__}.common.upsampling:deferring", (per_pixel,))
    return Intercept(
        target, FLOATS, {upsample: deferring}, later("common.checks:contains", threshold)
    )


def no_patch(target: str) -> Guard:
    """A gap, which is named so that `status` does not call its codebase protected."""
    return Guard(target, CROWDED, later("common.checks:has_no_patch"))


def pasting(masks: Any, size: Sequence[int]) -> float:
    """detectron2's and mmdet's bytes: the result, and on a GPU the grids of 2^28 pixels."""
    pixels = len(masks) * int(size[0]) * int(size[1])
    return pixels + (0 if masks.device.type == "cpu" else 13 * min(pixels, 2**28))


def needs(patches: Sequence[Patch], *either: str) -> list[tuple[str | None, ...]]:
    """All are needed, but one of `"first|second"` will do, and a release may lack `"first|"`."""
    groups = [tuple(name or None for name in group.split("|")) for group in either]
    names = dict.fromkeys(patch.target.partition(":")[2] for patch in patches)
    return [*groups, *((name,) for name in names if not any(name in group for group in groups))]
