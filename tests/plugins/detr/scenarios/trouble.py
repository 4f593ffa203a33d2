"""transformers' DETRs on batches that do not fit, or that have NaN."""

from functools import partial

import torch
from transformers import RTDetrConfig
from transformers.loss.loss_rt_detr import RTDetrLoss

from plugins.common.scenarios.stages import both_ways
from plugins.detr.scenarios import batches as made
from plugins.detr.scenarios import of_transformers as api


def _both_ways(megabytes, network, counts, loss=api.loss):
    made.step(network, partial(loss, network, [3, 70]))  # the probes, and every import
    return both_ways(megabytes, partial(made.step, network, partial(loss, network, counts)))


def case_rt_detr():
    """With the attention of the releases before 5, and dropout in the rest of each layer."""
    network = api.model("RTDetr", attn_implementation="eager", dropout=0.1)
    return _both_ways(made.cap(150, 1500), network, made.CROWD)


def case_d_fine():
    network = api.model("DFine", attn_implementation="eager")
    return _both_ways(made.cap(150, 1500), network, made.CROWD)


def case_autocast():
    def loss(*args):
        with torch.autocast("cpu"):
            return api.loss(*args)

    return _both_ways(150, api.model("RTDetr", attn_implementation="eager"), [3, 600], loss)


def case_fused_attention():
    """What does not fit is the rest of the layers."""
    network = api.model("DFine", d_model=128, decoder_layers=6, decoder_attention_heads=2)
    return _both_ways(230, network, [3, 3, 3, 300])


def case_lw_detr():
    network = api.model("LwDetr", group_detr=13, num_queries=60, decoder_self_attention_heads=1)
    return _both_ways(150, network, [60] * 4)


def _spoilt(spoil, name="RTDetr", counts=(3, 7)):
    network, labels = api.model(name).eval(), made.targets(counts, "class_labels")
    images = torch.rand(len(counts), 3, 128, 128)
    with torch.no_grad():
        spoil(network, images, labels)
    network(pixel_values=images, labels=labels)


def case_nan_label():
    _spoilt(lambda _, __, labels: labels[1]["boxes"][4].fill_(torch.nan))


def case_negative_size():
    _spoilt(lambda _, __, labels: labels[1]["boxes"][4, 2].fill_(-0.25), "Detr")


def case_nan_pixel():
    """In an image that has no boxes, and so no costs of its own."""
    _spoilt(lambda _, images, __: images[1, 0, 0].fill_(torch.nan), "Detr", (3, 0))


def case_nan_weight():
    _spoilt(lambda network, *_: network.bbox_predictor.layers[0].bias.fill_(torch.nan), "Detr")


def case_nan_pair():
    """The denoising losses have no matcher before them."""
    targets, indices = made.targets([90]), [(torch.arange(90),) * 2]
    outputs = {"pred_boxes": made.boxes(1, 90).index_fill(1, torch.tensor(5), torch.nan)}
    RTDetrLoss(RTDetrConfig()).loss_boxes(outputs, targets, indices, 90)
