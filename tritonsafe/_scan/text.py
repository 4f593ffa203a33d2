"""The report as lines for a person."""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict
from typing import Any, Iterator, Sequence

from tritonsafe._scan.findings import DROPPED, FATAL, KINDS, MALFORMED, MISREAD
from tritonsafe._scan.labels import use_of

_VERBS = {DROPPED: "Dropped by", MISREAD: "Misread by", FATAL: "Fatal to"}
#: An image is listed as large past so many times the median's area, or past so many pixels.
_LARGE_RATIO, _LARGE_AREA = 4, 50_000_000


def _count(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def _totals(part: dict[str, Any]) -> str:
    return f"{_count(part['images'], 'image')}, {_count(part['boxes'], 'box', 'boxes')}"


def _bytes(number: int) -> str:
    if number >= 1e9:
        return f"{number / 1e9:,.1f} GB"
    return f"{number / 1e6:,.0f} MB" if number >= 1e6 else "< 1 MB"


def _first(names: Sequence[str], top: int) -> Iterator[str]:
    yield from (f"    {name}" for name in names[:top])
    if len(names) > top > 0:
        yield f"    and {len(names) - top:,} more"


def _with_counts(images: list[dict[str, Any]]) -> list[str]:
    width = len(f"{images[0]['boxes']:,}")
    return [f"{image['boxes']:>{width},}  {image['name']}" for image in images]


def _largest(images: list[dict[str, Any]], median: dict[str, Any]) -> Iterator[str]:
    sides = "{width:,} x {height:,}".format_map
    usual = min(_LARGE_RATIO * median["width"] * median["height"], _LARGE_AREA)
    if large := [image for image in images if image["width"] * image["height"] > usual]:
        yield f"  Largest images, where the median is {sides(median)} px:"
        column = max(len(sides(image)) for image in large)
        yield from (f"    {sides(image):>{column}}  {image['name']}" for image in large)


def _at(finding: dict[str, Any]) -> str:
    """The name, the file where that is another, and the first places."""
    name, file, places = finding["name"], finding["file"], finding["places"]
    more = [f"and {len(places) - 3:,} more"] if len(places) > 3 else []
    where = [] if file.endswith((name, ".json")) else [file]
    details = ", ".join([*where, *places[:3], *more])
    return f"{name}  ({details})" if details else name


def _findings(kind: str, found: list[dict[str, Any]], top: int) -> Iterator[str]:
    if kind == MALFORMED:  # each has a reason of its own
        yield f"  Malformed labels: {len(found):,}"
        yield from _first([f"{_at(finding)}: {finding['reason']}" for finding in found], top)
        return
    by_cause = defaultdict(list)
    for finding in found:
        by_cause[" and ".join(finding["frameworks"]), finding["reason"]].append(finding)
    for (frameworks, reason), own in by_cause.items():
        yield f"  {_VERBS[kind]} {frameworks}: {reason} ({len(own):,})"
        yield from _first([_at(finding) for finding in own], top)


def _faults(faults: dict[str, list[dict[str, Any]]], top: int) -> Iterator[str]:
    for kind in filter(faults.get, KINDS):
        yield from _findings(kind, faults[kind], top)
    for kind, images in faults.items():
        if kind in KINDS:
            continue
        title = "Empty images" if kind == "empty" else f"{kind.capitalize()} boxes"
        if not images:
            yield f"  {title}: none"
        elif kind == "empty":
            yield f"  {title}: {len(images):,}"
            yield from _first([image["name"] for image in images], top)
        else:
            boxes = sum(image["boxes"] for image in images)
            yield f"  {title}: {boxes:,} in {_count(len(images), 'image')}"
            yield from _first(_with_counts(images), top)


def _notes(notes: list[dict[str, Any]], top: int) -> Iterator[str]:
    for note in notes:
        yield f"  {note['text']}"
        yield from _first(note["names"], top)


def _cap(cap: dict[str, Any]) -> Iterator[str]:
    limit, _, advice = cap["text"].partition(": ")
    images, recall = _count(cap["images"], "image"), math.floor(cap["recall"] * 1000) / 10
    yield f"  Over {limit}: {images}, which caps recall at {recall}%. To mend:"
    yield from (f"    {step}" for step in advice.split("; "))


def _memory(steps: list[dict[str, Any]], size: int) -> Iterator[str]:
    rows = [(f"Memory at {size:,} px, estimated", "images x boxes", "stock", "with tritonsafe")]
    for step in steps:
        stage = "" if step["stage"] == "training" else f" in {step['stage']}"
        name = f"{'*' if step['installed'] else ' '} {step['family']}: {step['step']}{stage}"
        batch = f"{step['images']:,} x {step['most_boxes']:,}"
        if step["mosaic"]:
            batch = f"mosaics, {batch}"
        ours = step["tritonsafe_bytes"]
        rows.append(
            (
                name,
                batch,
                _bytes(step["stock_bytes"]),
                "rescued" if ours is None else _bytes(ours),
            )
        )
    first, *others = (max(map(len, column)) for column in zip(*rows))
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(first), *map(str.rjust, cells, others)])


