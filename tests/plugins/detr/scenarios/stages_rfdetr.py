import torch
from rfdetr.models.postprocess import PostProcess

from plugins.common.scenarios.stages import both_ways


def case_4k():
    outputs = {
        "pred_logits": torch.randn(1, 30, 3),
        "pred_boxes": torch.rand(1, 30, 4),
        "pred_masks": torch.randn(1, 30, 108, 108),
    }
    return both_ways(480, lambda: PostProcess(24)(outputs, torch.tensor([[2160, 3840]])))
