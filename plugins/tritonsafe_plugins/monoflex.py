"""MonoFlex: the loss on batches with no objects, only truncated ones, or only degenerate boxes.

`model` is a common name for a package, so each patch checks for this loss in particular.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe import Guard, Intercept, Plugin, Replace
from tritonsafe.plugin import count_boxes, expect, report_repair

_LOSS = "model.head.detector_loss:Loss_Computation"

_is_the_loss = expect(
    params="self predictions targets",
    uses="prepare_targets prepare_predictions cls_loss_fnc loss_weights separate_trunc_offset "
    "compute_corner_loss pred_direct_depth compute_keypoint_corner corner_with_uncertainty "
    "compute_keypoint_depth_loss compute_weighted_depth_loss",
)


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
    errors = ["depth"] * loss.pred_direct_depth
    if loss.compute_keypoint_corner:
        errors += ["center", "02", "13"]
        errors += ["lower", "hard", "soft", "mean"] * loss.corner_with_uncertainty
    losses = ["bbox_loss", "dims_loss", "orien_loss", "offset_loss"]
    return losses + [key for key in optional if optional[key]], [f"{key}_MAE" for key in errors]


def _call(stock: Callable[..., Any], loss: Any, predictions: Any, targets: Any) -> Any:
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


def _mean_or_zero(detail: str | None) -> Callable[[Any], Any]:
    def handler(mean: Any) -> Any:
        values: Tensor = mean.__self__
        if values.numel():
            return mean
        if detail:
            report_repair("mean", detail)
        return values.sum

    return handler


plugin = Plugin(
    "monoflex",
    [
        Replace(
            f"{_LOSS}.__call__", "a batch with no objects fails to reshape", _call, _is_the_loss
        ),
        Intercept(
            f"{_LOSS}.__call__",
            "only truncated objects give NaN and open the debugger; only degenerate boxes crash",
            {
                "offset_3D_loss[~trunc_mask].mean": _mean_or_zero(
                    "every object is truncated; offset_loss is zero"
                ),
                "num_reg_2D > 0": lambda _: True,  # the block also assigns what later ones read
                "reg_2D_loss.mean": _mean_or_zero("every 2D box is degenerate; bbox_loss is zero"),
                "iou_2D.mean": _mean_or_zero(None),
            },
            _is_the_loss,
        ),
        Guard(
            f"{_LOSS}.prepare_predictions",
            "it indexes a CPU tensor with a mask on the GPU",
            expect(params="self targets_variables predictions", uses="anno_encoder key2channel"),
        ),
    ],
)
