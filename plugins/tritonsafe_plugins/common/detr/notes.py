"""The likely cause of an error about NaN in a cost, or about a box that is not in order."""

from __future__ import annotations

from typing import Iterable, Sequence

from torch import Tensor

from tritonsafe.experimental import has_note, ignoring
from tritonsafe.experimental import images as naming
from tritonsafe.plugin import add_note
from tritonsafe_plugins.common import batches

#: The checks of boxes raise these, and so does SciPy.
ERRORS = AssertionError, ValueError

_DIVERGED = (
    "The likely cause is that training has diverged, or that float16 has overflowed: lower the "
    "learning rate, clip the gradients, or use bfloat16 or float32"
)


def explain(
    error: Exception,
    predictions: Sequence[Tensor],
    images: Iterable[tuple[str, Tensor]] | None = None,
    are_corners: bool = False,
) -> None:
    """Adds a note, if a cause shows. `predictions` have the images on axis 0, or else are pairs.

    `images` has each one's name and `(n, 4)` boxes. By default those are the callers' targets.
    """
    with ignoring(Exception):  # a fork's own input
        if images is None:
            targets = batches.targets()
            images = zip(batches.names_of(targets), (x["boxes"] for x in targets))
        if not has_note(error) and (cause := _cause(predictions, list(images), are_corners)):
            add_note(error, cause)


def _cause(
    predictions: Sequence[Tensor], images: list[tuple[str, Tensor]], are_corners: bool
) -> str | None:
    """Why a cost is not finite, if that shows. Each of `images` is a name and `(boxes, 4)`."""

    def label(fault: str, advice: str, name: str, boxes: Tensor, is_bad: Tensor) -> str:
        place = int(is_bad.nonzero()[0])
        values = ", ".join(f"{x:g}" for x in boxes[place].tolist())
        return f"box {place} of {naming.Image(name, len(boxes))} {fault}: [{values}]. {advice}"

    sizes = [x[:, 2:4] - x[:, :2] if are_corners else x[:, 2:4] for _, x in images]
    for (name, boxes), size in zip(images, sizes):
        if (is_bad := ~boxes.isfinite().all(1)).any():
            advice = "Mend its label, or the transform that divides by zero."
            return label("is not finite", advice, name, boxes, is_bad)
        if (is_bad := (size < 0).any(1)).any():
            advice = "Mend its label, and check the format of the boxes."
            return label("has a negative size", advice, name, boxes, is_bad)

    for x in predictions:
        if (is_bad := ~x.isfinite().flatten(1).all(1)).any():
            cause = f"the model's predictions are NaN or infinite. {_DIVERGED}"
            if x.dim() < 3 or len(x) != len(images) or (len(x) > 1 and is_bad.all()):
                return f"{cause}."
            named = [
                naming.Image(name, len(boxes)) for (name, boxes), bad in zip(images, is_bad) if bad
            ]
            return f"{cause}. Check the pixels for NaN too{naming.listed(named)}"

    for (name, boxes), size in zip(images, sizes):
        if (is_bad := size.prod(1) == 0).any():
            advice = "Its GIoU with a prediction that has none is 0 / 0. Drop it from the labels."
            return label("has no area", advice, name, boxes, is_bad)
    return None
