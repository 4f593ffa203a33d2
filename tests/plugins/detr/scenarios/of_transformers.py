"""transformers' DETRs, narrow and with random weights."""

import importlib
import itertools
from functools import partial
from unittest import mock

import torch
import transformers

from plugins.common.scenarios.stages import both_ways
from plugins.detr.scenarios import batches as made
from support import gpu_costs, simulated_gpu

_MATCHERS = {
    "for_object_detection": "",
    "deformable_detr": "DeformableDetr",
    "rt_detr": "RTDetr",
    "lw_detr": "LwDetr",
}


def matcher(name, **settings):
    """With the arguments that it takes after the targets."""
    module = importlib.import_module(f"transformers.loss.loss_{name}")
    kind = getattr(module, f"{_MATCHERS[name]}HungarianMatcher")
    if name == "rt_detr":
        return kind(transformers.RTDetrConfig(**settings)), ()
    return kind(class_cost=1.3, bbox_cost=5, giou_cost=2), (3,) * (name == "lw_detr")


def _matched(dtype=torch.float32):
    """LW-DETR's is left out under autocast, where it has no fast tier."""
    kinds = [x for x in _MATCHERS if x != "lw_detr" or (dtype == torch.float32 and has("LwDetr"))]
    others = {"use_focal_loss": False}, {"matcher_alpha": 0.4, "matcher_bbox_cost": 0.7}
    found = []
    for one, rest in (*map(matcher, kinds), *(matcher("rt_detr", **x) for x in others)):
        each = made.batches("class_labels", dtype)
        found.append(
            made.solved(one, (({"logits": a, "pred_boxes": b}, c, *rest) for a, b, c in each))
        )
    return found


def case_matchers():
    return _matched()


def case_matchers_under_autocast():
    with made.autocast() as dtype:
        return _matched(dtype)


def case_box_losses():
    """Predictions of each dtype. Some equal their boxes, and some share an edge with them."""
    kind = importlib.import_module("transformers.loss.loss_for_object_detection").ImageLoss
    criterion, found = kind(None, made.CLASSES, 0.1, []), []
    for count, dtype in itertools.product((65, 300), (torch.float32, torch.bfloat16, torch.half)):
        (target,) = made.targets([count])
        predicted = (target["boxes"] * (0.9 + torch.rand(count, 4) / 5)).to(dtype)
        target["boxes"][::5], target["boxes"][1::5, ::2] = predicted[::5], predicted[1::5, ::2]
        outputs, indices = {"pred_boxes": predicted.requires_grad_()[None]}, [torch.arange(count)]
        loss = criterion.loss_boxes(outputs, [target], [indices * 2], count)["loss_giou"]
        found.append((loss.detach(), torch.autograd.grad(loss, predicted)[0] + 0))
    return found


def case_grounding_dino():
    """Its class costs come from a map of words for each image."""
    home = importlib.import_module("transformers.loss.loss_grounding_dino")
    targets = made.targets([3, 900, 0, 5, 7, 2, 2, 2], "class_labels")
    outputs = {"logits": torch.randn(8, 400, 16), "pred_boxes": made.boxes(8, 400)}
    outputs["label_maps"] = tuple(
        torch.rand(8, made.CLASSES, 16).round().index_fill(2, torch.tensor(0), 1)
    )
    match = partial(home.GroundingDinoHungarianMatcher(2, 5, 2), outputs, targets)
    return both_ways(70, lambda: [torch.stack(x).tolist() for x in match()])


def case_compiled():
    network = model("RTDetr")
    return made.step(network, partial(loss, torch.compile(network, backend="eager"), [40, 0, 55]))


def has(name):
    return hasattr(transformers, f"{name}Config")


def model(name, **settings):
    resnet = partial(
        transformers.ResNetConfig, embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4
    )
    options = {"num_labels": made.CLASSES, "d_model": 32, "num_queries": 30, "decoder_layers": 2}
    options.update(decoder_ffn_dim=64, auxiliary_loss=True)
    if name == "LwDetr":
        options["backbone_config"] = transformers.LwDetrViTConfig(
            hidden_size=16, num_hidden_layers=1, num_attention_heads=2, out_indices=[1],
            window_block_indices=[], image_size=128, num_windows=1,
        )  # fmt: skip
        options.update(projector_scale_factors=[1.0], group_detr=3, decoder_cross_attention_heads=4)
    elif "Detr" in name:
        options.update(encoder_layers=1, encoder_ffn_dim=32, backbone=None)
        options.update(use_timm_backbone=False, use_pretrained_backbone=False)
        options["backbone_config"] = resnet(out_indices=[4])
    else:
        options.update(encoder_in_channels=[8] * 3, encoder_hidden_dim=32, encoder_ffn_dim=32)
        options.update(decoder_in_channels=[32] * 3)
    if "encoder_in_channels" in options or name.startswith("RTDetr"):
        options = {k: v for k, v in options.items() if not k.startswith(("use_", "backbone"))}
        options.update(encoder_in_channels=[8] * 3, encoder_hidden_dim=32)
        options.update(decoder_in_channels=[32] * 3, backbone_config=resnet(out_indices=[2, 3, 4]))
    config = getattr(transformers, f"{name}Config")(**{**options, **settings})
    torch.manual_seed(0)
    return getattr(transformers, f"{name}ForObjectDetection")(config).train()


def loss(network, counts):
    labels = made.targets(counts, "class_labels")
    return network(pixel_values=torch.rand(len(counts), 3, 128, 128), labels=labels).loss


MODELS = (
    *("Detr", "DeformableDetr", "ConditionalDetr", "DabDetr"),
    *("RTDetr", "RTDetrV2", "DFine", "Deimv2", "LwDetr"),
)


def case_steps():
    networks = {name: model(name) for name in filter(has, MODELS)}
    counts = [40, 0, 25, 31, 28]
    return {name: made.step(x, partial(loss, x, counts)) for name, x in networks.items()}


def case_memory_taken_between_steps():
    """The same crowded batch twice. Before the second step, another process takes most of the GPU."""
    network, losses = model("RTDetr", attn_implementation="eager").cuda(), []
    for available in (12e9, 150e6):
        simulated_gpu.started.memory.usage(0).available = available
        with mock.patch("time.monotonic", lambda: 0.0):  # however slow the simulation is
            losses.append(made.step(network, partial(loss, network, [3, 600]))[0])
    return losses


def case_costs():
    """Launches and host syncs of RT-DETR's matcher and box loss, for 8 images of up to 150 boxes."""
    criterion = importlib.import_module("transformers.loss.loss_rt_detr").RTDetrLoss
    criterion, targets = (
        criterion(transformers.RTDetrConfig()),
        made.targets([150, 0, 7, 40] * 2, "class_labels"),
    )
    outputs = {"logits": torch.randn(8, 300, made.CLASSES), "pred_boxes": made.boxes(8, 300)}
    indices, found = criterion.matcher(outputs, targets), []
    for call in (criterion.matcher, partial(criterion.loss_boxes, indices=indices, num_boxes=1)):
        call(outputs, targets)  # the probes, and the kernel's first use
        with gpu_costs.counting() as costs:
            call(outputs, targets)
        # What counts as uploads here are the solver's results, which stay on the host.
        found.append((costs.launches - costs.uploads, costs.syncs))
    return found
