from unittest import mock

import torch

from launches import ones
from tritonsafe_kernels.dynamic_k import costs
from tritonsafe_kernels.dynamic_k import kernel as dynamic_k
from tritonsafe_kernels.fcos import kernel as fcos
from tritonsafe_kernels.task_aligned import fallback
from tritonsafe_kernels.task_aligned import kernel as task_aligned


def unwritten(call):
    """No kernel runs, so the counts that the launcher reads must say that there are pairs."""

    def launch(n):
        usual = mock.patch.object(dynamic_k, "_is_usual", lambda *_: True)
        free = mock.patch.object(costs, "cost", lambda *arguments: arguments[-2])
        with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_ones), usual, free:
            call(n, n % 3 + 1, n * 9 + 11)

    return launch


def padded(columns=4, dtype=torch.float32, **rules):
    def call(n, images, anchors):
        given = ones(images, anchors, n + 1, dtype=dtype), ones(images, anchors, columns)
        truth = ones(images, n).long(), ones(images, n).bool(), ones(images, n, columns)
        rotated = (ones(images, n, 4, 2), lambda x, _: x[:, 0]) if columns == 5 else ()
        batch = fallback.Batch(*given, ones(anchors, 2), *truth, *rotated)
        task_aligned.assign(batch, fallback.Rules(n % 9 + 1, 1, 6, 1e-9, **rules))

    return unwritten(call)


def listed(is_soft):
    def call(n, images, anchors):
        truth = ones(n).long(), ones(n).long(), ones(n, 4), ones(n, 2), ones(n)
        cells = ones(images, anchors).bool(), ones(images, anchors), ones(images, anchors, 4)
        batch = costs.Batch(*truth, ones(anchors, 4), *cells, ones(images, anchors, n + 1))
        dynamic_k.assign(batch, costs.Rules(is_soft, n % 9 + 1, 3, 1e-7), 2**28)

    return unwritten(call)


def one_image(is_mmdet):
    return lambda n: fcos.match(ones(n, 4), ones(n * 9, 2), ones(n * 9, 3), is_mmdet)


LAUNCHES = {
    "fused CIoU": padded(dtype=torch.float16, is_complete=True),
    "fused all pairs": padded(compares_all_pairs=True, least_metric=0.1, divides_first=True),
    "fused rotated": padded(5),
    "fused soft labels": listed(True),
    "fused SimOTA": listed(False),
    "fused mmdet FCOS": one_image(True),
    "fused torchvision FCOS": one_image(False),
}

KERNELS_PER_CALL = dict(zip(LAUNCHES, (5, 5, 5, 10, 10, 1, 1)))