def _split(split: dict[str, Any], top: int) -> Iterator[str]:
    shapes = "" if split["shapes"] == "boxes" else f", as {split['shapes']}"
    classes = _count(split["classes"], "class", "classes")
    yield f"{split['name']}: {_totals(split)}, {classes}{shapes}"
    yield f"  In {split['source']}"
    if not split["has_images"]:
        yield "  The image files were not found, so they were not checked."
    for loaded in split["loaded"]:
        verb = "stops on a fault below, and would else load" if loaded["stops"] else "loads"
        yield f"  {loaded['framework']} {verb} {_totals(loaded)}"
    yield (
        "  Boxes an image: min {min:,}, median {median:,}, mean {mean:,.1f}, "
        "90% up to {p90:,}, 99% up to {p99:,}, max {max:,}"
    ).format(**split["boxes_per_image"])
    if crowded := split["most_crowded"][:top]:
        yield "  Most crowded:"
        yield from _first(_with_counts(crowded), top)
    if split["largest_images"]:
        yield from _largest(split["largest_images"], split["median_image"])
    yield from _faults(split["faults"], top)
    yield from _notes(split["notes"], top)
    for cap in split["caps"]:
        # Queries limit training too: a box that is matched to none is never learnt.
        if cap["cap"] == "queries" or use_of(split["name"]) != "train":
            yield from _cap(cap)
    if split["estimates"]:
        yield from _memory(split["estimates"], split["worst_batch"]["imgsz"])


def _for_format(split: dict[str, Any], kind: str) -> dict[str, Any]:
    """The split with only the caps and estimates of the frameworks that train on its format."""
    if kind in ("coco", "voc"):
        caps = [cap for cap in split["caps"] if cap["cap"] != "max_det"]
        steps = [step for step in split["estimates"] if "ultralytics" not in step["frameworks"]]
    else:
        # ultralytics has a converter for DOTA, and mmrotate has mmdet's assigners.
        trainers = {"ultralytics", "mmdet"} if kind == "dota" else {"ultralytics"}
        caps = [cap for cap in split["caps"] if cap["cap"] == "max_det"]
        steps = [step for step in split["estimates"] if trainers & set(step["frameworks"])]
    return {**split, "caps": caps, "estimates": steps}


def lines(report: dict[str, Any], top: int, all_frameworks: bool) -> Iterator[str]:
    splits = report["splits"]
    if not all_frameworks:
        splits = [_for_format(split, report["format"]) for split in splits]
    name = report["format"].upper()
    yield f"{name} labels: {_totals(report)}, in {_count(len(splits), 'split')}"
    yield from _notes(report["notes"], top)
    for split in splits:
        yield ""
        yield from _split(split, top)
    if report["boxes"]:
        yield ""
        if any(split["estimates"] for split in splits):
            yield from textwrap.wrap(f"* is installed. {report['estimates_cover']}", 100)
        if splits != report["splits"]:
            yield f"--all-frameworks adds the frameworks that seldom train on {name} labels."
        yield "For a measured figure, run `tritonsafe drill` with your training command."
