"""The findings, as `--json` prints them. The terminal's text is made from the same values."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np

from tritonsafe_plugins import estimates
from tritonsafe_scan import checks, files
from tritonsafe_scan.discovery import DataSet
from tritonsafe_scan.labels import Labels, Note

VERSION = 1
FAULTS = ("empty", "duplicate", "degenerate", "non-finite", "out-of-frame")
_SPREAD = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


class Options(NamedTuple):
    batch: int
    imgsz: int
    top: int
    fail_on: list[str]
    max_boxes: int | None


def _named(labels: Labels, counts: np.ndarray, images: np.ndarray) -> list[dict[str, Any]]:
    """These images with their counts: the highest first, and else in the data set's order."""
    images = images[np.argsort(-counts[images], kind="stable")]
    pairs = zip(images.tolist(), counts[images].tolist())
    return [{"name": labels.names[image], "boxes": count} for image, count in pairs]


def _spread(counts: np.ndarray) -> dict[str, float]:
    """Each percentile is the count of a real image."""
    ordered = np.sort(counts).tolist() or [0]
    spread = {k: ordered[max(0, -(-len(ordered) * p // 100) - 1)] for k, p in _SPREAD.items()}
    return {**spread, "mean": sum(ordered) / len(ordered)}


def _as_shares(labels: Labels, image: int, boxes: np.ndarray, has_size: bool) -> np.ndarray:
    """An image's finite boxes, as shares of its longer side."""
    shares: np.ndarray = boxes[np.isfinite(boxes).all(axis=1)]
    if labels.is_normalised:
        width, height = files.image_size(os.path.join(labels.source, labels.names[image]))
        if min(width, height) > 0:
            shares *= np.array([width, height] * 2) / max(width, height)
    else:
        shares /= max(1, labels.sizes[image].max() if has_size else shares.max(initial=0))
    return shares


def _worst_batch(labels: Labels, images: np.ndarray, size: int) -> dict[str, Any]:
    chosen = np.flatnonzero(np.isin(labels.image, images))
    boxes = labels.boxes[chosen[np.argsort(labels.image[chosen], kind="stable")]]
    images, has_size = np.sort(images), labels.has_size()
    parts = np.split(boxes, np.cumsum(labels.counts()[images])[:-1])
    batch = [_as_shares(labels, i, part, has_size[i]) for i, part in zip(images, parts)]
    found = estimates.for_batch(batch, size, labels.classes, labels.shapes == "rotated boxes")
    return {
        "images": len(images),
        "boxes": len(boxes),
        "imgsz": size,
        "memory": [
            {"family": e.family, "stock_bytes": round(e.stock), "tritonsafe_bytes": round(e.ours)}
            for e in found
        ],
    }


def _split(name: str, labels: Labels, options: Options) -> dict[str, Any]:
    counts = labels.counts()
    order = np.argsort(-counts, kind="stable")
    over = 0 if options.max_boxes is None else int((counts > options.max_boxes).sum())
    crowded = order[: max(options.top, options.batch, over)]

    faults = {"empty": _named(labels, counts, np.flatnonzero(counts == 0))}
    for kind, mask in checks.faults(labels).items():
        faulty = np.bincount(labels.image[mask], minlength=len(counts))
        faults[kind] = _named(labels, faulty, np.flatnonzero(faulty))

    notes = list(labels.notes)
    if unsized := [labels.names[i] for i in np.flatnonzero(~labels.has_size() & (counts > 0))]:
        text = "Images of unknown size, whose right and bottom edges could not be checked"
        notes.append(Note("no_size", f"{text}: {len(unsized):,}", unsized))

    batch = order[: options.batch]
    return {
        "name": name,
        "source": labels.source,
        "shapes": labels.shapes,
        "images": len(counts),
        "boxes": len(labels.boxes),
        "classes": labels.classes,
        "boxes_per_image": _spread(counts),
        "most_crowded": _named(labels, counts, crowded[counts[crowded] > 0]),
        "faults": faults,
        "notes": [note._asdict() for note in notes],
        "worst_batch": _worst_batch(labels, batch, options.imgsz) if counts.any() else None,
    }


def make(data: DataSet, options: Options) -> dict[str, Any]:
    splits = [_split(name, labels, options) for name, labels in data.splits.items()]
    failed = [k for k in FAULTS if k in options.fail_on and any(s["faults"][k] for s in splits)]
    most = max(split["boxes_per_image"]["max"] for split in splits)
    if options.max_boxes is not None and most > options.max_boxes:
        failed.append("max-boxes")
    return {
        "version": VERSION,
        "format": data.format,
        "images": sum(split["images"] for split in splits),
        "boxes": sum(split["boxes"] for split in splits),
        "splits": splits,
        "notes": [note._asdict() for note in data.notes],
        "failed": failed,
    }
