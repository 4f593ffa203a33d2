"""YOLO: a text file for each image, with a box, a polygon or a rotated box on each line."""

from __future__ import annotations

import numpy as np

from tritonsafe._scan import files, outlines
from tritonsafe._scan.findings import Log, Note
from tritonsafe._scan.formats import yolo_rows
from tritonsafe._scan.formats.yolo_layout import Pair
from tritonsafe._scan.formats.yolo_rows import Rows, Schema
from tritonsafe._scan.labels import Labels
from tritonsafe._scan.loaders import ultralytics


def _geometry(rows: Rows, is_box: np.ndarray) -> tuple[np.ndarray, str, outlines.Outlines | None]:
    centre, size = np.hsplit(rows.columns(1, 5, is_box), 2)
    plain = np.hstack([centre - size / 2, centre + size / 2])
    if is_box.all():
        return plain, "boxes", None
    points = np.delete(rows.values, rows.starts).reshape(-1, 2)
    boxes, shapes = outlines.measure(points, rows.lengths // 2)
    boxes[is_box], shapes.is_flat[is_box] = plain, False
    return boxes, "rotated boxes" if (rows.lengths == 9).all() else "polygons", shapes


def read(source: str, pairs: list[Pair], schema: Schema, log: Log) -> Labels:
    rows = yolo_rows.read(source, [pair.label for pair in pairs], schema)
    folder, names = files.shorten([pair.image for pair in pairs])
    for image, errors in rows.errors.items():
        log.malformed(names[image], errors, ultralytics.FRAMEWORK)
    if unlabelled := sum(not pair.label for pair in pairs):
        text = f"Images with no label file, counted as empty: {unlabelled:,}"
        log.notes.append(Note("no_label_file", text))
    categories = rows.values[rows.starts]
    if schema.classes:
        beyond = [names[index] for index in np.unique(rows.image[categories >= schema.classes])]
        log.note(
            "unknown_class", f"Images with a class beyond the yaml's {schema.classes:,}", beyond
        )

    is_box = (rows.lengths == 5) | bool(schema.keypoints)
    boxes, kind, shapes = _geometry(rows, is_box)
    seen, category = np.unique(categories, return_inverse=True)
    loader = ultralytics.Loader(pairs, names, rows, log)
    loaded, is_merged = loader.load(source, schema, boxes, is_box)
    return Labels(
        source=folder,
        names=names,
        sizes=np.ones((len(names), 2)),
        image=rows.image,
        category=category.astype(np.int64),
        boxes=boxes,
        classes=schema.classes or len(seen),
        log=log,
        has_images=any(pair.as_loaded is not None for pair in pairs),
        file_sizes=loader.file_sizes,
        loaded=[loaded],
        shapes=kind,
        outlines=shapes,
        is_normalised=True,
        has_masks=kind == "polygons",
        is_merged=is_merged,
    )
