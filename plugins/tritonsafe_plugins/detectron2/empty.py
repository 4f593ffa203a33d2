"""Heads that fail when an image, or a whole batch, has no objects."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor

from tritonsafe.experimental import with_fallback
from tritonsafe.plugin import report_repair
from tritonsafe_plugins.common import checks
from tritonsafe_plugins.common.empty import stock_or
from tritonsafe_plugins.common.installed import Function


def _points_or_none(sample: Any, *args: Any) -> Any:
    """`(regions, points, 2)` coordinates, and `(regions, points)` labels."""
    proposals = args[-1]

    def repair() -> tuple[Tensor, Tensor]:
        report_repair("cat", "the batch has no foreground regions; sampled no points")
        shape = 0, sample.__self__.mask_point_train_num_points
        boxes = proposals[0].proposal_boxes.tensor
        return boxes.new_zeros((*shape, 2)), boxes.new_zeros(shape)

    as_called = partial(sample, *args)
    return as_called() if any(map(len, proposals)) else stock_or(as_called, repair)


def point_sampler(method: Function) -> Function:
    """PointRend's heads, and PointSup's, join the points of the images that have any."""
    return with_fallback(_points_or_none, method)


def mean_or_zero(mean: Any) -> Any:
    """Given a tensor's `mean` method. The sum of no rows is a zero that stays in the graph."""
    rows = mean.__self__
    if len(rows):
        return mean
    report_repair("mean", f"no regions in {tuple(rows.shape)}; their mean is zero")
    return rows.sum


def fcos_labels(stock: Function, model: Any, anchors: Any, images: Sequence[Any]) -> Any:
    """No anchor is inside a box with no area, so one of those stands for no objects."""

    def with_a_box(image: Any) -> Any:
        box = type(image.gt_boxes)(image.gt_boxes.tensor.new_zeros((1, 4)))
        return type(image)(image.image_size, gt_boxes=box, gt_classes=image.gt_classes.new_zeros(1))

    def repair() -> Any:
        report_repair("max", "an image has no objects; all its anchors are background")
        return stock(model, anchors, [x if len(x) else with_a_box(x) for x in images])

    as_called = partial(stock, model, anchors, images)
    return as_called() if all(map(len, images)) else stock_or(as_called, repair)


def panoptic_losses(stock: Function, model: Any, images: Sequence[Any]) -> Any:
    """Where only objects are labelled, a batch with none has a mean over no pixels."""
    losses = stock(model, images)
    if not model.training or any(len(x["instances"]) for x in images):
        return losses
    loss, ignored = losses["loss_sem_seg"], model.sem_seg_head.ignore_value
    if not (all((x["sem_seg"] == ignored).all() for x in images) and loss.isnan()):
        return losses
    report_repair("mean", "the batch has no objects and no labelled pixel; loss_sem_seg is zero")
    return {**losses, "loss_sem_seg": loss.masked_fill(loss.isnan(), 0)}


def densepose_proposals(stock: Function, keep: Any, features: Any, images: Sequence[Any]) -> Any:
    """Stock drops an image with no DensePose labels, but not its features. We give it no rows."""
    found = stock(keep, features, images)
    if len(found[1]) == len(found[0][0]):
        return found

    def with_no_rows(image: Any) -> Any:
        image = image[:0]
        image.gt_boxes = image.proposal_boxes
        return image

    report_repair("targets", "an image has no DensePose labels; it adds nothing to their losses")
    kept = [stock(keep, features, [image])[1] for image in images]
    return features, [own[0] if own else with_no_rows(x) for x, own in zip(images, kept)]


def check_sync_norm(forward: Function) -> str | None:
    """From torch 1.12, a rank with no rows takes part in SyncBatchNorm's collectives."""
    if checks.contains("input.numel() > 0")(torch.nn.modules._functions.SyncBatchNorm.forward):
        return "this torch's SyncBatchNorm cannot take an empty input"
    return checks.contains("not isinstance(self.norm, torch.nn.SyncBatchNorm)")(forward)


def allow_sync_norm(is_refused: bool) -> bool:
    if is_refused:
        report_repair("batch_norm", "a layer with SyncBatchNorm has no rows; ran it on none")
    return False
