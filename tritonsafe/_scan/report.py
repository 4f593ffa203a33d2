"""The findings, as `--json` prints them. The terminal's text is made from the same values."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import numpy as np

from tritonsafe._scan import checks, findings, memory
from tritonsafe._scan.discovery import DataSet
from tritonsafe._scan.findings import Finding, Note
from tritonsafe._scan.labels import Labels, use_of

VERSION = 1
FAULTS = ("empty", "duplicate", "degenerate", "non-finite", "out-of-frame", *findings.KINDS)
#: The usual limits on an image's detections, and the steps that lift them, split by semicolons.
#: pycocotools' `summarize` takes its first AP at 100 whatever `maxDets` is, or gives -1.
_CAPS = {
    "coco": (
        100,
        "COCO's 100 detections: raise the detector's own limit for an image to {most} or more; "
        "in pycocotools, set `params.maxDets = [1, 100, {most}]`, and since its first AP stays "
        "capped, take `p = eval['precision'][..., 0, -1]` and `p[p > -1].mean()`; "
        "in mmdet's CocoMetric, set `proposal_nums=(1, 100, {most}), classwise=True`, and since "
        "bbox_mAP stays capped, average the classes' APs; "
        "in detectron2's COCOEvaluator, set `max_dets_per_image={most}`",
    ),
    "max_det": (
        300,
        "ultralytics' max_det of 300: pass `max_det={most}` or more, above all for prediction",
    ),
    "queries": (
        300,
        "the 300 queries of most DETRs: cut the images into tiles, or raise both num_queries and "
        "the number of detections kept (mmdet's max_per_img) to {most} or more",
    ),
}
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


def _sizes(labels: Labels, top: int) -> dict[str, Any]:
    """A split's `median_image` and `largest_images`, by area, among those of a known size."""
    sizes = labels.pixel_sizes()
    areas = sizes.prod(axis=1)
    order = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]

    def described(image: int) -> dict[str, Any]:
        width, height = map(round, sizes[image].tolist())
        return {"name": labels.names[image], "width": width, "height": height}

    return {
        "median_image": described(order[len(order) // 2]) if len(order) else None,
        "largest_images": [described(image) for image in order[:top]],
    }


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "name": finding.name,
        "boxes": finding.boxes,
        "reason": finding.cause.reason,
        "frameworks": list(finding.cause.frameworks),
        "file": finding.file,
        "places": list(finding.places),
    }


def _faults(labels: Labels, counts: np.ndarray) -> dict[str, list[dict[str, Any]]]:
    found = labels.log.findings
    unread = {finding.name for finding in found if finding.cause.kind == findings.MALFORMED}
    empty = _named(labels, counts, np.flatnonzero(counts == 0))
    faults = {"empty": [image for image in empty if image["name"] not in unread]}
    for kind, mask in checks.faults(labels).items():
        faulty = np.bincount(labels.image[mask], minlength=len(counts))
        faults[kind] = _named(labels, faulty, np.flatnonzero(faulty))
    for kind in findings.KINDS:
        faults[kind] = [_finding(finding) for finding in found if finding.cause.kind == kind]
    return faults


def _loaded(labels: Labels) -> Iterator[dict[str, Any]]:
    causes = [finding.cause for finding in labels.log.findings]
    stopped = {
        name for cause in causes if cause.kind == findings.FATAL for name in cause.frameworks
    }
    is_malformed = any(cause.kind == findings.MALFORMED for cause in causes)
    for loaded in labels.loaded:
        # ultralytics leaves out an image with malformed labels. The others check nothing.
        may_stop = is_malformed and loaded.framework != "ultralytics"
        yield {**loaded._asdict(), "stops": may_stop or loaded.framework in stopped}


def _caps(counts: np.ndarray) -> Iterator[dict[str, Any]]:
    for name, (limit, advice) in _CAPS.items():
        if images := int((counts > limit).sum()):
            recall = float(np.minimum(counts, limit).sum() / counts.sum())
            text = advice.format(most=counts.max())
            yield {"cap": name, "limit": limit, "images": images, "recall": recall, "text": text}


def _split(name: str, labels: Labels, options: Options) -> dict[str, Any]:
    counts = labels.counts()
    order = np.argsort(-counts, kind="stable")
    over = 0 if options.max_boxes is None else int((counts > options.max_boxes).sum())
    crowded = order[: max(options.top, options.batch, over)]

    notes = list(labels.log.notes)
    if unsized := [labels.names[i] for i in np.flatnonzero(~labels.has_size() & (counts > 0))]:
        text = "Images of unknown size, whose right and bottom edges could not be checked"
        notes.append(Note("no_size", f"{text}: {len(unsized):,}", unsized))

    return {
        "name": name,
        "source": labels.source,
        "shapes": labels.shapes,
        "images": len(counts),
        "boxes": len(labels.boxes),
        "classes": labels.classes,
        "has_images": labels.has_images,
        "loaded": list(_loaded(labels)),
        "boxes_per_image": _spread(counts),
        "most_crowded": _named(labels, counts, crowded[counts[crowded] > 0]),
        **_sizes(labels, options.top),
        "faults": _faults(labels, counts),
        "caps": list(_caps(counts)),
        "notes": [note._asdict() for note in notes],
        **memory.fields(labels, use_of(name), options.batch, options.imgsz),
    }


def errors(data: DataSet) -> list[str]:
    """What could not be read, each once."""
    logs = (data.log, *(labels.log for labels in data.splits.values()))
    return list(dict.fromkeys(str(error) for log in logs for error in log.errors))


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
        "notes": [note._asdict() for note in data.log.notes],
        "estimates_cover": memory.COVERS,
        "errors": errors(data),
        "failed": failed,
    }
