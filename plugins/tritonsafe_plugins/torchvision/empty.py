"""Images with no objects, and boxes with no area."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch import Tensor

from tritonsafe.experimental import images as naming
from tritonsafe.plugin import add_note, report_repair
from tritonsafe_plugins.common.installed import Function


def _is_refused(model: Any, key: str, x: Any) -> bool:
    """Whether torchvision raises for this field of an image with no objects."""
    if not isinstance(x, Tensor) or x.numel():
        return False
    if key == "boxes":
        return x.shape != (0, 4)
    if key == "masks":
        return x.dim() == 1 or 0 in x.shape[1:]
    if key == "keypoints":
        return x.shape[-1] == 0
    return bool(x.is_floating_point() and (model.training or hasattr(model, "roi_heads")))


def _shaped(model: Any, image: Tensor, target: Any) -> Any:
    """The target of a `(channels, height, width)` image, with empty fields that the model takes."""
    if not (isinstance(target, dict) and isinstance(target.get("boxes"), Tensor)):
        return target
    if target["boxes"].numel():
        return target
    rows = {"boxes": (4,), "masks": tuple(image.shape[-2:]), "keypoints": (1, 3), "labels": ()}
    refused = [key for key in rows if key in target and _is_refused(model, key, target[key])]
    if not refused:
        return target
    shapes = ", ".join(f"{key} {tuple(target[key].shape)}" for key in refused)
    report_repair("targets", f"an image has empty {shapes}; took that for no objects")
    new = {
        key: target[key].new_zeros((0, *rows[key]), dtype=torch.int64 if key == "labels" else None)
        for key in refused
    }
    return {**target, **new}


def forward(stock: Function, model: Any, images: Any, targets: Any) -> Any:
    if not isinstance(targets, (list, tuple)) or len(targets) != len(images):
        return stock(model, images, targets)
    if any(
        x.get("boxes") is not None and not len(x["boxes"]) for x in targets if isinstance(x, dict)
    ):
        shaped = [_shaped(model, *pair) for pair in zip(images, targets)]
        targets = targets if all(map(operator.is_, shaped, targets)) else shaped
    try:
        return stock(model, images, targets)
    except (AssertionError, ValueError) as error:
        if found := re.search(r"positive height and width.* at index (\d+)", str(error)):
            image_id = targets[int(found[1])].get("image_id")
            name = "a target with no image_id" if image_id is None else naming.by_id(image_id)
            add_note(
                error,
                f"that box, which has been resized, is in {name}. Mend its label, or drop it "
                "with `torchvision.ops.remove_small_boxes`.",
            )
        raise


def box_losses(stock: Function, logits: Tensor, deltas: Tensor, *targets: Any) -> Any:
    """Means over the regions, of which there are none if `rpn_score_thresh` drops every proposal.

    `logits` are `(regions, classes)`. The sum of no rows is a zero that stays in the graph.
    """
    losses = stock(logits, deltas, *targets)
    if len(logits) or len(losses) != 2 or not any(loss.isnan() for loss in losses):
        return losses
    report_repair("mean", "the batch has no objects or proposals; the box head's losses are zero")
    return logits.sum(), deltas.sum()
