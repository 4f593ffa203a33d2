"""Every one-change fork of each framework's matching, under the plugin and without it.

Unlike the other scenarios, this one imports tritonsafe, to switch it and to make memory short.
"""

import collections
import sys
import tempfile
from unittest import mock

import torch

import tritonsafe
from support import free_memory, matching, mutation
from support.compare import assert_same
from tritonsafe._patches.pieces.chunking import limited_scratch
from tritonsafe._reporting import log

#: Small enough to be quick.
SIDE = 64


def scene(pad=0):
    """Whole numbers, with ties and with overlaps of exactly 0.1, 0.2 and so on."""
    anchors = matching.grid_anchors(SIDE, SIDE).round()
    boxes = matching.awkward_boxes(9, SIDE, anchors).round()
    tenths = [[100.0, 100, 100 + 10 * n - pad, 110 - pad] for n in range(1, 11)]
    lone = [[300.0, 0, 400 - pad, 10 - pad]], [[300.0, 0, 330 - pad, 10 - pad]]
    return (
        torch.cat([boxes, torch.tensor(tenths[-1:] + lone[0])]),
        torch.cat([anchors, torch.tensor(tenths + lone[1])]),
    )


def outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error).__name__


def _repairs():
    return sum(repair["count"] for repair in tritonsafe.repairs())


def survey(places, call, needs_patching=None):
    """Counts each fork's tier, having checked that it got its own bits there and in a rescue."""
    from tritonsafe._ops.match import MATCH
    from tritonsafe._patches.usage import Usage

    def ours_ran():
        return sum(way.calls for way in (*MATCH.others, MATCH.reference))

    counts, boxes, anchors = collections.Counter(), *scene()
    room = len(boxes) * len(anchors) * 18  # less than any framework's stock code needs
    folder = tempfile.mkdtemp(dir=".")
    with limited_scratch(room // 3), log.muted():
        for owner, name in places:
            for number, source in enumerate(mutation.forks(vars(owner)[name])):
                with mutation.installed(owner, name, source, folder):
                    if name == needs_patching:
                        tritonsafe.deactivate(), tritonsafe.activate()
                    with mock.patch.object(Usage, "how_to_run", lambda self: "stock"):
                        expected = outcome(call)
                    before = ours_ran()
                    assert_same(outcome(call), expected, source)
                    tier = "fast" if ours_ran() > before else "declined"
                    repairs = _repairs()
                    with free_memory.only(room):
                        assert_same(outcome(call), expected, f"in a rescue, {source}")
                counts[tier if number else f"copy, {tier}"] += 1
                if number and not isinstance(expected, str):
                    is_rescued = _repairs() > repairs
                    counts["rescued" if is_rescued else "not rescued"] += 1
            tritonsafe.deactivate(), tritonsafe.activate()
    return counts


def helpers(function, *names):
    module = sys.modules[function.__module__]
    return [(module, name) for name in names if name in vars(module)]


def case_torchvision():
    from torchvision.models.detection import _utils
    from torchvision.ops import boxes

    from plugins.torchvision.scenarios.models import rpn

    network = rpn.RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, {}, {}, 0.7)

    def assign(matcher):
        network.proposal_matcher, network.box_similarity = matcher, boxes.box_iou
        some, anchors = scene()
        return network.assign_targets_to_anchors([anchors], [{"boxes": some}])

    places = [(_utils.Matcher, "__call__"), (_utils.Matcher, "set_low_quality_matches_")]
    places += helpers(boxes.box_iou, "box_iou", "_box_inter_union", "box_area", "_upcast")
    counts = survey(places, lambda: assign(_utils.Matcher(0.7, 0.3, True)))
    return counts + survey(
        [(_utils.SSDMatcher, "__call__")], lambda: assign(_utils.SSDMatcher(0.5))
    )


def case_detectron2():
    from detectron2.modeling.matcher import Matcher
    from detectron2.modeling.proposal_generator import rpn
    from detectron2.structures import Boxes, boxes

    from plugins.detectron2.scenarios.models import rpn_labels

    def assign(label=rpn_labels()):  # noqa: B008
        with mock.patch.object(rpn, "pairwise_iou", boxes.pairwise_iou):
            return label(*scene())

    places = [(Matcher, "__call__"), (Matcher, "set_low_quality_matches_"), (Boxes, "area")]
    return survey(places + helpers(Boxes, "pairwise_iou", "pairwise_intersection"), assign)


def case_mmdet():
    from plugins.mmdet.scenarios import api

    kind = api.assigners.MaxIoUAssigner
    assigner = kind(0.7, (0.1, 0.3), 0.3, ignore_iof_thr=0.5)
    calculator = type(assigner.iou_calculator)

    def assign():
        boxes, anchors = scene()
        regions = torch.tensor([[0.0, 0, 20, 20], [100, 100, 110, 105]])
        return api.assign(assigner, anchors, boxes, torch.arange(len(boxes)) * 3, regions)

    places = [(kind, "assign"), (kind, "assign_wrt_overlaps"), (calculator, "__call__")]
    places += helpers(calculator, "bbox_overlaps")
    with mock.patch.object(torch.Tensor, "new", torch.Tensor.new_zeros):  # one mutant returns that
        return survey(places, assign, needs_patching="assign")


def case_maskrcnn_benchmark():
    from plugins.maskrcnn_benchmark.scenarios import relaug_statistics as api

    boxlist_ops = sys.modules["maskrcnn_benchmark.structures.boxlist_ops"]
    caller = sys.modules[api.RPNLossComputation.__module__]
    loss = object.__new__(api.RPNLossComputation)
    loss.proposal_matcher = api.Matcher(0.7, 0.3, True)

    def assign():
        boxes, anchors = (api.BoxList(x, (SIDE, SIDE)) for x in scene(pad=1))
        caller.boxlist_iou = boxlist_ops.boxlist_iou
        return loss.match_targets_to_anchors(anchors, boxes).extra_fields["matched_idxs"]

    places = [(api.Matcher, "__call__"), (api.Matcher, "set_low_quality_matches_")]
    places += [(api.BoxList, "area"), (boxlist_ops, "boxlist_iou")]
    return survey(places, assign)
