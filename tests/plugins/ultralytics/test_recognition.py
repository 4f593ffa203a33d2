"""Edited copies of the newest release: what is rescued, what `status` says, and adding one."""

import importlib.util
import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from support import processes

pytestmark = [pytest.mark.slow, pytest.mark.needs("ultralytics", "linux")]

KNOWN = processes.ROOT / "plugins" / "tritonsafe_plugins"

#: The edit that once made a crowded image fatal, and one that changes the rules.
RESPELT = "mask_gt = mask_gt.bool()", "mask_gt = mask_gt != 0"
OWN_RULES = "xy_centers, gt_bboxes, mask_gt, eps=1e-9", "xy_centers, gt_bboxes, mask_gt, eps=3"

ONE_IMAGE = """
    import sys, torch
    from support import crowds, memory
    from {0}.utils.tal import TaskAlignedAssigner
    scores, predicted, points, labels, boxes, mask = crowds.batch("tiny", [15_000])
    with memory.address_space_limit(4 * 10**8):
        found = TaskAlignedAssigner(10, 5)(scores, predicted, points, labels, boxes, mask)
    print(*(x.double().sum().item() for x in found))
"""


def copy_of_ultralytics(folder, *edit, name="ultralytics"):
    installed = Path(importlib.util.find_spec("ultralytics").origin).parent
    copy = shutil.copytree(installed, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in copy.rglob("*.py") if name != "ultralytics" else ():
        path.write_bytes(
            re.sub(rb"\b(from|import) ultralytics\b", rb"\1 " + name.encode(), path.read_bytes())
        )
    if edit:
        tal = copy / "utils" / "tal.py"
        assert edit[0] in tal.read_text(encoding="utf-8")
        tal.write_text(tal.read_text(encoding="utf-8").replace(*edit), encoding="utf-8")
    return folder


def verdict(folder, name="ultralytics"):
    shown = processes.python(
        "-m",
        "tritonsafe",
        "status",
        "--json",
        cwd=folder,
        TRITONSAFE_DISABLE="mmdet,sam,torchvision,yolox",
    ).stdout
    (found,) = (x for x in json.loads(shown)["verdicts"] if x["framework"] == name)
    return found


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    source = ONE_IMAGE.format("ultralytics").replace("4 * 10**8", "10**10")
    return processes.script(
        tmp_path_factory.mktemp("stock"), source, TRITONSAFE_DISABLE=1
    ).stdout.splitlines()[-1]


class TestUltralytics:
    def test_a_respelt_cast_is_rescued_as_status_says(self, tmp_path, expected):
        folder, source = copy_of_ultralytics(tmp_path, *RESPELT), ONE_IMAGE.format("ultralytics")
        assert (
            "allocate" in processes.script(folder, source, check=False, TRITONSAFE_DISABLE=1).stderr
        )
        done = processes.script(folder, source)
        assert (
            done.stdout.splitlines()[-1] == expected and "used tritonsafe's own code" in done.stderr
        )
        found = verdict(folder)
        assert found["verdict"] == "protected" and "is still rescued" in found["reasons"][0]

    def test_each_subclass_has_its_own_traits_when_every_step_is_renamed(self, tmp_path):
        tal = copy_of_ultralytics(tmp_path) / "ultralytics" / "utils" / "tal.py"
        steps = rb"\b(get_(pos_mask|box_metrics|targets)|select_\w+|iou_calculation)\("
        tal.write_bytes(re.sub(steps, rb"\1_renamed(", tal.read_bytes()))
        cases = [f"{name}_capped" for name in ("detect", "rotated", "pose")]
        run = processes.run_scenario("ultralytics.assigners", *cases, PYTHONPATH=tmp_path)
        assert "does not know this version" in run.log and "in pieces" not in run.log
        for case in cases:
            assert run[case].value is True and run[case].ran["repaired assign"], run[case].trace

    def test_status_says_when_one_image_cannot_be_split(self, tmp_path):
        folder = copy_of_ultralytics(tmp_path, *OWN_RULES)
        done = processes.script(folder, ONE_IMAGE.format("ultralytics"), check=False)
        assert done.returncode and "cannot be rescued" in done.stderr
        found = verdict(folder)
        assert found["verdict"] == "partly protected"
        assert "a batch is rescued, but one image that does not fit is not" in found["reasons"][0]

    def test_the_example_gives_a_renamed_fork_the_same_protection(self, tmp_path, expected):
        folder, source = copy_of_ultralytics(tmp_path, name="orchard"), ONE_IMAGE.format("orchard")
        assert "allocate" in processes.script(folder, source, check=False).stderr
        example = processes.ROOT / "examples" / "tritonsafe-orchard" / "tritonsafe_orchard.py"
        processes.install_plugin(folder, "tritonsafe_orchard", example.read_text(encoding="utf-8"))
        done = processes.script(folder, source)
        assert done.stdout.splitlines()[-1] == expected and "is protecting orchard" in done.stderr
        found = verdict(folder, "orchard")
        assert (found["verdict"], found["reasons"]) == ("protected", [])

    @staticmethod
    def add(folder, version, *edit):
        """The finished command, and each row that has the release. The nearest is also given."""
        known = shutil.copytree(KNOWN, folder / "known")
        wheels = [folder / f"ultralytics-{version}-py3-none-any.whl"]
        with zipfile.ZipFile(wheels[0], "w") as wheel:
            for path in (copy_of_ultralytics(folder / "new", *edit) / "ultralytics").rglob("*"):
                wheel.write(path, path.relative_to(folder / "new"))
        tool = processes.ROOT / "tools" / "add_release.py"
        done = processes.python(tool, "--known", known, *wheels, check=False, PIP_NO_INDEX=1)
        return done, *(
            json.loads((x / "ultralytics" / "known.json").read_bytes())["tables"]
            for x in (KNOWN, known)
        )

    def test_a_release_with_unchanged_rules_is_a_row(self, tmp_path):
        done, before, after = self.add(tmp_path, "9.0.0", *RESPELT)
        assert done.returncode == 0 and "+    mask_gt = mask_gt != 0" in done.stdout, done.stdout
        assert "nearest known release, ultralytics 8.4.190" in done.stdout
        rows = after["assigner"]["get_box_metrics"]
        (new,) = rows.keys() - before["assigner"]["get_box_metrics"].keys()
        assert rows[new] == {
            "releases": {"ultralytics": "9.0.0"},
            "traits": ["calls_pair_overlaps", "lists_pairs"],
        }
        assert new in verdict(tmp_path / "new")["reasons"][0]
        newest = list(after["assigner"]["get_targets"].values())[-1]
        assert newest["releases"]["ultralytics"].endswith("..9.0.0")

    def test_a_release_with_other_rules_is_refused(self, tmp_path):
        done, before, after = self.add(tmp_path, "9.0.0", *OWN_RULES)
        assert done.returncode == 1 and "no rule set passes the probes" in done.stdout
        assert re.search(r"^  \+.*eps=3", done.stdout, re.M)
        assert "PART NOT ADDED" in done.stdout.splitlines()[-1]
        assert after["assigner"] == before["assigner"]
