"""Detection code that no plugin covers: well-known frameworks, and the assigners of checkouts.

None of it is imported.
"""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple, Sequence

from tritonsafe._cli.survey import Survey, exists, package_of, recorded_version, users_modules
from tritonsafe._cli.verdict import DETR_CHECKOUTS, Obstacle, Verdict, no_patch_for
from tritonsafe._errors import parse

NOT_COVERED = "not covered"

#: These plugins find parts of anybody's checkout, so they do not answer for the rest of it.
_FOR_CHECKOUTS = DETR_CHECKOUTS, "yolov5"

_CLASS_NAME = re.compile("Matcher|Assigner")
_COMPARES_OBJECTS = re.compile(r"linear_sum_assignment|(\b|_)[cdg]?iou", re.IGNORECASE)
_ENTRY_POINTS = "forward", "__call__", "assign"


class Framework(NamedTuple):
    name: str
    #: One of its modules, since any project or folder may have the name of its package.
    module: str
    #: The framework with a plugin that it is built on.
    base: str | None = None
    uses_torch: bool = True


FRAMEWORKS = [
    Framework("AdelaiDet", "adet.modeling", base="detectron2"),
    Framework("cvpods", "cvpods.modeling"),
    Framework("DAMO-YOLO", "damo.detectors"),
    Framework("detrex", "detrex.modeling", base="detectron2"),
    Framework("effdet", "effdet.anchors"),
    Framework("GroundingDINO", "groundingdino.models"),
    Framework("IceVision", "icevision.models"),
    Framework("LibreYOLO", "libreyolo.models"),
    Framework("lightly-train", "lightly_train._task_models"),
    Framework("Mask2Former", "mask2former.modeling", base="detectron2"),
    Framework("mmdet3d", "mmdet3d.models", base="mmdet"),
    Framework("mmtrack", "mmtrack.models", base="mmdet"),
    Framework("MONAI", "monai.apps.detection"),
    Framework("NanoDet", "nanodet.model"),
    Framework("OpenPCDet", "pcdet.models"),
    Framework("PaddleDetection", "ppdet.modeling", uses_torch=False),
    Framework("SAM 3", "sam3.model"),
    Framework("TensorFlow Object Detection", "object_detection.model_lib", uses_torch=False),
    Framework("YOLOv6", "yolov6.models"),
]


def unpatched_assigners(surveys: Sequence[Survey]) -> dict[str, list[str]]:
    """By package, the classes in the user's checkouts that assign objects and have no patch."""
    frameworks = [each for each in surveys if each.plugin["name"] not in _FOR_CHECKOUTS]
    known_packages = {package for each in frameworks for package in each.packages}
    targets = [patch["target"] for each in surveys for patch in each.plugin["patches"]]
    patched_classes = {target.rpartition(".")[0] for target in targets}
    found: dict[str, list[str]] = {}
    for module, place in users_modules():
        package = module.partition(".")[0]
        if package in known_packages:
            continue
        for name in _assigners_in(Path(f"{place}.py")):
            if f"{module}:{name}" not in patched_classes:
                found.setdefault(package, []).append(name)
    return found


def _assigners_in(path: Path) -> Iterator[str]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if not (_CLASS_NAME.search(text) and _COMPARES_OBJECTS.search(text)):
            return
        tree = parse(text, str(path))
    except (OSError, SyntaxError, ValueError):
        return
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and _CLASS_NAME.search(node.name):
            methods = {each.name for each in node.body if isinstance(each, ast.FunctionDef)}
            if methods.intersection(_ENTRY_POINTS):
                yield node.name


def uncovered(
    surveys: Sequence[Survey],
    verdicts: Sequence[Verdict],
    obstacle: Obstacle | None,
    unpatched: Mapping[str, list[str]],
) -> Iterator[Verdict]:
    """The frameworks on the path with no plugin, and the `unpatched` packages with no verdict."""
    plugins = [each.plugin for each in surveys if each.plugin["name"] not in _FOR_CHECKOUTS]
    claimed = {plugin["name"].lower().replace("-", "_") for plugin in plugins}
    claimed.update(package_of(patch) for plugin in plugins for patch in plugin["patches"])
    frameworks = {}
    for framework in FRAMEWORKS:
        package = framework.module.partition(".")[0]
        if package not in claimed and exists(framework.module):
            frameworks[package] = framework
    judged = {package for verdict in verdicts for package in verdict.packages}
    for package in sorted(unpatched.keys() - judged):
        frameworks.setdefault(package, Framework(package, package))
    for package, framework in frameworks.items():
        packages = {package: recorded_version(package)}
        reasons, action = _what_helps(framework, package, unpatched.get(package), obstacle)
        yield Verdict(framework.name, packages, NOT_COVERED, reasons, action)


def _what_helps(
    framework: Framework, package: str, classes: list[str] | None, obstacle: Obstacle | None
) -> tuple[list[str], str]:
    if not framework.uses_torch:
        reason = "It does not use torch, so tritonsafe cannot protect its runs"
        return [reason], "Find crowded, empty and faulty images with `tritonsafe scan`."
    reasons = ["It has no plugin, so a crowded image can still overflow memory"]
    if classes:
        reasons = [no_patch_for(classes)]
    if obstacle:
        return [*reasons, obstacle.why], obstacle.action
    if framework.base:
        reasons.append(f"What it calls in {framework.base} is as protected as {framework.base} is")
    reasons.append("If a run dies of an error, its batch is still named")
    command = f"tritonsafe run --guard {package} train.py"
    return reasons, f"Train with `{command}`, which repairs empty tensors and misplaced indices."
