"""relaug's `get_VG_statistics`, whose fault is a shadowed variable that no op could repair."""

from __future__ import annotations

import ast
from typing import Any

import numpy as np

from tritonsafe.plugin import expect, report_repair
from tritonsafe_plugins.common.installed import Function, syntax_tree

_is_relaugs = expect(
    params="self must_overlap",
    uses="use_graft get_groundtruth box_filter gt_classes gt_boxes relationships tqdm",
    only="append array astype bbox enumerate ind_to_classes ind_to_predicates int int64 len list "
    "np numpy range zeros zip",
)


def has_the_fault(function: Function) -> str | None:
    if reason := _is_relaugs(function):
        return reason
    for node in ast.walk(syntax_tree(function)):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Subscript):
            source, *targets = (getattr(x, "id", "") for x in (node.value.value, *node.targets))
            if source == "gt_classes" and source in targets:
                return None
    return "it has been mended"


def statistics(stock: Function, dataset: Any, must_overlap: bool) -> tuple[Any, Any, Any]:
    """Counts of relations `[C, C, R]` and of candidate pairs `[C, C]`, and the graft's rows."""
    report_repair("index", f"gt_classes would be overwritten; counted {len(dataset):,} images anew")
    candidate_pairs, progress = stock.__globals__["box_filter"], stock.__globals__["tqdm"]
    classes = len(dataset.ind_to_classes)
    relation_counts = np.zeros((classes, classes, len(dataset.ind_to_predicates)), np.int64)
    pair_counts = np.zeros((classes, classes), np.int64)
    grafts = dataset.use_graft is True
    rows: list[list[int]] = []

    for image in progress(range(len(dataset))):
        labels, boxes = dataset.gt_classes[image], dataset.gt_boxes[image]
        subject, object_, predicate = dataset.relationships[image][:, :3].T
        np.add.at(relation_counts, (labels[subject], labels[object_], predicate), 1)
        if grafts:
            exact = dataset.get_groundtruth(image, evaluation=True, flip_img=False).bbox.numpy()
            boxes, has_area = exact.astype(int), (exact[:, 2:] > exact[:, :2]).all(1)
            ends = [part for end in (subject, object_) for part in (end, labels[end], boxes[end])]
            number = np.arange(len(predicate))
            table = np.column_stack([np.full_like(number, image), *ends, number, predicate])
            rows += table[has_area[subject] & has_area[object_]].tolist()
        pairs = np.asarray(candidate_pairs(boxes, must_overlap=must_overlap), int).reshape(-1, 2)
        np.add.at(pair_counts, tuple(labels[pairs].T), 1)
    return relation_counts, pair_counts, rows if grafts else None
