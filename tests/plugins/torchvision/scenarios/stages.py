"""Masks in torchvision, and its empty targets."""

import torch
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection import roi_heads
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from plugins.common.scenarios.stages import both_ways, capped, filled, small_boxes

BOXES = small_boxes(800, 256)
MASKS = filled(BOXES, 256)


def case_resizing():
    transform = GeneralizedRCNNTransform(400, 1333, [0] * 3, [1] * 3)
    image, target = torch.rand(3, 256, 256), {"boxes": BOXES, "masks": MASKS}

    def resize():
        images, targets = transform([image], [target])
        return images.tensors, targets

    return both_ways(220, resize)


def case_projecting(masks=MASKS):
    matched = torch.randint(800, (128,))
    return both_ways(
        80, lambda: roi_heads.project_masks_on_boxes(masks, BOXES[matched] + 2, matched, 28)
    )


def case_projecting_floats():
    return case_projecting(MASKS.half())


def case_pasting():
    masks = torch.rand(400, 1, 28, 28)
    return both_ways(350, lambda: roi_heads.paste_masks_in_image(masks, BOXES[:400], (400, 400)))


def case_too_many_masks():
    transform = GeneralizedRCNNTransform(800, 1333, [0] * 3, [1] * 3)
    targets = [{"boxes": BOXES, "masks": MASKS, "image_id": torch.tensor([42])}]
    return capped(200, lambda: transform([torch.rand(3, 256, 256)], targets))


def _models():
    def backbone():
        layers = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8))
        layers.out_channels = 8
        return layers

    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    sizes = {"min_size": 64, "max_size": 64}
    few = {**sizes, "rpn_anchor_generator": anchors, "box_batch_size_per_image": 4}
    yield detection.MaskRCNN(backbone(), 2, **few)
    yield detection.KeypointRCNN(backbone(), 2, num_keypoints=2, **few)
    yield detection.RetinaNet(backbone(), 2, anchor_generator=anchors, **sizes)
    yield detection.ssd.SSD(
        backbone_for_ssd(backbone()), detection.anchor_utils.DefaultBoxGenerator([[2]]), (64, 64), 2
    )
    if hasattr(detection, "FCOS"):
        wide = backbone()
        wide.add_module("wider", torch.nn.Conv2d(8, 32, 1))
        wide.out_channels = 32
        yield detection.FCOS(wide, 2, anchor_generator=anchors, **sizes)


def backbone_for_ssd(backbone):
    backbone.out_channels = [backbone.out_channels]
    return backbone


def _losses(empty):
    """Of a batch with one empty image, and of one with nothing else."""
    boxes = torch.tensor([[4.0, 4, 30, 30]])
    keypoints = torch.tensor([[[10.0, 10, 1], [20, 20, 1]]])
    full = {
        "boxes": boxes,
        "labels": torch.tensor([1]),
        "masks": filled(boxes, 64),
        "keypoints": keypoints,
    }
    found = []
    for model in _models():
        for targets in ([full, empty(full)], [empty(full), empty(full)]):
            shapes = [x["boxes"].shape for x in targets]
            try:
                losses = model(list(torch.rand(2, 3, 64, 64)), targets)
            except (AssertionError, ValueError) as error:
                found.append(str(error))
                continue
            sum(losses.values()).backward()
            assert shapes == [x["boxes"].shape for x in targets], "the caller's targets changed"
            found.append({name: x.item() for name, x in losses.items()})
    return found


def case_no_rows():
    return _losses(lambda full: {key: x[:0] for key, x in full.items()})


def case_empty_lists():
    return _losses(lambda full: {key: torch.as_tensor([]) for key in full})


def case_odd_shapes_that_stock_takes():
    odd = {"keypoints": torch.zeros(17, 0, 3), "labels": torch.zeros(0).long()}
    return _losses(lambda full: {**{key: x[:0] for key, x in full.items()}, **odd})


def case_no_width():
    boxes = torch.tensor([[4.0, 4, 30, 30], [9, 9, 9, 20]])
    targets = [
        {
            "boxes": x,
            "labels": torch.ones(len(x)).long(),
            "masks": filled(x, 64),
            "image_id": torch.tensor(n),
        }
        for n, x in ((7, boxes[:1]), (42, boxes))
    ]
    return next(_models())(list(torch.rand(2, 3, 64, 64)), targets)


def case_blank_mask():
    masks = filled(torch.tensor([[1.0, 2, 5, 7], [0, 0, 0, 0], [3, 3, 4, 4]]), 8)
    return ops.masks_to_boxes(masks).tolist()
