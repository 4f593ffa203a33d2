"""SAM and SAM 2: run-length encoding at any size, and prompts with no boxes."""

from __future__ import annotations

from tritonsafe import Guard, Intercept, Plugin, Replace
from tritonsafe.plugin import expect
from tritonsafe_plugins._adapters import sam as prompts
from tritonsafe_plugins._families import run_lengths as rle

_SAM_DECODER = "segment_anything.modeling.mask_decoder:MaskDecoder.predict_masks"
_SAM2_DECODER = "sam2.modeling.sam.mask_decoder:MaskDecoder.predict_masks"

_NO_PROMPTS = "it fails to reshape the masks of no prompts"

_is_sam2s_decoder = expect(
    params="self image_embeddings image_pe sparse_prompt_embeddings dense_prompt_embeddings "
    "repeat_image high_res_features",
    uses="transformer view",
)


def _encoding(package: str) -> Replace:
    return Replace(
        f"{package}.utils.amg:mask_to_rle_pytorch",
        "nonzero fails on over INT_MAX pixels, and its result is scanned again for each mask",
        rle.encode,
        expect(params="tensor"),
        under_compile="break",
        substitute=rle.Encoding,
    )


# The decoders are guarded, and not replaced, because the guard also watches the rest of a training
# step, in which a loss on no masks would be NaN.
_PATCHES = [
    _encoding("segment_anything"),
    Guard(_SAM_DECODER, _NO_PROMPTS, expect(uses="view")),
    Replace(
        "segment_anything.predictor:SamPredictor.predict",
        "it takes an array of no boxes for one box",
        prompts.predict,
        expect(
            params="self point_coords point_labels box mask_input multimask_output return_logits"
        ),
    ),
    _encoding("sam2"),
    Guard(_SAM2_DECODER, _NO_PROMPTS, _is_sam2s_decoder),
    Replace(
        _SAM2_DECODER,
        "it refuses one image with no prompts",
        prompts.predict_masks,
        _is_sam2s_decoder,
    ),
    Intercept(
        _SAM2_DECODER,
        "a GPU's flash attention may refuse a batch of no prompts",
        {"self.transformer": prompts.accepting_no_prompts},
        _is_sam2s_decoder,
    ),
]

# Either project may be installed alone.
plugin = Plugin("sam", _PATCHES, needs=[(patch.target, None) for patch in _PATCHES])
