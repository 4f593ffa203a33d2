"""MonoFlex's loss on no objects."""

from __future__ import annotations

from typing import Any, Callable

import torch

from tritonsafe.plugin import count_boxes, report_repair


def _keys(loss: Any) -> tuple[list[str], list[str]]:
    """The regression losses that this configuration has, and its logged errors, in order."""
    optional = {
        "trunc_offset_loss": loss.separate_trunc_offset,
        "corner_loss": loss.compute_corner_loss,
        "depth_loss": loss.pred_direct_depth,
        "keypoint_loss": loss.compute_keypoint_corner,
        "keypoint_depth_loss": loss.compute_keypoint_depth_loss,
        "weighted_avg_depth_loss": loss.compute_weighted_depth_loss,
    }
    errors = ["depth"] if loss.pred_direct_depth else []
    if loss.compute_keypoint_corner:
        errors += ["center", "02", "13"]
        if loss.corner_with_uncertainty:
            errors += ["lower", "hard", "soft", "mean"]
    losses = ["bbox_loss", "dims_loss", "orien_loss", "offset_loss"]
    return losses + [key for key in optional if optional[key]], [f"{key}_MAE" for key in errors]


def loss_of(stock: Callable[..., Any], loss: Any, predictions: Any, targets: Any) -> Any:
    objects = int(sum(target.get_field("reg_mask").sum() for target in targets))
    count_boxes(objects)
    if objects or loss.heatmap_type != "centernet":
        return stock(loss, predictions, targets)
    regression = predictions["reg"]
    report_repair(
        "reshape",
        f"no objects for predictions {tuple(regression.shape)}; kept the heatmap loss, and set "
        "the others to zero",
    )
    total, positives = loss.cls_loss_fnc(predictions["cls"], loss.prepare_targets(targets)[0])
    losses = {"hm_loss": loss.loss_weights["hm_loss"] * total / torch.clamp(positives, 1)}
    keys, errors = _keys(loss)
    # A detached zero would leave the other ranks waiting for this head's gradients.
    losses.update({key: regression[:0].sum() for key in keys})
    first = [
        "2D_IoU",
        "3D_IoU",
        *(key for key in ("depth_loss", "keypoint_depth_loss") if key in keys),
    ]
    log = {**dict.fromkeys(first, 0.0), **{key: value.item() for key, value in losses.items()}}
    return losses, {**log, **dict.fromkeys(errors, 0.0)}


def mean_or_zero(mean: Any, repair: str | None = None) -> Any:
    """A tensor's bound `mean`, or its `sum` if it is empty, which logs the `repair`."""
    if mean.__self__.numel():
        return mean
    if repair:
        report_repair("mean", repair)
    return mean.__self__.sum
