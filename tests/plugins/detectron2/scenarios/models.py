import sys
from unittest import mock

import detectron2
import torch
import torch.fx
from detectron2.config import get_cfg
from detectron2.layers import ShapeSpec, nonzero_tuple
from detectron2.modeling import build_model
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, Instances, RotatedBoxes, pairwise_iou
from detectron2.utils.events import EventStorage

from plugins.common.scenarios import on_a_gpu
from plugins.common.scenarios.helpers import attempt, boxes_of, digest, hard_scenes, train
from support import matching, memory

SIDE = 128

SMALL = {
    "DEVICE": "cpu",
    "BACKBONE.NAME": "build_resnet_fpn_backbone",
    "BACKBONE.FREEZE_AT": 0,
    "RESNETS.NORM": "BN",
    "RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
    "RESNETS.STEM_OUT_CHANNELS": 8,
    "RESNETS.RES2_OUT_CHANNELS": 8,
    "RESNETS.WIDTH_PER_GROUP": 2,
    "FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
    "FPN.OUT_CHANNELS": 8,
    "ANCHOR_GENERATOR.SIZES": [[16], [32]],
    "RPN.IN_FEATURES": ["p2", "p3"],
    "RPN.NMS_THRESH": 0.99,
    "ROI_HEADS.NAME": "StandardROIHeads",
    "ROI_HEADS.IN_FEATURES": ["p2", "p3"],
    "ROI_HEADS.NUM_CLASSES": 3,
    "ROI_HEADS.BATCH_SIZE_PER_IMAGE": 2000,
    "ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "ROI_BOX_HEAD.NUM_FC": 1,
    "ROI_BOX_HEAD.FC_DIM": 8,
    "ROI_BOX_HEAD.POOLER_RESOLUTION": 2,
}


def build(changes=()):
    cfg = get_cfg()
    for key, value in {**SMALL, **dict(changes)}.items():
        cfg.merge_from_list([f"MODEL.{key}", value])
    return build_model(cfg)


def instances(boxes, side=SIDE):
    return Instances((side, side), gt_boxes=boxes, gt_classes=torch.arange(len(boxes)) % 3)


def rotated(corners):
    angles = torch.arange(len(corners))[:, None] % 7 * 10.0
    low, high = corners.split(2, 1)
    return RotatedBoxes(torch.cat([(low + high) / 2, high - low, angles], 1))


def trained(model, kind=Boxes, steps=3, most=125):
    def losses(step):
        boxes = [kind(boxes_of(count, SIDE, step)) for count in (most, (0, 3, 130)[step])]
        with EventStorage():
            return model(
                [{"image": torch.rand(3, SIDE, SIDE), "instances": instances(b)} for b in boxes]
            )

    return train(model, losses, steps)


def case_faster_rcnn():
    return trained(build())


def case_crowded_batch():
    return trained(build(), most=1000)


