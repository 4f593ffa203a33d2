"""What the rows of several plugins share: reasons for `status`, and `Plugin.needs`."""

from __future__ import annotations

from typing import Optional, Sequence, Tuple

from tritonsafe import Guard
from tritonsafe.experimental import NO_PATCH, Patch

CROWDED = "its boxes x anchors tensors overflow memory on a crowded image, and slow each step"
BY_IMAGE = "it assigns one image at a time, with thousands of launches and many host syncs"
KEEPS_MASKS = "it holds a mask for each positive, several times over, until the backward pass"
FLOAT_MASKS = "it makes floats of all its masks at once"
PASTING = "on a GPU it takes up to 4 GB besides the pasted masks"
WHOLE_BATCH = "it compares every query with the boxes of the whole batch, or with their padding"
ONLY_COUNTS = "labels that failed to load go unnoticed; this only counts boxes"
OTHER_DEVICE = "it indexes a CPU tensor with an index or a mask on the GPU"
EMPTY_LIST = "it refuses `torch.as_tensor([])` for no objects"

#: Qualnames of which one is enough. With a None among them, a release may have none.
Need = Tuple[Optional[str], ...]


def needs_all(patches: Sequence[Patch], but: Sequence[Need] = ()) -> list[Need]:
    """For `Plugin.needs`: each of these patches is needed, `but` for those in the groups given."""
    grouped = {name for group in but for name in group}
    names = dict.fromkeys(patch.target.partition(":")[2] for patch in patches)
    return [*but, *((name,) for name in names if name not in grouped)]


def no_patch(target: str) -> Guard:
    """A gap, which is named so that `status` does not call its codebase protected."""
    return Guard(target, reason=CROWDED, check=lambda _: NO_PATCH)
