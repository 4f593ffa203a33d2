"""The rows of torchvision."""

from __future__ import annotations

import dataclasses

from tritonsafe import Fuse, Plugin, Replace
from tritonsafe.experimental import reimplement
from tritonsafe.plugin import expect
from tritonsafe_plugins.common import batches, rows
from tritonsafe_plugins.common import matching as common_matching
from tritonsafe_plugins.torchvision import (
    bounding,
    empty,
    fcos,
    masks,
    matching,
    nms,
    pasting,
    projecting,
    resizing,
)

_HOME = "torchvision.models.detection"


def _matching(target: str, iou: str = "box_ops.box_iou") -> Fuse:
    return common_matching.patch(
        target,
        iou=iou,
        matcher="self.proposal_matcher",
        match=matching.match,
        example=matching.example,
        under_compile="trace",
    )


def _not_compiled(row: Replace) -> Replace:
    """`torch.compile` is given the stock code, so that its graph is not broken."""
    return dataclasses.replace(row, under_compile="stock")


_BOXES = [
    _matching(
        f"{_HOME}.rpn:RegionProposalNetwork.assign_targets_to_anchors", iou="self.box_similarity"
    ),
    _matching(f"{_HOME}.roi_heads:RoIHeads.assign_targets_to_proposals"),
    _matching(f"{_HOME}.retinanet:RetinaNet.compute_loss"),
    _matching(f"{_HOME}.ssd:SSD.forward"),
    reimplement(
        f"{_HOME}.fcos:FCOS.compute_loss",
        reason=rows.CROWDED,
        read=fcos.read,
        around=fcos.run,
        implementations=[fcos.compute_loss],
        rescue=fcos.compute_loss_by_points,
        recognizer=fcos.RECOGNIZER,
        examples=fcos.examples,
    ),
    common_matching.low_quality_patch(
        f"{_HOME}._utils:Matcher.set_low_quality_matches_",
        check=expect(
            params="self matches all_matches match_quality_matrix", only="max torch where"
        ),
    ),
    Replace(
        "torchvision.ops.boxes:_batched_nms_vanilla",
        reason="batched_nms fails on many boxes whose class ids are on another device",
        replacement=nms.for_each_class,
        check=expect(params="boxes scores idxs iou_threshold"),
    ),
]

_MASKS = [
    reimplement(
        f"{_HOME}.transform:_resize_image_and_masks",
        reason=rows.FLOAT_MASKS,
        read=resizing.read,
        around=resizing.run,
        implementations=[resizing.resize],
        rescue=masks.stock_in_pieces,
        recognizer=resizing.RECOGNIZER,
        examples=lambda function: [resizing.ResizingCall.example(function)],
    ),
    reimplement(
        f"{_HOME}.roi_heads:project_masks_on_boxes",
        reason=rows.FLOAT_MASKS,
        read=projecting.read,
        implementations=[projecting.project],
        rescue=masks.stock_in_pieces,
        recognizer=projecting.RECOGNIZER,
        examples=lambda function: [projecting.ProjectingCall.example(function)],
    ),
    reimplement(
        f"{_HOME}.roi_heads:paste_masks_in_image",
        reason="it holds every pasted mask twice",
        read=pasting.read,
        implementations=[pasting.paste],
        rescue=masks.stock_in_pieces,
        recognizer=pasting.RECOGNIZER,
        examples=lambda function: [pasting.PastingCall.example(function)],
    ),
]

_BOUNDING = reimplement(
    "torchvision.ops.boxes:masks_to_boxes",
    reason="it is slow on many masks, and before 0.26 it fails on a blank one",
    read=bounding.read,
    around=bounding.run,
    implementations=[bounding.bound],
    recognizer=bounding.RECOGNIZER,
    examples=lambda function: [bounding.BoundingCall.example(function)],
)

_MODELS = "generalized_rcnn:GeneralizedRCNN", "retinanet:RetinaNet", "fcos:FCOS", "ssd:SSD"

_EMPTY = [
    *(
        Replace(
            f"{_HOME}.{model}.forward",
            reason=rows.EMPTY_LIST,
            replacement=empty.forward,
            check=expect(params="self images targets"),
        )
        for model in _MODELS
    ),
    Replace(
        f"{_HOME}.roi_heads:fastrcnn_loss",
        reason="it gives NaN for a batch with no objects and no proposals",
        replacement=empty.box_losses,
        check=expect(params="class_logits box_regression labels regression_targets"),
    ),
]

_COUNTING = Replace(
    f"{_HOME}.transform:GeneralizedRCNNTransform.forward",
    reason=rows.ONLY_COUNTS,
    replacement=matching.count,
    check=expect(params="self images targets"),
)

plugin = Plugin(
    "torchvision",
    [*_BOXES, *map(_not_compiled, [*_MASKS, _BOUNDING]), *_EMPTY, _COUNTING],
    images=batches.in_targets,
    needs=rows.needs_all([*_BOXES, *_MASKS], but=[("FCOS.compute_loss", None)]),
)
