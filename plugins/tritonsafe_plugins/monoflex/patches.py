"""The rows of MonoFlex. `model` is a common name, so each checks for this loss in particular."""

from functools import partial

from tritonsafe import Guard, Intercept, Plugin, Replace
from tritonsafe.plugin import expect
from tritonsafe_plugins.common import rows
from tritonsafe_plugins.monoflex.loss import loss_of, mean_or_zero

_LOSS = "model.head.detector_loss:Loss_Computation"

_is_the_loss = expect(
    params="self predictions targets",
    uses="prepare_targets prepare_predictions cls_loss_fnc loss_weights separate_trunc_offset "
    "compute_corner_loss pred_direct_depth compute_keypoint_corner corner_with_uncertainty "
    "compute_keypoint_depth_loss compute_weighted_depth_loss",
)

plugin = Plugin(
    "monoflex",
    [
        Replace(
            f"{_LOSS}.__call__",
            reason="a batch with no objects fails to reshape",
            replacement=loss_of,
            check=_is_the_loss,
        ),
        Intercept(
            f"{_LOSS}.__call__",
            reason="only truncated objects give NaN and open the debugger; "
            "only degenerate boxes crash",
            handlers={
                "offset_3D_loss[~trunc_mask].mean": partial(
                    mean_or_zero, repair="every object is truncated; offset_loss is zero"
                ),
                "num_reg_2D > 0": lambda _: True,  # the block also assigns what later ones read
                "reg_2D_loss.mean": partial(
                    mean_or_zero, repair="every 2D box is degenerate; bbox_loss is zero"
                ),
                "iou_2D.mean": mean_or_zero,
            },
            check=_is_the_loss,
        ),
        Guard(
            f"{_LOSS}.prepare_predictions",
            reason=rows.OTHER_DEVICE,
            check=expect(
                params="self targets_variables predictions", uses="anno_encoder key2channel"
            ),
        ),
    ],
)
