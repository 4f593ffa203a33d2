import torch
from mmdet.core import MaxIoUAssigner
from mmrotate.core import ConvexAssigner, multiclass_nms_rotated

from plugins.common.scenarios.helpers import boxes_of, hard_scenes


def rotated(corners):
    low, high = corners.split(2, 1)
    return torch.cat([(low + high) / 2, high - low, torch.arange(len(low))[:, None] % 5 / 9], 1)


def case_max_iou():
    boxes, anchors = map(rotated, hard_scenes()["far away box"])
    assigner = MaxIoUAssigner(
        0.5, 0.4, ignore_iof_thr=0.5, iou_calculator={"type": "RBboxOverlaps2D"}
    )
    result = assigner.assign(anchors, boxes, boxes[:2] * 1.5, torch.arange(len(boxes)))
    return result.gt_inds, result.max_overlaps, result.labels


def convex(move):
    steps = torch.arange(0.0, 64, 8)
    points = torch.cat([torch.cartesian_prod(steps, steps), torch.full((64, 1), 8.0)], 1)
    quadrilaterals = boxes_of(4, 64)[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    result = ConvexAssigner(pos_num=2).assign(
        move(points), move(quadrilaterals), None, move(torch.arange(4))
    )
    return result.gt_inds.cpu(), result.labels.cpu()


class Nms:
    iou_thr = 0.1


def nms(move, rows=3):
    boxes, scores = rotated(boxes_of(rows * 2, 999)).view(rows, 10), torch.zeros(rows, 3)
    return [x.cpu() for x in multiclass_nms_rotated(move(boxes), move(scores), 0.05, Nms)]


def elsewhere(x):
    from support.second_device import move

    return move(x)


def case_convex_on_the_cpu():
    return convex(lambda x: x)


def case_convex_on_another_device():
    return convex(elsewhere)


def case_nms_on_the_cpu():
    return nms(lambda x: x)


def case_nms_on_another_device():
    return nms(elsewhere)


def case_nms_of_nothing():
    return nms(lambda x: x, rows=0)
