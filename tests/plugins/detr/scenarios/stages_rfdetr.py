import torch
from rfdetr.evaluation.matching import build_matching_data
from rfdetr.models.postprocess import PostProcess

from plugins.common.scenarios.stages import both_ways
from plugins.detr.scenarios.evaluation_rfdetr import *  # noqa: F403 - its cases share this process


def case_4k():
    outputs = {
        "pred_logits": torch.randn(1, 30, 3),
        "pred_boxes": torch.rand(1, 30, 4),
        "pred_masks": torch.randn(1, 30, 108, 108),
    }
    return both_ways(480, lambda: PostProcess(24)(outputs, torch.tensor([[2160, 3840]])))


def _squares(count, side, shift):
    """A grid of them. Two in every three are moved down."""
    masks, step = torch.zeros(count, side, side, dtype=torch.bool), side // 11
    for number, mask in enumerate(masks):
        top, left = number // 10 * step + shift * (number % 3), number % 10 * step
        mask[top : top + step // 2, left : left + step // 2] = True
    labels = torch.zeros(count, dtype=torch.int64)
    return {"masks": masks, "boxes": torch.zeros(count, 4), "labels": labels}


def case_matching():
    """Validation, with one large image beside a small one."""
    targets = [_squares(60, 750, 0), _squares(4, 300, 0)]
    scores = torch.linspace(1, 0.1, 100)
    found = [{**_squares(100, side, 8), "scores": scores} for side in (750, 300)]

    def match():
        result = build_matching_data(found, targets, iou_threshold=0.5, iou_type="segm")[0]
        assert 0 < result["matches"].sum() < result["total_gt"]
        return result["matches"]

    return both_ways(260, match)
