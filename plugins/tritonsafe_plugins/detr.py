"""transformers and rfdetr: upsampling masks, and the targets of Mask2Former and its kin."""

from tritonsafe import Plugin, Replace
from tritonsafe._patches.expect import expect
from tritonsafe_plugins import FLOATS, later, no_patch, thresholded

_MODELS = "transformers.models"

# fmt: off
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
        later("transformers:post_process"), later("checks:has_parameters", "masks original_sizes"))
        for processor in _PROCESSORS),
    *(Replace(f"{loss}.loss_masks", "it pads every image's masks to the fullest image's count",
        later("transformers:loss_masks"), _PADS) for loss in _LOSSES),
    *(Replace(f"{loss}.forward", "it refuses `torch.as_tensor([])` for no objects",
        later("transformers:forward"), later("checks:has_parameters", "mask_labels class_labels"))
        for loss in _LOSSES),
    *(thresholded(f"{_MODELS}.{name}.post_process_instance_segmentation",
        "torch.nn.functional.interpolate", 4, "pred_masks[j] == 1") for name in _INSTANCES),
    no_patch("transformers.loss.loss_for_object_detection:HungarianMatcher.forward"),
]
transformers = Plugin("transformers", _PATCHES, needs=[(patch.target, None) for patch in _PATCHES])

# From 1.9 it works in chunks of its own.
_POST_PROCESSING = [
    "lwdetr:PostProcess.forward", "postprocess:PostProcess.forward",
    "postprocess:PostProcess._postprocess_masks",
]
rfdetr = Plugin("rfdetr", [
    *(thresholded(f"rfdetr.models.{target}", "F.interpolate", 5, "masks_i > 0.0")
        for target in _POST_PROCESSING),
    no_patch("rfdetr.models.matcher:HungarianMatcher.forward"),
], needs=[("PostProcess.forward", "PostProcess._postprocess_masks"), "HungarianMatcher.forward"])
