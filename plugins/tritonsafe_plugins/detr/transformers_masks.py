"""SAM's processors, and the losses of Mask2Former and its kin. Each takes a list for each image."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonsafe.experimental import Rows, Workload, join_pieces, stock_or_rescue, unwatched
from tritonsafe.plugin import Mismatch, report_repair
from tritonsafe_plugins.common.empty import no_rows
from tritonsafe_plugins.common.installed import Function, by_name

_EACH_IMAGE = "masks", "original_sizes", "reshaped_input_sizes"

#: SAM's masks are first brought to this size.
_PADDED_PIXELS = 1024**2


def post_process(stock: Function, processor: Any, /, *args: Any, **extra: Any) -> Any:
    function = unwatched(stock)
    named = by_name(function, args)
    masks, sizes = named["masks"], torch.as_tensor(named["original_sizes"]).tolist()
    are_pairs = isinstance(sizes, list) and sizes and isinstance(sizes[0], list)
    is_batch = are_pairs and len(masks) == len(sizes)
    if not (is_batch and all(getattr(x, "ndim", 0) == 4 for x in masks)):
        return stock(processor, *args, **extra)
    padded = _PADDED_PIXELS if "reshaped_input_sizes" in named else 0
    each = [x.shape[1] * (4 * padded + 5 * math.prod(size)) for x, size in zip(masks, sizes)]

    def part(image: int, rows: Rows) -> Any:
        own = {name: named[name][image : image + 1] for name in _EACH_IMAGE if name in named}
        own["masks"] = [masks[image][rows]]
        return function(processor, *{**named, **own}.values(), **extra)[0]

    def rescue() -> list[Any]:
        if named.get("apply_non_overlapping_constraints"):
            raise Mismatch("apply_non_overlapping_constraints compares all the masks")
        advice = "Pass fewer prompts at a time, or multimask_output=False"
        return [
            join_pieces(partial(part, image), len(x), each[image], device, advice=advice)
            if len(x) > 2
            else part(image, slice(None))
            for image, x in enumerate(masks)
        ]

    need, count = max((len(x) * size, len(x)) for x, size in zip(masks, each))
    device = masks[0].device if isinstance(masks[0], Tensor) else torch.device("cpu")
    workload = Workload("post_process_masks", f"the masks of {count:,} prompts", need, device, 0)
    return stock_or_rescue(workload, lambda: function(processor, *args, **extra), rescue)


def loss_masks(
    stock: Function, loss: Any, logits: Tensor, masks: Any, matches: Any, count: Any
) -> Any:
    """The loss reads only the matched masks, so a rescue passes those, as one image's.

    `logits` are `(images, queries, height, width)`, and each image's `masks` `(n, height, width)`.
    """
    function, (most, *size) = unwatched(stock), map(max, zip(*(x.shape for x in masks)))

    def rescue() -> Any:
        def padded(x: Tensor) -> Tensor:
            return torch.nn.functional.pad(x, (0, size[1] - x.shape[2], 0, size[0] - x.shape[1]))

        predicted = logits[loss._get_predictions_permutation_indices(matches)]
        matched = torch.cat([padded(x[own]).to(masks[0]) for x, (_, own) in zip(masks, matches)])
        every = torch.arange(len(matched))
        return function(loss, predicted[None], [matched], [(every, every)], count)

    need = len(masks) * most * math.prod(size) * masks[0].element_size()
    workload = Workload(
        "loss_masks", f"{len(masks)} images x {most:,} masks", need, masks[0].device, most
    )
    as_called = partial(function, loss, logits, masks, matches, count)
    return stock_or_rescue(workload, as_called, rescue, "passed only the matched masks")


def forward(stock: Function, loss: Any, /, *args: Any) -> Any:
    named = by_name(stock, args)
    masks, classes = named["mask_labels"], named["class_labels"]
    if not isinstance(masks, (list, tuple)) or all(map(len, masks)):
        return stock(loss, *args)
    like = next((x for x in masks if x.dim() == 3), named["masks_queries_logits"])
    new = [x if x.dim() == 3 else no_rows(x, like.shape[-2:]).to(like.dtype) for x in masks]
    labels = [no_rows(x, (), torch.int64) for x in classes]
    if any(a is not b for a, b in zip((*new, *labels), (*masks, *classes))):
        report_repair("targets", "an image has empty lists for labels; took that for no objects")
    return stock(loss, *{**named, "mask_labels": new, "class_labels": labels}.values())
