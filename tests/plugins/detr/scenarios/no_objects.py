"""Each of transformers' detectors that can be trained, narrow and with random weights."""

from functools import partial

import torch
import transformers

from plugins.common.scenarios import no_objects
from plugins.common.scenarios.no_objects import BOXES, SIDE
from plugins.detr.scenarios import of_transformers

#: "[CLS] a . b . [SEP]", in BERT's vocabulary.
_PROMPT = torch.tensor([[101, 1037, 1012, 1038, 1012, 102]] * 2)
_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": SIDE}
_LAYERS = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 30}


def _swin(first=1):
    stages = [f"stage{x}" for x in range(first, 5)]
    return transformers.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_features=stages
    )


def _settings(family):
    if family == "Yolos":
        return {**_VIT, "image_size": (SIDE, SIDE)}
    if family.startswith("Eomt"):
        return {**_VIT, "num_blocks": 1, "num_queries": 30, "train_num_points": 64}
    if family == "RfDetr":
        backbone = transformers.RfDetrDinov2Config(
            **_VIT, patch_size=16, num_windows=1, out_indices=[2]
        )
        return {"backbone_config": backbone, "d_model": 32, "num_queries": 30, "group_detr": 2}
    if family.endswith("GroundingDino"):
        text = {"model_type": "bert", "hidden_size": 24, "num_hidden_layers": 1}
        return {**_LAYERS, "backbone_config": _swin(2), "text_config": text, "auxiliary_loss": True}
    if family == "MaskFormer":
        decoder = transformers.DetrConfig(**_LAYERS, backbone_config=_swin())
        return {"backbone_config": _swin(), "decoder_config": decoder}
    if family.endswith("Former"):
        text = {"is_training": True, "text_encoder_num_layers": 1, "text_encoder_vocab_size": 9}
        return {**_LAYERS, **text, "backbone_config": _swin(), "train_num_points": 64}
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[1, 2, 3, 4]
    )
    return {**_LAYERS, "backbone_config": backbone, "auxiliary_loss": True}


def build(name):
    family, _, task = name.rpartition("For")
    if task == "ObjectDetection" and family in of_transformers.MODELS:
        return of_transformers.model(family)
    config = getattr(transformers, f"{family}Config")(num_labels=2, **_settings(family))
    torch.manual_seed(0)
    return getattr(transformers, name)(config)


def _target(count):
    low, high = (BOXES[:count] / SIDE).split(2, 1)
    return {
        "class_labels": torch.arange(count),
        "boxes": torch.cat([(low + high) / 2, high - low], 1),
        "masks": no_objects.masks_of(BOXES[:count]).float(),
    }


def outputs(model, counts):
    name, targets = type(model).__name__, [_target(count) for count in counts]
    inputs = {"pixel_values": torch.rand(len(counts), 3, SIDE, SIDE)}
    if name.startswith(("Mask", "OneFormer", "Eomt")):
        inputs["mask_labels"] = [x["masks"] for x in targets]
        inputs["class_labels"] = [x["class_labels"] for x in targets]
    else:
        inputs["labels"] = targets
    if "GroundingDino" in name:
        inputs["input_ids"] = _PROMPT
    if name.startswith("OneFormer"):
        inputs["task_inputs"] = torch.ones(2, 77)
        inputs["text_inputs"] = torch.randint(9, (2, 14, 77))
    return model(**inputs)


def losses(model, counts):
    return {"loss": outputs(model, counts).loss.sum()}


_PROCESSORS = {"Detr": ("DabDetr", "TableTransformer"), "RTDetr": ("RTDetrV2", "DFine", "Deimv2")}
_PROCESSORS.update(
    DeformableDetr=("LwDetr",), GroundingDino=("MMGroundingDino",), Eomt=("EomtDinov3",)
)


def detections(model, threshold):
    """As `Trainer` evaluates, with labels. Returns how many objects each image then has."""
    with torch.no_grad():
        found = outputs(model.eval(), (0, 0))
    if not found.loss.isfinite().all():
        raise FloatingPointError("not finite: loss")
    family, _, task = type(model).__name__.rpartition("For")
    family = next((name for name, users in _PROCESSORS.items() if family in users), family)
    processor = getattr(transformers, f"{family}ImageProcessor")()
    if family == "OneFormer":
        processor.class_info_file = ""  # names a data set, whose classes it would renumber
    if task == "ObjectDetection":
        process = processor.post_process_object_detection
    else:
        process = processor.post_process_instance_segmentation
    images = process(found, threshold=threshold, target_sizes=[(SIDE, SIDE)] * 2)
    return [{"found": len(x.get("scores", x.get("segments_info")))} for x in images]


def run(name):
    model = build(name)
    found = no_objects.steps(model, partial(losses, model))
    found["detections"] = no_objects.outcome(detections, model, 0.0)
    found["no detections"] = no_objects.outcome(detections, model, 2.0)
    return found


_DETECTORS = "Yolos", "TableTransformer", "GroundingDino", "MMGroundingDino", "RfDetr"
_MODELS = [
    *(f"{family}ForObjectDetection" for family in (*of_transformers.MODELS, *_DETECTORS)),
    *(f"{family}ForSegmentation" for family in ("Detr", "ConditionalDetr")),
    *(f"{family}ForInstanceSegmentation" for family in ("RfDetr", "MaskFormer")),
    *(f"{x}ForUniversalSegmentation" for x in ("Mask2Former", "OneFormer", "Eomt", "EomtDinov3")),
]
globals().update({f"case_{name}": partial(run, name) for name in _MODELS})
