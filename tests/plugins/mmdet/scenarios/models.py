import collections.abc
import itertools

import torch
from mmdet.models.roi_heads import bbox_heads

from plugins.common.scenarios import on_a_gpu
from plugins.common.scenarios.helpers import attempt, boxes_of, hard_scenes, train
from plugins.mmdet.scenarios import api
from support import matching

SIDE = 128
MaxIoU = api.assigners.MaxIoUAssigner


def trained(model, counts=(70, 0)):
    def losses(step):
        return api.losses(
            model, torch.rand(2, 3, SIDE, SIDE), [boxes_of(n, SIDE, step) for n in counts]
        )

    return train(model, losses, steps=2)


def case_faster_rcnn():
    return trained(api.detector("faster_rcnn", "faster-rcnn_r50_fpn_1x_coco.py"), (230, 0))


def case_crowded_batch():
    return trained(api.detector("faster_rcnn", "faster-rcnn_r50_fpn_1x_coco.py"), (1000, 3))


def case_retinanet():
    return trained(api.detector("retinanet", "retinanet_r50_fpn_1x_coco.py"))


def case_reppoints():
    return trained(api.detector("reppoints", "reppoints-moment_r50_fpn_1x_coco.py"), (620, 3))


def point_rend():
    return api.detector(
        "point_rend",
        "point-rend_r50-caffe_fpn_ms-1x_coco.py".replace("ms-", "mstrain_" if api.IS_V2 else "ms-"),
    )


def case_point_rend():
    return trained(point_rend(), (62, 0))


def case_point_rend_of_nothing():
    model = point_rend()
    losses = api.losses(model, torch.rand(2, 3, SIDE, SIDE), [torch.zeros(0, 4)] * 2)
    backward_too(model.roi_head.point_head, [losses["loss_point"]])
    return losses["loss_point"].item(), trained(model, (0, 0))


def assign(assigner, boxes, anchors, regions=None):
    return api.assign(assigner, anchors, boxes, torch.arange(len(boxes)) * 3, regions)


def rpn_labels():
    assigner = MaxIoU(0.7, 0.3, 0.3)
    return lambda boxes, anchors: assign(assigner, boxes, anchors)


globals().update(on_a_gpu.cases(rpn_labels))


REGIONS = torch.tensor([[0.0, 0, 100, 60], [150, 150, 170, 170]])


def case_options():
    results, scenes = {}, hard_scenes()
    for negative, least, every, low_quality, wrt in itertools.product(
        [0.3, (0.1, 0.4), 0.8, 0], [0.0, 0.3, -1], [True, False], [True, False], [None, True, False]
    ):
        assigner = MaxIoU(
            0.5, negative, least, every, -1 if wrt is None else 0.5, wrt, low_quality, 10
        )
        results[negative, least, every, low_quality, wrt] = assign(
            assigner, *scenes["far away box"], REGIONS
        )
    return results


def case_hard_input():
    everywhere = torch.tensor([[-999.0, -999, 999, 999]])
    return {
        (name, every, number): assign(MaxIoU(0.5, 0.4, 0.0, every, 0.5), *scene, regions)
        for name, scene in hard_scenes().items()
        for every in (True, False)
        for number, regions in enumerate([None, REGIONS, everywhere])
    }


def case_kinds_of_boxes():
    boxes, anchors = hard_scenes()["plain"]
    assigner = MaxIoU(0.5, 0.4, ignore_iof_thr=0.5)
    half = MaxIoU(
        0.5,
        0.4,
        ignore_iof_thr=0.5,
        iou_calculator={"type": "BboxOverlaps2D", "scale": 512.0, "dtype": "fp16"},
    )
    results = [
        assign(assigner, boxes, torch.cat([anchors, anchors[:, :1]], 1), REGIONS),
        assign(assigner, boxes.double(), anchors, REGIONS),
        attempt(assign, assigner, boxes.half(), anchors.half()),
        attempt(assign, half, boxes, anchors, REGIONS),
        assign(assigner, boxes[:0], anchors),
    ]
    if api.IS_V2:
        return [*results, api.assign(assigner, anchors, boxes, None)]
    from mmdet.structures.bbox import HorizontalBoxes

    perturbing = MaxIoU(0.5, 0.4, perm_repeat_gt_cfg={"iou_thr": 0.97, "perm_range": 0.01})
    wrapped = [HorizontalBoxes(x) for x in (boxes, anchors, REGIONS)]
    return [*results, assign(assigner, *wrapped), assign(perturbing, boxes, anchors)]


