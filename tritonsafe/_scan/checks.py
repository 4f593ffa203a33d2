"""Which boxes are faulty, whatever loads them."""

from __future__ import annotations

import numpy as np

from tritonsafe._scan.labels import Labels, repeats

#: How far a box may pass the frame: labels are rounded, and VOC counts its pixels from 1.
_PIXELS, _SHARE = 1.0, 1e-3


def _repeats(labels: Labels) -> np.ndarray:
    """Whether an earlier box has the same image, class and shape."""
    columns = [labels.image, labels.category, (labels.boxes + 0.0).view(np.int64)]  # no -0.0
    if labels.outlines is not None:
        columns.append(labels.outlines.fingerprint.view(np.int64))
    return repeats(*columns)


def faults(labels: Labels) -> dict[str, np.ndarray]:
    """A mask of boxes for each kind of fault. A box that is not finite has only that one."""
    low, high = labels.boxes[:, :2], labels.boxes[:, 2:]
    is_finite = np.isfinite(labels.boxes).all(axis=1)

    is_degenerate = (high <= low).any(axis=1)
    if labels.outlines is not None:
        is_degenerate |= labels.outlines.is_flat

    slack = _SHARE if labels.is_normalised else _PIXELS
    frames = np.where(labels.has_size()[:, None], labels.sizes, np.inf)[labels.image]
    is_outside = (np.minimum(low, high) < -slack) | (np.maximum(low, high) > frames + slack)

    return {
        "duplicate": is_finite & _repeats(labels),
        "degenerate": is_finite & is_degenerate,
        "non-finite": ~is_finite,
        "out-of-frame": is_finite & is_outside.any(axis=1),
    }
