"""The rows of super-gradients."""

from tritonsafe import Plugin, Replace
from tritonsafe.experimental import reimplement
from tritonsafe.plugin import expect
from tritonsafe_plugins.common import padded_batch, rows
from tritonsafe_plugins.super_gradients import assigner, loader

plugin = Plugin(
    "super-gradients",
    [
        Replace(
            "super_gradients.training.dataloaders.dataloaders:get",
            reason="without a collate_fn, images with different numbers of boxes do not stack",
            replacement=loader.get,
            check=expect(params="name dataset_params dataloader_params dataset", uses="DataLoader"),
        ),
        reimplement(
            "super_gradients.training.losses.ppyolo_loss:TaskAlignedAssigner.forward",
            reason=rows.CROWDED,
            read=assigner.read,
            implementations=[assigner.assign_fused, assigner.assign_sparse],
            rescue=padded_batch.assign_by_image,
            rescues_by_image=True,
            recognizer=assigner.RECOGNIZER,
            examples=assigner.examples,
        ),
    ],
)
