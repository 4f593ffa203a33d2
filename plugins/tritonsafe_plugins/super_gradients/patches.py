"""super-gradients: the loader's `collate_fn`, and the assigner of YOLO-NAS and PP-YOLOE."""

from tritonsafe import Plugin, Replace
from tritonsafe._patches.expect import expect
from tritonsafe_plugins import adapted, later

plugin = Plugin(
    "super-gradients",
    [
        Replace(
            "super_gradients.training.dataloaders.dataloaders:get",
            "without a collate_fn, images with different numbers of boxes do not stack",
            later("super_gradients.loader:get"),
            expect(params="name dataset_params dataloader_params dataset", uses="DataLoader"),
        ),
        adapted(
            "super_gradients.training.losses.ppyolo_loss:TaskAlignedAssigner.forward",
            "super_gradients.assigner:FusedYoloNas",
            "scores predicted points levels labels boxes mask background",
        ),
    ],
)
