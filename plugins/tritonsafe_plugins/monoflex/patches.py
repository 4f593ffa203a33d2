"""MonoFlex: the loss on batches with no objects, only truncated ones, or only degenerate boxes.

`model` is a common name for a package, so each patch checks for this loss in particular.
"""

from __future__ import annotations

from typing import Any

from tritonsafe import Guard, Intercept, Plugin, Replace
from tritonsafe._patches.expect import expect
from tritonsafe_plugins import OTHER_DEVICE, later

_LOSS = "model.head.detector_loss:Loss_Computation"
_OR_ZERO = "monoflex.loss:mean_or_zero"

_is_the_loss = expect(
    params="self predictions targets",
    uses="prepare_targets prepare_predictions cls_loss_fnc loss_weights separate_trunc_offset "
    "compute_corner_loss pred_direct_depth compute_keypoint_corner corner_with_uncertainty "
    "compute_keypoint_depth_loss compute_weighted_depth_loss",
)

_HANDLERS: dict[str, Any] = {
    "offset_3D_loss[~trunc_mask].mean": later(_OR_ZERO, "every object is truncated", "offset_loss"),
    "num_reg_2D > 0": lambda _: True,  # the block also assigns what later ones read
    "reg_2D_loss.mean": later(_OR_ZERO, "every 2D box is degenerate", "bbox_loss"),
    "iou_2D.mean": later(_OR_ZERO, None, None),
}
_EMPTY = "a batch with no objects fails to reshape"
_ODD = "only truncated objects give NaN and open the debugger; only degenerate boxes crash"
_prepares = expect(params="self targets_variables predictions", uses="anno_encoder key2channel")

_PATCHES = [
    Replace(f"{_LOSS}.__call__", _EMPTY, later("monoflex.loss:loss_of"), _is_the_loss),
    Intercept(f"{_LOSS}.__call__", _ODD, _HANDLERS, _is_the_loss),
    Guard(f"{_LOSS}.prepare_predictions", OTHER_DEVICE, _prepares),
]

plugin = Plugin("monoflex", _PATCHES)
