"""Runs on a checkout of relaug or on its stand-in, whichever is on the path."""

import sys
from unittest import mock

import numpy as np

# What the checkout needs in order to be imported on a CPU, with today's NumPy.
sys.modules.update({name: mock.MagicMock() for name in ("apex", "maskrcnn_benchmark._C")})
np.float = float
if "bool" not in vars(np):
    np.bool = bool

from maskrcnn_benchmark.data.datasets.visual_genome import VGDataset  # noqa: E402
from maskrcnn_benchmark.modeling.matcher import Matcher  # noqa: E402
from maskrcnn_benchmark.modeling.rpn.loss import RPNLossComputation  # noqa: E402
from maskrcnn_benchmark.structures.bounding_box import BoxList  # noqa: E402

from plugins.common.scenarios.helpers import boxes_of, hard_scenes  # noqa: E402


def statistics(use_graft, must_overlap=True):
    counts, numbers = [6, 2, 9, 3, 12], np.random.RandomState(0)
    data = object.__new__(VGDataset)
    data.gt_boxes = [boxes_of(count, 1000, seed).numpy() for seed, count in enumerate(counts)]
    data.gt_boxes[0][1, 2] = data.gt_boxes[0][1, 0]  # no area
    data.gt_boxes[1][:] = [[0, 0, 50, 50], [500, 500, 600, 600]]  # no overlap
    data.gt_classes = [numbers.randint(1, 5, count) for count in counts]
    data.gt_attributes = [np.zeros((count, 10), int) for count in counts]
    data.relationships = [
        np.column_stack([numbers.randint(0, count, (20, 2)), numbers.randint(1, 4, 20)]).astype(
            np.int32
        )
        for count in counts
    ]
    data.ind_to_classes, data.ind_to_predicates, data.filenames = "abcde", "wxyz", counts
    data.img_info = [{"width": 790, "height": 600}] * len(counts)
    data.use_graft, data.custom_eval, data.filter_duplicate_rels, data.split = (
        use_graft,
        False,
        True,
        "train",
    )
    return data.get_VG_statistics(must_overlap=must_overlap)


def case_graft():
    return statistics(True)


def case_no_graft():
    return statistics(False)


def case_all_pairs():
    return statistics(False, must_overlap=False)


def case_matching():
    loss, results = object.__new__(RPNLossComputation), []
    for boxes, anchors in hard_scenes().values():
        for rescue in (True, False):
            loss.proposal_matcher = Matcher(0.7, 0.3, rescue)
            found = loss.match_targets_to_anchors(
                BoxList(anchors, (256, 256)), BoxList(boxes, (256, 256))
            )
            results.append((found.bbox, found.extra_fields["matched_idxs"]))
    return results


def case_matching_as_known():
    """The stand-in is no released version, so the plugin is told to take it for one."""
    anything = dict.fromkeys(["target", "__call__", "set_low_quality_matches_", "area", "convert"])
    with mock.patch("tritonsafe._patches.runner.recognizer.fingerprints", lambda *_: anything):
        return case_matching()
