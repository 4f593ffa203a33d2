"""The rows of SAM and of SAM 2."""

from __future__ import annotations

from math import prod
from typing import Any

from tritonsafe import Guard, InPieces, Intercept, Plugin, Replace
from tritonsafe.experimental import reimplement
from tritonsafe.plugin import expect
from tritonsafe_plugins.common import checks, rows
from tritonsafe_plugins.common.installed import Function
from tritonsafe_plugins.sam import prompts, run_lengths

_NO_PROMPTS = "it fails to reshape the masks of no prompts"
_SAM2_DECODER = "sam2.modeling.sam.mask_decoder:MaskDecoder.predict_masks"

_is_sam2s_decoder = expect(
    params="self image_embeddings image_pe sparse_prompt_embeddings dense_prompt_embeddings "
    "repeat_image high_res_features",
    uses="transformer view",
)


def _only_calls_its_transformer(method: Function) -> str | None:
    return _is_sam2s_decoder(method) or checks.only_calls("self.transformer")(method)


def _encoding(target: str) -> Replace:
    return reimplement(
        target,
        reason="nonzero fails on over INT_MAX pixels, "
        "and its result is scanned again for each mask",
        read=run_lengths.read,
        implementations=[run_lengths.encode],
        rescue=run_lengths.encode_by_masks,
        recognizer=run_lengths.RECOGNIZER,
        examples=lambda function: [run_lengths.EncodingCall.example(function)],
    )


def _predicting_peak(self: Any, point_coords: Any, boxes: Any, multimask_output: bool) -> float:
    """For each prompt: the decoder's features, or floats at the model's size and the image's."""
    count = max((len(x) for x in (point_coords, boxes) if x is not None), default=1)
    pixels = max(map(prod, getattr(self, "_orig_hw", None) or [self.original_size]))
    return float(count * max(4e7, (3 if multimask_output else 1) * (4 * 1024**2 + 5 * pixels)))


def _predicting(target: str) -> InPieces:
    return InPieces(
        target,
        reason=rows.FLOAT_MASKS,
        split="point_coords point_labels boxes mask_input",
        need=_predicting_peak,
        advice="Pass fewer prompts at a time, or multimask_output=False",
    )


# The decoders are guarded, and not replaced, because the guard also watches the rest of a training
# step, in which a loss on no masks would be NaN.
_SAM = [
    _encoding("segment_anything.utils.amg:mask_to_rle_pytorch"),
    Guard(
        "segment_anything.modeling.mask_decoder:MaskDecoder.predict_masks",
        reason=_NO_PROMPTS,
        check=expect(uses="view"),
    ),
    Replace(
        "segment_anything.predictor:SamPredictor.predict",
        reason="it takes an array of no boxes for one box",
        replacement=prompts.predict,
        check=expect(
            params="self point_coords point_labels box mask_input multimask_output return_logits"
        ),
    ),
    _predicting("segment_anything.predictor:SamPredictor.predict_torch"),
]

_SAM2 = [
    _predicting("sam2.sam2_image_predictor:SAM2ImagePredictor._predict"),
    _encoding("sam2.utils.amg:mask_to_rle_pytorch"),
    Guard(_SAM2_DECODER, reason=_NO_PROMPTS, check=_is_sam2s_decoder),
    Replace(
        _SAM2_DECODER,
        reason="it refuses one image with no prompts",
        replacement=prompts.predict_masks,
        check=_is_sam2s_decoder,
    ),
    Intercept(
        _SAM2_DECODER,
        reason="a GPU's flash attention may refuse a batch of no prompts",
        handlers={"self.transformer": prompts.accepting_no_prompts},
        check=_only_calls_its_transformer,
    ),
]

plugin = Plugin(
    "sam",
    [*_SAM, *_SAM2],
    needs=[(patch.target, None) for patch in (*_SAM, *_SAM2)],  # either may be installed alone
)
