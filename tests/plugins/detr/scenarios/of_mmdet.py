"""mmdet's DINO, from its own config, with a narrow backbone and random weights."""

import os
from functools import partial

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy

from plugins.common.scenarios.stages import both_ways
from plugins.detr.scenarios import batches as made
from plugins.mmdet.scenarios import api


def model(full=False):
    config = api.Config.fromfile(
        os.path.join(api.CONFIGS, "dino", "dino-4scale_r50_8xb2-12e_coco.py")
    ).model
    config.backbone.update(init_cfg=None)
    if not full:
        config.backbone.update(depth=18, base_channels=8, stem_channels=8)
        config.neck.in_channels, config.num_queries = [16, 32, 64], 30
        config.encoder.num_layers, config.decoder.num_layers = 1, 2
        config.decoder.layer_cfg.ffn_cfg.feedforward_channels = 64
    torch.manual_seed(0)
    network = api.build_detector(config)
    network.init_weights()
    return network.train()


def loss(network, counts, side=128, spoil=None):
    samples = []
    for number, target in enumerate(made.targets(counts)):
        meta = dict.fromkeys(("img_shape", "batch_input_shape"), (side, side))
        sample = api.DetDataSample(metainfo={**meta, "img_path": f"{number}.png"})
        corners = bbox_cxcywh_to_xyxy(target["boxes"]) * side
        sample.gt_instances = api.InstanceData(bboxes=corners, labels=target["labels"])
        samples.append(sample)
    images = torch.rand(len(counts), 3, side, side)
    if spoil:
        spoil(images, samples)
    return sum(network(images, samples, mode="loss").values())


def case_crowd():
    network = model()
    made.step(network, partial(loss, network, [3, 7]))
    run = partial(made.step, network, partial(loss, network, made.CROWD))
    return both_ways(made.cap(330, 1900), run)


def case_two_heads_too_large():
    network = model()
    made.step(network, partial(loss, network, [3, 7]))
    step = partial(made.step, network, partial(loss, network, [3, 1500]))
    return made.with_and_without_a_cap(560, step, network.decoder.layers[0].self_attn)


def case_nan_label():
    loss(
        model(), [3, 7], spoil=lambda _, samples: samples[1].gt_instances.bboxes[4].fill_(torch.nan)
    )


def case_nan_pixel():
    loss(model(), [3, 7], spoil=lambda images, _: images[1, 0, 0].fill_(torch.nan))
