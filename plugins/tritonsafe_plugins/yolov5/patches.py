"""YOLOv5, YOLOv7 and their forks, on today's torch and NumPy.

They are checkouts whose code is in `utils`, which is anybody's name. So the package is known by its
loss, and is then guarded whole, since forks copy each fault into classes and files of their own.

One fault is left: with Pillow 10, YOLOv5 6's thread that draws sample batches fails on `getsize`.
Training goes on without those pictures.
"""

from tritonsafe import Guard, Intercept, Plugin, Replace
from tritonsafe._patches.expect import Structure
from tritonsafe_plugins import later

_OTA_LOSSES = (
    "utils.loss:ComputeLossOTA.build_targets",
    "utils.loss:ComputeLossBinOTA.build_targets",
    "utils.loss:ComputeLossAuxOTA.build_targets",
    "utils.loss:ComputeLossAuxOTA.build_targets2",
)
_GPU_0 = "an empty batch makes its tensors on cuda:0, which fails with no GPU"
_NAMES_IT = later("common.checks:contains", "'cuda:0'")
_DEVICE = {"'cuda:0'": later("yolov5.repairs:device_of_targets")}

#: These and the first biases are in YOLOv5 4.0 and earlier.
_COLOURS = {
    "utils.plots:color_list": "plt.rcParams['axes.prop_cycle'].by_key()['color']",
    "utils.general:plot_images": "prop_cycle.by_key()['color']",
}
_HEX = "it reads matplotlib's colours as hex"
_READS_HEX = later("common.checks:contains", "16")

_PATCHES = [
    Guard("utils:*", "it uses np.int and np.trapz, clamps to a float, and indexes across devices"),
    *(Intercept(target, _GPU_0, _DEVICE) for target in _OTA_LOSSES),
    *(
        Replace(target, _GPU_0, later("yolov5.repairs:noting_device"), _NAMES_IT)
        for target in _OTA_LOSSES
    ),
    Replace(
        "models.yolo:Model._initialize_biases",
        "it writes in place to a weight that needs gradients",
        later("yolov5.repairs:without_gradients"),
    ),
    *(
        Intercept(target, _HEX, {colours: later("yolov5.repairs:as_hex")}, _READS_HEX)
        for target, colours in _COLOURS.items()
    ),
]

_YOLO = Structure("utils", "build_targets", mentions="anchor_t", files="loss general utils")

#: Only the guard is needed. The rest are for faults that some of them do not have.
plugin = Plugin("yolov5", _PATCHES, needs=["*"], structure=_YOLO)
