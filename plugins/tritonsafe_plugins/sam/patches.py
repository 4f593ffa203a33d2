"""SAM and SAM 2: run-length encoding and masks at any size, and prompts with no boxes."""

from math import prod
from typing import Any

from tritonsafe import Guard, InPieces, Intercept, Plugin, Replace
from tritonsafe._patches.expect import expect
from tritonsafe_plugins import FLOATS, adapted, later

_SAM_DECODER = "segment_anything.modeling.mask_decoder:MaskDecoder.predict_masks"
_SAM2_DECODER = "sam2.modeling.sam.mask_decoder:MaskDecoder.predict_masks"

_NO_PROMPTS = "it fails to reshape the masks of no prompts"

_is_sam2s_decoder = expect(
    params="self image_embeddings image_pe sparse_prompt_embeddings dense_prompt_embeddings "
    "repeat_image high_res_features",
    uses="transformer view",
)

_PREDICT = "segment_anything.predictor:SamPredictor.predict"
_takes_a_prompt = expect(
    params="self point_coords point_labels box mask_input multimask_output return_logits"
)
_ONE_BOX = "it takes an array of no boxes for one box"
_ONE_IMAGE = "it refuses one image with no prompts"
_FLASH = "a GPU's flash attention may refuse a batch of no prompts"
_PADDED = {"self.transformer": later("sam.prompts:accepting_no_prompts")}
_TOO_LARGE = "nonzero fails on over INT_MAX pixels, and its result is scanned again for each mask"

_PROMPTS = "point_coords point_labels boxes mask_input"
_FEWER = "Pass fewer prompts at a time, or multimask_output=False"


def _predicting(self: Any, point_coords: Any, boxes: Any, multimask_output: bool) -> float:
    """For each prompt: the decoder's features, or floats at the model's size and the image's."""
    count = max((len(x) for x in (point_coords, boxes) if x is not None), default=1)
    pixels = max(map(prod, getattr(self, "_orig_hw", None) or [self.original_size]))
    return float(count * max(4e7, (3 if multimask_output else 1) * (4 * 1024**2 + 5 * pixels)))


def _only_calls_its_transformer(method: Any) -> Any:
    return _is_sam2s_decoder(method) or later("common.checks:only_calls", "self.transformer")(
        method
    )


# The decoders are guarded, and not replaced, because the guard also watches the rest of a training
# step, in which a loss on no masks would be NaN.
_PATCHES = [
    adapted(
        "segment_anything.utils.amg:mask_to_rle_pytorch", "sam.prompts:MaskEncoding", "", _TOO_LARGE
    ),
    Guard(_SAM_DECODER, _NO_PROMPTS, expect(uses="view")),
    Replace(_PREDICT, _ONE_BOX, later("sam.prompts:predict"), _takes_a_prompt),
    InPieces(f"{_PREDICT}_torch", FLOATS, _PROMPTS, _predicting, _FEWER),
    InPieces(
        "sam2.sam2_image_predictor:SAM2ImagePredictor._predict",
        FLOATS,
        _PROMPTS,
        _predicting,
        _FEWER,
    ),
    adapted("sam2.utils.amg:mask_to_rle_pytorch", "sam.prompts:MaskEncoding", "", _TOO_LARGE),
    Guard(_SAM2_DECODER, _NO_PROMPTS, _is_sam2s_decoder),
    Replace(_SAM2_DECODER, _ONE_IMAGE, later("sam.prompts:predict_masks"), _is_sam2s_decoder),
    Intercept(_SAM2_DECODER, _FLASH, _PADDED, _only_calls_its_transformer),
]

# Either project may be installed alone.
plugin = Plugin("sam", _PATCHES, needs=[(patch.target, None) for patch in _PATCHES])
