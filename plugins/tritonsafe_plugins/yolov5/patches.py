"""The rows of YOLOv5 and YOLOv7."""

from tritonsafe import Guard, Intercept, Replace
from tritonsafe_plugins.common import checks
from tritonsafe_plugins.yolov5 import repairs

_GPU_0 = "an empty batch makes its tensors on cuda:0, which fails with no GPU"

_OTA_LOSSES = (
    "utils.loss:ComputeLossOTA.build_targets",
    "utils.loss:ComputeLossBinOTA.build_targets",
    "utils.loss:ComputeLossAuxOTA.build_targets",
    "utils.loss:ComputeLossAuxOTA.build_targets2",
)


def _colours(target: str, expression: str) -> Intercept:
    return Intercept(
        target,
        reason="it reads matplotlib's colours as hex",
        handlers={expression: repairs.as_hex},
        check=checks.contains("16"),
    )


PATCHES = [
    Guard(
        "utils:*",
        reason="it uses np.int and np.trapz, clamps to a float, and indexes across devices",
    ),
    *(
        Intercept(target, reason=_GPU_0, handlers={"'cuda:0'": repairs.device_of_targets})
        for target in _OTA_LOSSES
    ),
    *(
        Replace(
            target,
            reason=_GPU_0,
            replacement=repairs.noting_device,
            check=checks.contains("'cuda:0'"),
        )
        for target in _OTA_LOSSES
    ),
    # These three are for YOLOv5 4.0 and earlier.
    Replace(
        "models.yolo:Model._initialize_biases",
        reason="it writes in place to a weight that needs gradients",
        replacement=repairs.without_gradients,
    ),
    _colours("utils.plots:color_list", "plt.rcParams['axes.prop_cycle'].by_key()['color']"),
    _colours("utils.general:plot_images", "prop_cycle.by_key()['color']"),
]
