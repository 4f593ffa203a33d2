"""Two gloo ranks of mmdet 3's Grid R-CNN, whose grid head is skipped by a batch with no objects.

Rank 1 has none in the first step and the third, and neither in the fourth.
"""

import datetime
import os
import sys

import torch
import torch.distributed as dist
from mmengine.model import MMDistributedDataParallel
from mmengine.optim import OptimWrapper

from plugins.common.scenarios.helpers import digest
from plugins.mmdet.scenarios import api

SIDE = 64


def network():
    config = api.Config.fromfile(
        f"{api.CONFIGS}/grid_rcnn/grid-rcnn_r50_fpn_gn-head_2x_coco.py"
    ).model
    config.backbone.update(depth=18, base_channels=8, stem_channels=8, init_cfg=None)
    config.neck.update(in_channels=[8, 16, 32, 64], out_channels=8)
    config.rpn_head.update(in_channels=8, feat_channels=8)
    head = config.roi_head
    head.bbox_roi_extractor.out_channels = head.grid_roi_extractor.out_channels = 8
    head.bbox_head.update(in_channels=8, fc_out_channels=8)
    head.grid_head.update(in_channels=8, num_convs=1, point_feat_channels=4)
    config.train_cfg.rcnn.sampler.num = 8
    return api.build_detector(config).train()


def batch(count):
    sample = api.DetDataSample(metainfo={"img_shape": (SIDE, SIDE)})
    boxes = torch.tensor([[8.0, 8, 40, 40]]).repeat(count, 1)
    sample.gt_instances = api.InstanceData(bboxes=boxes, labels=torch.zeros(count).long())
    return {"inputs": [torch.rand(3, SIDE, SIDE) * 255], "data_samples": [sample]}


def train(rank):
    wait = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{os.path.abspath('ranks')}", wait, 2, rank)
    torch.manual_seed(0)
    model = MMDistributedDataParallel(network(), find_unused_parameters=sys.argv[1] == "unused")
    optimiser = OptimWrapper(torch.optim.AdamW(model.parameters(), 1e-4))
    torch.manual_seed(rank)
    for step in range(5):
        model.train_step(batch(0 if step == 3 or (rank and step in (0, 2)) else 1), optimiser)
    os.write(1, f"weights {digest(model.parameters())}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
