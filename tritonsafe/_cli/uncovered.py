"""Well-known detection frameworks that have no built-in plugin. None of them is imported."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

from tritonsafe._cli.survey import exists, package_of, recorded_version
from tritonsafe._cli.verdict import Obstacle, Verdict

NOT_COVERED = "not covered"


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
    Framework("mmdet3d", "mmdet3d.models", base="mmdet"),
    Framework("mmtrack", "mmtrack.models", base="mmdet"),
    Framework("NanoDet", "nanodet.model"),
    Framework("OpenPCDet", "pcdet.models"),
    Framework("PaddleDetection", "ppdet.modeling", uses_torch=False),
    Framework("TensorFlow Object Detection", "object_detection.model_lib", uses_torch=False),
    Framework("YOLOv6", "yolov6.models"),
]


def uncovered(plugins: Sequence[dict[str, Any]], obstacle: Obstacle | None) -> Iterator[Verdict]:
    """Those on the path, unless a plugin has their name or a patch in their package."""
    claimed = {plugin["name"].lower().replace("-", "_") for plugin in plugins}
    patches = (patch for plugin in plugins for patch in plugin["patches"])
    # Many a checkout has a copy of `reduce_dict`, whose patch covers none of its detection code.
    claimed.update(package_of(x) for x in patches if not x["target"].endswith(":reduce_dict"))
    for framework in FRAMEWORKS:
        package = framework.module.partition(".")[0]
        if package not in claimed and exists(framework.module):
            packages = {package: recorded_version(package)}
            reasons, action = _what_helps(framework, package, obstacle)
            yield Verdict(framework.name, packages, NOT_COVERED, reasons, action)


def _what_helps(
    framework: Framework, package: str, obstacle: Obstacle | None
) -> tuple[list[str], str]:
    if not framework.uses_torch:
        reason = "It does not use torch, so tritonsafe cannot protect its runs"
        return [reason], "Find crowded, empty and faulty images with `tritonsafe scan`."
    reasons = ["It has no plugin, so a crowded image can still overflow memory"]
    if obstacle:
        return [*reasons, obstacle.why], obstacle.action
    if framework.base:
        reasons.append(f"What it calls in {framework.base} is as protected as {framework.base} is")
    reasons.append("If a run dies of an error, its batch is still named")
    command = f"tritonsafe run --guard {package} train.py"
    return reasons, f"Train with `{command}`, which repairs empty tensors and misplaced indices."