def case_c4_anchors():
    generator = DefaultAnchorGenerator(get_cfg(), [ShapeSpec(stride=16)])
    return generator([torch.empty(800 // 16, 1344 // 16)])[0].tensor


def case_cascade_rcnn():
    return trained(
        build({"ROI_HEADS.NAME": "CascadeROIHeads", "ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True})
    )


def case_retinanet():
    changes = {"META_ARCHITECTURE": "RetinaNet", "RETINANET.IN_FEATURES": ["p2", "p3"]}
    return trained(build({**changes, "RETINANET.NUM_CLASSES": 3}))


ROTATED = {
    "PROPOSAL_GENERATOR.NAME": "RRPN",
    "ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
    "ANCHOR_GENERATOR.ANGLES": [[0]],
    "RPN.BBOX_REG_WEIGHTS": (1, 1, 1, 1, 1),
    "RPN.PRE_NMS_TOPK_TRAIN": 150,  # rotated NMS is slow
    "ROI_HEADS.NAME": "RROIHeads",
    "ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
    "ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (10, 10, 5, 5, 1),
}


def case_rotated():
    return trained(build(ROTATED), rotated, steps=2)


def label(network, boxes, anchors):
    labels, matched = network.label_and_sample_anchors([Boxes(anchors)], [instances(Boxes(boxes))])
    return labels[0], matched[0]


def unsampled_rpn():
    network = build().proposal_generator
    network._subsample_labels = lambda labels: labels
    return network


def rpn_labels():
    network = unsampled_rpn()
    return lambda boxes, anchors: label(network, boxes, anchors)


globals().update(on_a_gpu.cases(rpn_labels))


def case_hard_input():
    network = unsampled_rpn()
    return {name: attempt(label, network, *scene) for name, scene in hard_scenes().items()}


def case_subclassed_matcher():
    class Shy(Matcher):
        def __call__(self, matrix):
            return super().__call__(matrix * 0.5)

    network = unsampled_rpn()
    network.anchor_matcher = Shy([0.3, 0.7], [0, -1, 1], True)
    return label(network, *hard_scenes()["plain"])


def case_script_and_trace():
    matrix = pairwise_iou(*map(Boxes, hard_scenes()["plain"]))
    matcher = torch.jit.script(Matcher)([0.3, 0.7], [0, -1, 1], True)

    @torch.jit.script
    def scripted(matrix):
        return Matcher([0.3, 0.7], [0, -1, 1], True)(matrix)

    traced = torch.jit.trace(nonzero_tuple, matrix > 0.5)
    return (
        matcher(matrix),
        scripted(matrix),
        torch.jit.script(nonzero_tuple)(matrix > 0.5),
        traced(matrix > 0.2),
        torch.fx.symbolic_trace(nonzero_tuple).code,
    )


def case_script_whole_model():
    # The package's own __init__ imports caffe2, which torch no longer has.
    sys.modules["detectron2.export"] = mock.Mock(__path__=[f"{detectron2.__path__[0]}/export"])
    from detectron2.export.torchscript import scripting_with_instances

    fields = {"proposal_boxes": Boxes, "pred_boxes": Boxes}
    fields.update(
        dict.fromkeys(["objectness_logits", "scores", "pred_classes", "pred_masks"], torch.Tensor)
    )
    model = scripting_with_instances(build().eval(), fields)
    with torch.no_grad():
        return model.inference([{"image": torch.rand(3, SIDE, SIDE)}], do_postprocess=False)[
            0
        ].scores


def case_crowded():
    """The reported crash, with the address space limited so that stock fails and is not killed."""
    network, anchors = unsampled_rpn(), matching.grid_anchors(1120, 1200, strides=(8,))
    boxes = matching.random_boxes(35_000, 1120)
    boxes = boxes[boxes[:, 1].argsort()]
    assert len(boxes) * len(anchors) == 35_000 * 63_000
    with memory.address_space_limit(8 * 2**30), memory.peak() as used:
        found = label(network, boxes, anchors)

    # Stock's own matcher, on pieces: only the best box so far and the ties need carrying over.
    best, owner, tied = torch.zeros(63_000), torch.zeros(63_000).long(), torch.zeros(63_000).char()
    for start in range(0, len(boxes), 100):
        some = boxes[start : start + 100]
        near = ((anchors[:, 3] > some[:, 1].min()) & (anchors[:, 1] < some[:, 3].max())).nonzero()
        band = slice(int(near.min()), int(near.max()) + 1)
        matrix = pairwise_iou(Boxes(some), Boxes(anchors[band]))
        network.anchor_matcher.set_low_quality_matches_(tied[band], matrix)
        value, row = matrix.max(0)
        owner[band] = torch.where(value > best[band], row + start, owner[band])
        best[band] = torch.max(best[band], value)
    labels = torch.where(tied == 1, 1, Matcher([0.3, 0.7], [0, -1, 1])(best[None])[1])
    return used.bytes, digest(found), digest([labels, boxes[owner]])


def with_int_max(function):
    """As on a GPU with an older torch: no CPU build has this limit."""
    stock = torch.Tensor.nonzero

    def limited(x, **kwargs):
        if x.numel() >= 2**31 - 1:
            raise RuntimeError(
                "nonzero is not supported for tensors with more than INT_MAX elements"
            )
        return stock(x, **kwargs)

    refusing = mock.patch(
        "tritonsafe._dispatch.limits.refuses_to_search", lambda x: x.numel() >= 2**31 - 1
    )
    method, alone = (mock.patch.object(x, "nonzero", limited) for x in (torch.Tensor, torch))
    with method, alone, refusing:
        return function()


def case_ready_matrix():
    matrix = (
        torch.tensor([0.1, 0.2, 0.0])
        .repeat_interleave(torch.tensor([2**16, 2, 5]))
        .expand(2**15, -1)
    )
    return (
        with_int_max(lambda: Matcher([0.3, 0.7], [0, -1, 1], True)(matrix))[1]
        .nonzero()[:, 0]
        .tolist()
    )


def case_nonzero_tuple():
    mask = torch.zeros(2**15 + 1, 2**16, dtype=torch.bool)
    mask[-1, -1] = True
    return [found.tolist() for found in with_int_max(lambda: nonzero_tuple(mask))]
