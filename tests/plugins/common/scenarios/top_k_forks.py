"""One-change forks of each top-k assigner, under the plugin and without it.

Like `forks`, this imports tritonsafe, to switch it and to make memory short.
"""

import collections
import importlib
import inspect
import os
import tempfile
from functools import partial
from unittest import mock

import torch

import tritonsafe
from plugins.common.scenarios.forks import _repairs, outcome
from support import free_memory, mutation
from support.compare import assert_same
from tritonsafe._ops.pairs import BEST_PAIRS
from tritonsafe._patches.pieces.chunking import limited_scratch
from tritonsafe._patches.runner.running import Example, Runner
from tritonsafe._patches.usage import Usage
from tritonsafe._reporting import log

#: Every so many mutants are tried. 1 tries them all.
STRIDE = int(os.environ.get("TEST_MUTANT_STRIDE", 8))


def _repatch():
    tritonsafe.deactivate()
    tritonsafe.activate()


def _when_short_of_memory(call):
    """The whole call does not fit, and all else does."""
    with free_memory.for_all_but_the_first_call():
        return outcome(call)


def _assert_close(found, expected, source):
    """A rescue may round differently."""
    if isinstance(expected, str):
        assert found == expected, source
    else:
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, equal_nan=True, msg=source)


def _is_promised(call):
    """Whether `status` would say that this call is rescued, though it is one image."""
    with mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
        outcome(call)
    return run.called and Example(*run.call_args[0][:2]).why_not_rescued() is None


def survey(prepare, patched, *helpers):
    """Counts each fork's tier, having checked that it got its own result there and in a rescue."""
    counts, folder = collections.Counter(), tempfile.mkdtemp(dir=".")
    call = prepare("trained", 100, 0, False)
    with log.muted(), limited_scratch(2**21):
        for owner, name in (patched, *helpers):
            sources = list(mutation.forks(inspect.unwrap(vars(owner)[name])))
            for number, source in enumerate(sources[::STRIDE]):
                with mutation.installed(owner, name, source, folder):
                    if (owner, name) == patched:
                        _repatch()
                    with mock.patch.object(Usage, "how_to_run", lambda self: "stock"):
                        expected = outcome(call)
                    before, repairs = BEST_PAIRS.reference.calls, _repairs()
                    assert_same(outcome(call), expected, source)
                    tier = "fast" if BEST_PAIRS.reference.calls > before else "declined"
                    _assert_close(_when_short_of_memory(call), expected, source)
                    is_rescued = _repairs() > repairs
                    if not (is_rescued or isinstance(expected, str)):
                        assert not _is_promised(call), f"not rescued, as was promised: {source}"
                counts[tier if number else f"copy, {tier}"] += 1
                if number and not isinstance(expected, str):
                    counts["rescued" if is_rescued else "not rescued"] += 1
            _repatch()
    return counts


def _scenario(name):
    return importlib.import_module(f"plugins.{name}.scenarios.assigners")


def _methods(owner, names):
    return [(owner, name) for name in names.split() if name in vars(owner)]


def ultralytics():
    scenario = _scenario("ultralytics")
    kind = scenario.tal.TaskAlignedAssigner
    steps = "get_pos_mask get_box_metrics select_candidates_in_gts select_topk_candidates select_highest_overlaps get_targets"
    target = "_forward" if "_forward" in vars(kind) else "forward"
    prepare = scenario.ASSIGNERS.get("second_top_k", scenario.detect)
    yield prepare, *_methods(kind, f"{target} {steps}"), *_methods(scenario.tal, steps)


def mmdet():
    scenario = _scenario("mmdet")
    home, steps = scenario.api.assigners, "dynamic_k_matching get_in_gt_and_in_center_info"
    if not scenario.api.IS_V2:
        yield scenario.soft_label, *_methods(home.DynamicSoftLabelAssigner, f"assign {steps}")
    target = "_assign" if scenario.api.IS_V2 else "assign"
    yield scenario.sim_ota, *_methods(home.SimOTAAssigner, f"{target} {steps}")
    yield scenario.atss, (home.ATSSAssigner, "assign")
    yield scenario.tood, (home.TaskAlignedAssigner, "assign")
    yield (
        scenario.ASSIGNERS["fcos_centres"],
        *_methods(scenario.FCOSHead, "_get_targets_single _get_target_single"),
    )


def yolox():
    scenario = _scenario("yolox")
    steps = "get_assignments get_in_boxes_info dynamic_k_matching get_geometry_constraint simota_matching"
    yield scenario.sim_ota, *_methods(scenario.Head, steps)


def super_gradients():
    scenario = _scenario("super_gradients")
    module = inspect.getmodule(scenario.TaskAlignedAssigner)
    helpers = _methods(
        module, "batch_iou_similarity check_points_inside_bboxes gather_topk_anchors"
    )
    yield scenario.ASSIGNERS["batched"], (scenario.TaskAlignedAssigner, "forward"), *helpers


def torchvision():
    scenario = _scenario("torchvision")
    yield scenario.fcos, (scenario.FCOS, "compute_loss")


#: Each yields the `prepare` of an assigner, its patched function, and then its helpers.
FRAMEWORKS = ultralytics, mmdet, yolox, super_gradients, torchvision


def _surveys(framework):
    return sum((survey(*assigner) for assigner in framework()), collections.Counter())


globals().update({f"case_{each.__name__}": partial(_surveys, each) for each in FRAMEWORKS})
