"""The verdicts for code that is found by its structure, on stand-ins for real checkouts."""

import json

import pytest

from support import processes
from tritonsafe._patches.expect import NO_PATCH

#: These take long to import, where they are installed.
INSTALLED = (
    "detectron2,doclayout-yolo,mmdet,mmrotate,mmyolo,rfdetr,sam,super-gradients,"
    "torchvision,transformers,ultralytics,yolox"
)

YOLO_LOSS = """
    class ComputeLoss:
        def build_targets(self, targets):
            return targets < self.hyp["anchor_t"]
"""

ASSIGNER = """
    open("imported", "w")

    class TaskAlignedAssigner:
        def forward(self, boxes, truth):
            return bbox_iou(boxes, truth).argmax(1)
"""

BOX_LOSS = """
    import torch

    def loss_boxes(boxes, truth):
        return 1 - torch.diag(box_iou(boxes, truth))
"""

REDUCE_DICT = """
    def reduce_dict(losses):
        dist.all_reduce(torch.stack(sorted(losses)))
"""

MATCHER = """
    import torch

    def linear_sum_assignment(costs):
        return costs.argmin(0), torch.arange(costs.shape[1])

    class HungarianMatcher(torch.nn.Module):
        def forward(self, outputs, targets):
            boxes = [{boxes} for target in targets]
            costs = (outputs["pred_boxes"][:, :, None] - torch.cat(boxes)).abs().sum(3)
            blocks = costs.split([len(each) for each in boxes], -1)
            return [linear_sum_assignment(block[n]) for n, block in enumerate(blocks)]
"""

MASK_MATCHER = """
    class HungarianMatcher:
        def forward(self, outputs, targets):
            return [linear_sum_assignment(cost(*image)) for image in zip(outputs, targets)]
"""


def checkout(folder, files):
    """Each file's folder is a package."""
    packages = {f"{name.rpartition('/')[0]}/__init__.py": "" for name in files}
    return processes.write(folder, {**packages, **files})


def status(folder, *options, **variables):
    arguments = "-m", "tritonsafe", "status", *options
    return processes.python(
        *arguments, cwd=folder, TRITONSAFE_DISABLE=INSTALLED, **variables
    ).stdout


def verdicts(folder, **variables):
    found = json.loads(status(folder, "--json", **variables))
    return {each["framework"]: each for each in found["verdicts"] + found["not_covered"]}


def test_yolov5_with_a_second_loss_is_protected(tmp_path):
    files = {
        "utils/loss.py": YOLO_LOSS,
        "utils/plots.py": "from utils import segment",
        "utils/segment/loss.py": YOLO_LOSS,
        "utils/segment/plots.py": "",
    }
    found = verdicts(checkout(tmp_path, files))["yolov5"]
    assert (found["verdict"], found["reasons"]) == ("protected", [])


def test_an_assigner_with_no_patch_is_a_gap_and_is_not_imported(tmp_path):
    files = {"utils/loss.py": YOLO_LOSS, "utils/tal/assigner.py": ASSIGNER}
    found = verdicts(checkout(tmp_path, files))
    assert found["yolov5"]["verdict"] == "partly protected"
    assert found["yolov5"]["reasons"] == [f"No protection in TaskAlignedAssigner: {NO_PATCH}"]
    assert "utils" not in found and not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("boxes", "why"),
    [
        ('target["boxes"] if isinstance(target, dict) else target.boxes', "are not dicts"),
        ("target.gt_boxes", "a test call raised AttributeError"),
        ('target["boxes_xyxy"]', "a test call raised KeyError"),
    ],
)
def test_a_matcher_that_may_be_left_to_stock_is_a_gap(tmp_path, boxes, why):
    files = {"models/loss.py": BOX_LOSS, "models/matcher.py": MATCHER.format(boxes=boxes)}
    found = verdicts(checkout(tmp_path, files))["detr-family"]
    (reason,) = found["reasons"]
    assert found["verdict"] == "partly protected" and "`tritonsafe scan`" in found["action"]
    assert reason.startswith("No protection in HungarianMatcher.forward: ") and why in reason


def test_a_matcher_of_dicts_is_protected(tmp_path):
    files = {"models/matcher.py": MATCHER.format(boxes='target["boxes"]')}
    found = verdicts(checkout(tmp_path, files))
    assert found["detr-family"]["verdict"] == "protected" and "models" not in found


def test_a_checkout_with_only_reduce_dict_patched_is_not_covered(tmp_path):
    files = {"masks/matcher.py": MASK_MATCHER, "masks/comm.py": REDUCE_DICT}
    found = verdicts(checkout(tmp_path, files))
    assert "detr-family" not in found
    assert found["masks"]["verdict"] == "not covered"
    assert found["masks"]["reasons"][0] == f"No protection in HungarianMatcher: {NO_PATCH}"


def test_reduce_dict_does_not_make_up_for_a_model_that_cannot_be_imported(tmp_path):
    files = {
        "models/__init__.py": "raise ImportError('no ops')",
        "models/loss.py": BOX_LOSS,
        "util/misc.py": REDUCE_DICT,
    }
    assert verdicts(checkout(tmp_path, files))["detr-family"]["verdict"] == "not protected"


def test_other_matchers_and_broken_files_have_no_verdict(tmp_path):
    files = {
        "text/names.py": "class NameMatcher:\n    def __call__(self, previous): ...",
        "text/draft.py": "class Matcher(iou",
    }
    assert "text" not in verdicts(checkout(tmp_path, files))


def test_it_says_that_it_cannot_see_a_folder_that_the_program_adds(tmp_path):
    detr = checkout(tmp_path / "detr", {"models/loss.py": BOX_LOSS})
    source = processes.write(
        tmp_path / "src", {"main.py": "import sys; sys.path.append('../detr')"}
    )
    shown = status(source, "-v")
    assert "detr-family: not found on Python's path" in shown and "not installed\n" not in shown
    assert "adds to sys.path as it runs: put those in PYTHONPATH" in shown
    assert verdicts(source, PYTHONPATH=detr)["detr-family"]["verdict"] == "protected"
