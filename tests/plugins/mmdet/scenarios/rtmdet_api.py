"""A narrow RTMDet-Ins, and its mask loss on chosen numbers of positives."""

import os
from types import SimpleNamespace

import torch

from plugins.mmdet.scenarios import api


def model(**head):
    path = os.path.join(api.CONFIGS, "rtmdet", "rtmdet-ins_l_8xb32-300e_coco.py")
    config = api.Config.fromfile(path).model
    plain = {"type": "BN"}
    config.backbone.update(deepen_factor=0.1, widen_factor=1 / 16, norm_cfg=plain)
    config.neck.update(in_channels=[16, 32, 64], out_channels=16, num_csp_blocks=1, norm_cfg=plain)
    config.bbox_head.update(in_channels=16, feat_channels=16, norm_cfg=plain, **head)
    return api.build_detector(config).train()


def mask_loss(head, counts, side, objects=20, anchors=1500):
    """The loss as a function of mask features and kernels, and those two."""
    chance = torch.Generator().manual_seed(0)

    def rand(*shape):
        return torch.rand(shape, generator=chance)

    samples, truth = [], []
    for count in counts:
        chosen = rand(anchors).argsort()[:count]
        priors = torch.cat([rand(count, 2) * side * 8, torch.full((count, 2), 8.0)], 1)
        samples.append(
            SimpleNamespace(
                pos_priors=priors, pos_inds=chosen, pos_assigned_gt_inds=chosen % objects
            )
        )
        coarse = rand(objects * bool(count), side, side) < 0.3
        truth.append(api.InstanceData(masks=coarse.repeat_interleave(8, 1).repeat_interleave(8, 2)))
    inputs = rand(len(counts), 8, side, side), rand(len(counts), anchors, head.num_gen_params)
    inputs = [(x - 0.5).requires_grad_() for x in inputs]
    return lambda *given: head.loss_mask_by_feat(*given, samples, truth), inputs
