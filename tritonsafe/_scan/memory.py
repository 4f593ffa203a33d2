"""The batches that a split can make, and the memory that each family needs for them."""

from __future__ import annotations

import importlib.util
from typing import Any

import numpy as np

from tritonsafe._scan.labels import Labels
from tritonsafe_plugins import estimates

COVERS = (
    "Each estimate is the peak of one step, in float32, without the model's own memory. A mosaic "
    "joins the fullest image twice with two usual ones. Mixup, copy-paste, predictions, and masks "
    "in mmdet and detectron2 are not counted."
)


def _samples(labels: Labels, chosen: np.ndarray, is_counted: np.ndarray) -> list[estimates.Sample]:
    """These images, with their finite boxes."""
    rows = np.flatnonzero(np.isin(labels.image, chosen) & is_counted)
    rows = rows[np.isfinite(labels.boxes[rows]).all(axis=1)]
    rows = rows[np.argsort(labels.image[rows], kind="stable")]
    starts, ends = (np.searchsorted(labels.image[rows], chosen, side) for side in ("left", "right"))
    samples = []
    for image, start, end, has_size in zip(chosen, starts, ends, labels.has_size()[chosen]):
        boxes, size = labels.boxes[rows[start:end]], labels.sizes[image]
        if labels.is_normalised:
            size = labels.file_sizes[image]
            size = size if size.min() > 0 else np.full(2, 640)
            boxes = boxes * np.tile(size / size.max(), 2)
        else:
            size = size if has_size else np.full(2, boxes.max(initial=1))
            boxes = boxes / max(1, size.max())
        samples.append(estimates.Sample(boxes, *size.clip(1, 1e6).tolist()))
    return samples


def _split(labels: Labels, batch: int, is_counted: np.ndarray) -> estimates.Split:
    counts = np.bincount(labels.image[is_counted], minlength=len(labels.names))
    order = np.argsort(-counts, kind="stable")
    usual = order[min(len(order) - 1, -(-len(order) // 10))]
    *fullest, other = _samples(labels, np.append(order[: 2 * batch], usual), is_counted)
    is_rotated = labels.shapes == "rotated boxes"
    return estimates.Split(fullest, other, labels.classes, is_rotated, labels.has_masks)


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _row(step: estimates.Step, stage: str) -> dict[str, Any]:
    return {
        "family": step.family,
        "stage": stage,
        "step": step.step,
        "frameworks": list(step.frameworks),
        "installed": any(map(_is_installed, step.frameworks)),
        "images": step.images,
        "mosaic": step.is_mosaic,
        "most_boxes": step.boxes,
        "stock_bytes": round(step.stock),
        "tritonsafe_bytes": None if step.ours is None else round(step.ours),
    }


def _worst_batch(labels: Labels, split: estimates.Split, batch: int, size: int) -> dict[str, Any]:
    def assigners(split: estimates.Split) -> list[estimates.Estimate]:
        boxes = [sample.boxes for sample in split.fullest[:batch]]
        return estimates.for_batch(boxes, size, split.classes, split.is_rotated)

    rows = assigners(split)
    if split.merged:
        rows[0] = assigners(split.merged)[0]  # ultralytics'
    return {
        "images": len(split.fullest[:batch]),
        "boxes": int(np.sort(labels.counts())[-batch:].sum()),
        "imgsz": size,
        "memory": [
            {"family": e.family, "stock_bytes": round(e.stock), "tritonsafe_bytes": round(e.ours)}
            for e in rows
        ],
    }


def fields(labels: Labels, use: str, batch: int, size: int) -> dict[str, Any]:
    """A split's `worst_batch` and `estimates`. One of no known `use` may serve both stages."""
    if not len(labels.boxes):
        return {"worst_batch": None, "estimates": []}
    split = _split(labels, batch, np.ones(len(labels.boxes), bool))
    if labels.is_merged is not None and labels.is_merged.any():
        split = split._replace(merged=_split(labels, batch, ~labels.is_merged))
    rows = []
    if use in ("train", ""):
        rows += [_row(step, "training") for step in estimates.for_training(split, batch, size)]
    if use != "train":
        rows += [_row(step, "validation") for step in estimates.for_validation(split, batch, size)]
    return {
        "worst_batch": _worst_batch(labels, split, batch, size),
        "estimates": sorted(rows, key=lambda row: not row["installed"]),
    }
