"""transformers, rfdetr, and the checkouts of DETR's family, which are known by their structure."""
# ruff: noqa: E501

from tritonsafe import Plugin, Replace
from tritonsafe._patches.expect import Sites, expect
from tritonsafe_plugins import FLOATS, IN_TARGETS, denoising, hungarian, later, paired, thresholded

_MODELS, _LOSS = "transformers.models", "transformers.loss.loss"

# fmt: off
_DETRS = [
    *(hungarian(f"{_LOSS}_{name}HungarianMatcher.forward") for name in ("for_object_detection:",
        "deformable_detr:DeformableDetr", "rt_detr:RTDetr", "lw_detr:LwDetr")),
    *(hungarian(f"{_LOSS}_{name}HungarianMatcher.forward", "detr.matcher:OwnCosts")
        for name in ("grounding_dino:GroundingDino", "rf_detr:RfDetr")),
    *(paired(f"{_LOSS}_{name}") for name in ("for_object_detection:ImageLoss.loss_boxes",
        "rt_detr:RTDetrLoss.loss_boxes", "rt_detr:RTDetrLoss.loss_labels_vfl",
        "d_fine:DFineLoss.loss_local", "deimv2:Deimv2Loss.loss_labels_mal",
        "lw_detr:LwDetrImageLoss.loss_boxes", "lw_detr:LwDetrImageLoss.loss_labels")),
    *(denoising(f"{_MODELS}.{model}.modeling_{model}:{name}Decoder.forward") for model, name in (
        ("rt_detr", "RTDetr"), ("rt_detr_v2", "RTDetrV2"), ("d_fine", "DFine"),
        ("deimv2", "Deimv2"))),
]
_PROCESSORS = [
    "sam.image_processing_sam:SamImageProcessor",
    "sam.image_processing_pil_sam:SamImageProcessorPil",
    "sam.image_processing_sam_fast:SamImageProcessorFast",
    "sam2.image_processing_sam2:Sam2ImageProcessor",
    "sam2.image_processing_sam2_fast:Sam2ImageProcessorFast",
    "sam2_video.video_processing_sam2_video:Sam2VideoVideoProcessor",
    "sam3.image_processing_sam3:Sam3ImageProcessor",
]
_INSTANCES = [
    f"{name.lower()}.image_processing_{module}:{name}ImageProcessor{kind}"
    for name in ("MaskFormer", "Mask2Former")
    for kind, module in (("", name.lower()), ("Pil", f"pil_{name.lower()}"),
        ("Fast", f"{name.lower()}_fast"))
]
_LOSSES = [
    f"{_MODELS}.{name.lower()}.modeling_{name.lower()}:{name}Loss"
    for name in ("MaskFormer", "Mask2Former", "OneFormer", "Eomt")
]
_PADS = expect(params="self masks_queries_logits mask_labels indices num_masks",
    uses="_pad_images_to_max_in_batch")
_PATCHES = [
    *(Replace(f"{_MODELS}.{processor}.post_process_masks", FLOATS,
        later("detr.transformers_masks:post_process"), later("common.checks:has_parameters", "masks original_sizes"))
        for processor in _PROCESSORS),
    *(Replace(f"{loss}.loss_masks", "it pads every image's masks to the fullest image's count",
        later("detr.transformers_masks:loss_masks"), _PADS) for loss in _LOSSES),
    *(Replace(f"{loss}.forward", "it refuses `torch.as_tensor([])` for no objects",
        later("detr.transformers_masks:forward"), later("common.checks:has_parameters", "mask_labels class_labels"))
        for loss in _LOSSES),
    *(thresholded(f"{_MODELS}.{name}.post_process_instance_segmentation",
        "torch.nn.functional.interpolate", 4, "pred_masks[j] == 1") for name in _INSTANCES),
    *_DETRS,
]
transformers = Plugin("transformers", _PATCHES, images=IN_TARGETS,
    needs=[(patch.target, None) for patch in _PATCHES])

# From 1.9 it works in chunks of its own.
_POST_PROCESSING = [
    "lwdetr:PostProcess.forward", "postprocess:PostProcess.forward",
    "postprocess:PostProcess._postprocess_masks",
]
_MATCHER = "rfdetr.models.matcher:HungarianMatcher"
_PADDED = "_compute_compact_detection_cost_matrix"
_NEEDS = [
    (f"{_MATCHER}.forward", f"{_MATCHER}.{_PADDED}"),
    ("PostProcess.forward", "PostProcess._postprocess_masks", f"{_MATCHER}.{_PADDED}"),
]
rfdetr = Plugin("rfdetr", [
    *(thresholded(f"rfdetr.models.{target}", "F.interpolate", 5, "masks_i > 0.0")
        for target in _POST_PROCESSING),
    hungarian(f"{_MATCHER}.forward", check=later("common.checks:does_the_work", _PADDED)),
    hungarian(f"{_MATCHER}.{_PADDED}", "detr.padded_costs:PaddedCosts"),
    # From 1.9 it has no diagonals.
    *(paired(f"rfdetr.models.{module}:SetCriterion.loss_{name}")
        for module in ("lwdetr", "criterion") for name in ("labels", "boxes")),
], images=IN_TARGETS, needs=_NEEDS)

_WORDS = ("linear_sum_assignment .split(", "torch.diag( iou", "Decoder self.layers _mask points",
    "reduce_dict( all_reduce(")
family = Plugin("detr-family", [], images=IN_TARGETS,
    structure=Sites(_WORDS, later("detr.checkouts:patches")))