def case_customised():
    class Halving(MaxIoU):
        def assign_wrt_overlaps(self, overlaps, gt_labels):
            return super().assign_wrt_overlaps(overlaps / 2, gt_labels)

    custom = MaxIoU(0.5, 0.4)
    custom.iou_calculator = lambda a, b: matching.matrix(a, b, "mmdet") ** 2
    boxes, anchors = hard_scenes()["plain"]
    return [assign(assigner, boxes, anchors) for assigner in (Halving(0.5, 0.4), custom)]


def case_gradient():
    boxes, anchors = hard_scenes()["plain"]
    overlaps = assign(MaxIoU(0.5, 0.4), boxes, anchors.requires_grad_())[2]
    return torch.autograd.grad(overlaps.square().sum(), anchors)


def points_assigned(move):
    steps = torch.arange(0.0, 64, 8)
    points = torch.cat(
        [torch.cartesian_prod(steps, steps), torch.tensor([[8.0], [16]]).repeat(32, 1)], 1
    )
    tensors = map(move, [points, boxes_of(5, 64), torch.arange(5)])
    _, indices, _, labels = api.assign(api.assigners.PointAssigner(pos_num=2), *tensors)
    return indices.cpu(), labels.cpu()


def case_points_on_the_cpu():
    return points_assigned(lambda x: x)


def case_points_on_another_device():
    from support.second_device import move

    return points_assigned(move)


def shapes(results):
    return [tuple(x.shape) for x in results]


def on_rows(function):
    """The shapes of the results for two rows, then for none."""
    return lambda: [shapes(function(rows)) for rows in (0, 2)]


def backward_too(head, results):
    sum(x.sum() for x in results).backward()
    assert all(
        weight.grad is not None and weight.grad.isfinite().all() for weight in head.parameters()
    )
    return results


@on_rows
def case_multiclass_nms(rows):
    nms = {"type": "nms", "iou_threshold": 0.5}
    return api.layers.multiclass_nms(
        boxes_of(rows * 3, 999).view(rows, 12), torch.eye(4)[:rows], 0.05, nms
    )


@on_rows
def case_fast_nms(rows):
    return api.layers.fast_nms(
        boxes_of(rows, 999), torch.eye(4)[:rows], torch.ones(rows, 32), 0.05, 0.5, 200
    )


@on_rows
def case_bucketing_coder(rows):
    return api.coder.BucketingBBoxCoder(14, 1.7).encode(
        boxes_of(rows, 99), boxes_of(rows, 99, seed=1)
    )


@on_rows
def case_double_head(rows):
    head = bbox_heads.DoubleConvFCBBoxHead(
        1, 1, conv_out_channels=8, fc_out_channels=8, in_channels=4, num_classes=3
    )
    return backward_too(head, head(*torch.rand(2, rows, 4, 7, 7)))


@on_rows
def case_sabl_head(rows):
    head = bbox_heads.SABLHead(num_classes=3)
    (classes, offsets), scores = head(torch.rand(rows, 256, 7, 7))[::-1]
    return backward_too(head, [classes, offsets, scores])


def case_lazy_labels():
    """How often the data set's list was read, and the boxes that an iterator still has."""
    if api.IS_V2:
        return 0, 3
    from mmdet.datasets import BaseDetDataset

    reads = []

    class Lazy(collections.abc.Sequence):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            reads.append(range(9)[index])
            return {"img_path": "a", "instances": []}

    def built(infos):
        kind = type("Own", (BaseDetDataset,), {"load_data_list": lambda _: infos})
        return kind(ann_file="", serialize_data=False)

    built(Lazy())
    once = built([{"img_path": "a", "instances": iter([{}] * 3)}])
    return len(reads), len(list(once.data_list[0]["instances"]))


def case_symbolic_trace():
    import torch.fx

    class Both(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = bbox_heads.SABLHead(num_classes=3)

        def forward(self, x, sides):
            head = self.head
            return head.cls_forward(x), head.reg_pred(sides, head.reg_offset_fcs, head.reg_cls_fcs)

    return torch.fx.symbolic_trace(Both()).code
