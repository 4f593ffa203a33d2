import torch

from launches import ones
from tritonsafe_kernels.match.rules import RULES, Options


def matching(rules, low_quality, ignores=False, over="union"):
    def launch(n):
        ignore = ones(n * 9, dtype=torch.bool) if ignores else None
        options = Options(
            RULES[rules], (0.3, 0.7), (0, -1, 1), low_quality, 0.0, ignore, over, None
        )
        # Imported late, because it looks at whether the GPU is AMD's.
        from tritonsafe_kernels.match import kernel as match

        match.match(ones(n, 4), ones(n * 9, 4), options)

    return launch


KERNELS_PER_CALL = 2

LAUNCHES = {
    "match detectron2": matching("detectron2", "ties"),
    "match torchvision": matching("torchvision", None),
    "match ssd": matching("torchvision", "first"),
    "match mmdet": matching("mmdet", "ties", ignores=True),
    "match mmdet iof": matching("mmdet", None, over="anchor"),
    "match maskrcnn_benchmark": matching("maskrcnn_benchmark", "ties"),
}
