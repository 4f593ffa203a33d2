"""One image of 15,000 boxes, in code that has been edited and has kept its meaning.

Like `forks`, this imports tritonsafe, to switch it.
"""

import contextlib
import importlib
import tempfile
from functools import partial
from unittest import mock

import tritonsafe
from plugins.common.scenarios import top_k_forks
from plugins.common.scenarios.top_k_forks import _methods, _repairs, _repatch
from plugins.ultralytics.scenarios import rotated_boxes
from support import crowds, edits, memory
from support.compare import assert_same
from tritonsafe._reporting import log

BOXES, ROOM = 15_000, 4 * 10**8


def _capped(call):
    with memory.address_space_limit(ROOM):
        return call()


def _rescues(call, places):
    """The edits, having checked that each is rescued with the result of the code as it was."""
    tritonsafe.deactivate()
    with contextlib.suppress(RuntimeError):
        _capped(call)
        raise AssertionError("the stock code fits")
    _repatch()
    expected, done, folder = _capped(call), [], tempfile.mkdtemp(dir=".")
    for edit, sources in list(edits.of(places)):
        with log.muted(), edits.installed(sources, folder):
            _repatch()
            before = _repairs()
            try:
                assert_same(_capped(call), expected, str(edit))
            except RuntimeError as error:
                raise AssertionError(f"{edit} is not rescued") from error
            assert _repairs() > before, edit
        done.append(edit)
    _repatch()
    return done


def _of_assigners(framework):
    done = []
    for prepare, *places in framework():
        if framework is top_k_forks.ultralytics:
            places += _methods(places[0][0], "iou_calculation pair_overlaps")
        with mock.patch.object(crowds, "workload", lambda count: crowds.Workload((count,))):
            call = prepare("tiny", BOXES, 1, False)
        done += _rescues(call, places)
    return done


globals().update({f"case_{x.__name__}": partial(_of_assigners, x) for x in top_k_forks.FRAMEWORKS})


def _crowd():
    scene = crowds.image("tiny", BOXES)
    return scene.boxes, crowds.squares(scene, 1).repeat(2, 1), scene.labels


def case_torchvision_matching():
    from torchvision.models.detection import _utils, rpn
    from torchvision.ops import boxes

    network, (some, anchors, _) = (
        rpn.RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, {}, {}, 0.7),
        _crowd(),
    )
    places = _methods(_utils.Matcher, "__call__ set_low_quality_matches_")
    places += _methods(boxes, "box_iou _box_inter_union box_area")

    def assign():
        network.box_similarity = boxes.box_iou
        return network.assign_targets_to_anchors([anchors], [{"boxes": some}])

    return _rescues(assign, places)


def case_detectron2_matching():
    from detectron2.modeling.matcher import Matcher

    from plugins.detectron2.scenarios.models import rpn_labels

    return _rescues(
        partial(rpn_labels(), *_crowd()[:2]), _methods(Matcher, "__call__ set_low_quality_matches_")
    )


def case_mmdet_matching():
    api, (boxes, anchors, labels) = importlib.import_module("plugins.mmdet.scenarios.api"), _crowd()
    kind = api.assigners.MaxIoUAssigner
    return _rescues(
        partial(api.assign, kind(0.7, 0.3, 0.3), anchors, boxes, labels),
        _methods(kind, "assign assign_wrt_overlaps"),
    )


def case_ultralytics_nms():
    api = importlib.import_module("plugins.ultralytics.scenarios.api")
    boxes, scores = rotated_boxes.clustered(BOXES, 20)
    places = [api.NMS, (api.metrics, "_get_covariance_matrix"), (api.metrics, "batch_probiou")]
    with mock.patch.object(edits, "EDITS", edits.EDITS[:3]):
        return _rescues(lambda: api.nms(boxes, scores, 0.5), places)
