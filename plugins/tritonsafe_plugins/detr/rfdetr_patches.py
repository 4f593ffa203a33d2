"""The rows of rfdetr."""

from importlib.machinery import PathFinder

from tritonsafe import Plugin
from tritonsafe.experimental import reimplement
from tritonsafe_plugins.common import batches, checks, rows, upsampling
from tritonsafe_plugins.common.detr.matcher import match_by_image
from tritonsafe_plugins.detr import diagonals, matcher, padded_costs, rfdetr_encoding, rfdetr_iou

_MATCHER = "rfdetr.models.matcher:HungarianMatcher"
#: From 1.9.2, this has the matcher's costs.
_PADDED = "_compute_compact_detection_cost_matrix"

_EVALUATION = [rfdetr_iou.PATCH, rfdetr_encoding.patch("rfdetr.evaluation.coco_eval")]

plugin = Plugin(
    "rfdetr",
    [
        # From 1.9 it works in chunks of its own.
        *(
            upsampling.patch(
                target, upsample="F.interpolate", threshold="masks_i > 0.0", bytes_per_pixel=5
            )
            for target in (
                "rfdetr.models.lwdetr:PostProcess.forward",
                "rfdetr.models.postprocess:PostProcess.forward",
                "rfdetr.models.postprocess:PostProcess._postprocess_masks",
            )
        ),
        matcher.patch(f"{_MATCHER}.forward", check=checks.class_lacks(_PADDED)),
        reimplement(
            f"{_MATCHER}.{_PADDED}",
            reason=rows.WHOLE_BATCH,
            read=padded_costs.PaddedCall.read,
            around=matcher.with_notes,
            implementations=[padded_costs.costs_in_blocks],
            rescue=match_by_image,
            recognizer=padded_costs.RECOGNIZER,
            examples=padded_costs.PaddedCall.examples,
        ),
        # From 1.9 it has no diagonals.
        diagonals.patch("rfdetr.models.lwdetr:SetCriterion.loss_labels"),
        diagonals.patch("rfdetr.models.lwdetr:SetCriterion.loss_boxes"),
        diagonals.patch("rfdetr.models.criterion:SetCriterion.loss_labels"),
        diagonals.patch("rfdetr.models.criterion:SetCriterion.loss_boxes"),
        rfdetr_encoding.patch("rfdetr.datasets.coco_eval"),  # until 1.6
        # That comes with `rfdetr[train]`. Without it, `status` would call the installation broken.
        *(_EVALUATION if PathFinder.find_spec("faster_coco_eval") else []),
    ],
    images=batches.in_targets,
    needs=[
        (f"{_MATCHER}.forward", f"{_MATCHER}.{_PADDED}"),
        ("PostProcess.forward", "PostProcess._postprocess_masks", f"{_MATCHER}.{_PADDED}"),
    ],
)
