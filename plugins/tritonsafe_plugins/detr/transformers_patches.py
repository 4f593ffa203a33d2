"""The rows of transformers."""

from tritonsafe import Plugin, Replace
from tritonsafe.plugin import expect
from tritonsafe_plugins.common import batches, checks, rows, upsampling
from tritonsafe_plugins.common.detr import decoder
from tritonsafe_plugins.detr import diagonals, matcher, transformers_masks

_MODELS, _LOSS = "transformers.models", "transformers.loss"

_DETRS = [
    matcher.patch(f"{_LOSS}.loss_for_object_detection:HungarianMatcher.forward"),
    matcher.patch(f"{_LOSS}.loss_deformable_detr:DeformableDetrHungarianMatcher.forward"),
    matcher.patch(f"{_LOSS}.loss_rt_detr:RTDetrHungarianMatcher.forward"),
    matcher.patch(f"{_LOSS}.loss_lw_detr:LwDetrHungarianMatcher.forward"),
    matcher.own_costs_patch(f"{_LOSS}.loss_grounding_dino:GroundingDinoHungarianMatcher.forward"),
    matcher.own_costs_patch(f"{_LOSS}.loss_rf_detr:RfDetrHungarianMatcher.forward"),
    diagonals.patch(f"{_LOSS}.loss_for_object_detection:ImageLoss.loss_boxes"),
    diagonals.patch(f"{_LOSS}.loss_rt_detr:RTDetrLoss.loss_boxes"),
    diagonals.patch(f"{_LOSS}.loss_rt_detr:RTDetrLoss.loss_labels_vfl"),
    diagonals.patch(f"{_LOSS}.loss_d_fine:DFineLoss.loss_local"),
    diagonals.patch(f"{_LOSS}.loss_deimv2:Deimv2Loss.loss_labels_mal"),
    diagonals.patch(f"{_LOSS}.loss_lw_detr:LwDetrImageLoss.loss_boxes"),
    diagonals.patch(f"{_LOSS}.loss_lw_detr:LwDetrImageLoss.loss_labels"),
    decoder.patch(f"{_MODELS}.rt_detr.modeling_rt_detr:RTDetrDecoder.forward"),
    decoder.patch(f"{_MODELS}.rt_detr_v2.modeling_rt_detr_v2:RTDetrV2Decoder.forward"),
    decoder.patch(f"{_MODELS}.d_fine.modeling_d_fine:DFineDecoder.forward"),
    decoder.patch(f"{_MODELS}.deimv2.modeling_deimv2:Deimv2Decoder.forward"),
]

_SAM_PROCESSORS = [
    "sam.image_processing_sam:SamImageProcessor",
    "sam.image_processing_pil_sam:SamImageProcessorPil",
    "sam.image_processing_sam_fast:SamImageProcessorFast",
    "sam2.image_processing_sam2:Sam2ImageProcessor",
    "sam2.image_processing_sam2_fast:Sam2ImageProcessorFast",
    "sam2_video.video_processing_sam2_video:Sam2VideoVideoProcessor",
    "sam3.image_processing_sam3:Sam3ImageProcessor",
]
_INSTANCE_PROCESSORS = [
    "maskformer.image_processing_maskformer:MaskFormerImageProcessor",
    "maskformer.image_processing_pil_maskformer:MaskFormerImageProcessorPil",
    "maskformer.image_processing_maskformer_fast:MaskFormerImageProcessorFast",
    "mask2former.image_processing_mask2former:Mask2FormerImageProcessor",
    "mask2former.image_processing_pil_mask2former:Mask2FormerImageProcessorPil",
    "mask2former.image_processing_mask2former_fast:Mask2FormerImageProcessorFast",
]
_MASK_LOSSES = [
    "maskformer.modeling_maskformer:MaskFormerLoss",
    "mask2former.modeling_mask2former:Mask2FormerLoss",
    "oneformer.modeling_oneformer:OneFormerLoss",
    "eomt.modeling_eomt:EomtLoss",
]

_MASKS = [
    *(
        Replace(
            f"{_MODELS}.{processor}.post_process_masks",
            reason=rows.FLOAT_MASKS,
            replacement=transformers_masks.post_process,
            check=checks.has_parameters("masks", "original_sizes"),
        )
        for processor in _SAM_PROCESSORS
    ),
    *(
        Replace(
            f"{_MODELS}.{loss}.loss_masks",
            reason="it pads every image's masks to the fullest image's count",
            replacement=transformers_masks.loss_masks,
            check=expect(
                params="self masks_queries_logits mask_labels indices num_masks",
                uses="_pad_images_to_max_in_batch",
            ),
        )
        for loss in _MASK_LOSSES
    ),
    *(
        Replace(
            f"{_MODELS}.{loss}.forward",
            reason=rows.EMPTY_LIST,
            replacement=transformers_masks.forward,
            check=checks.has_parameters("mask_labels", "class_labels"),
        )
        for loss in _MASK_LOSSES
    ),
    *(
        upsampling.patch(
            f"{_MODELS}.{processor}.post_process_instance_segmentation",
            upsample="torch.nn.functional.interpolate",
            threshold="pred_masks[j] == 1",
            bytes_per_pixel=4,
        )
        for processor in _INSTANCE_PROCESSORS
    ),
]

plugin = Plugin(
    "transformers",
    [*_MASKS, *_DETRS],
    images=batches.in_targets,
    needs=[(patch.target, None) for patch in (*_MASKS, *_DETRS)],
)
