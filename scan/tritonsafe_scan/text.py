"""The report as lines for a person."""

from __future__ import annotations

from typing import Any, Iterator, Sequence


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


def _faults(faults: dict[str, list[dict[str, Any]]], top: int) -> Iterator[str]:
    for kind, images in faults.items():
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


def _memory(batch: dict[str, Any]) -> Iterator[str]:
    yield f"  Worst batch: {_totals(batch)}, at {batch['imgsz']:,} px"
    rows = [("Assigner's memory, estimated", "stock", "with tritonsafe")]
    for row in batch["memory"]:
        rows.append((row["family"], _bytes(row["stock_bytes"]), _bytes(row["tritonsafe_bytes"])))
    first, second, third = (max(map(len, column)) for column in zip(*rows))
    for family, stock, ours in rows:
        yield f"    {family:<{first}}  {stock:>{second}}  {ours:>{third}}"


def _split(split: dict[str, Any], top: int) -> Iterator[str]:
    shapes = "" if split["shapes"] == "boxes" else f", as {split['shapes']}"
    classes = _count(split["classes"], "class", "classes")
    yield f"{split['name']}: {_totals(split)}, {classes}{shapes}"
    yield f"  In {split['source']}"
    yield (
        "  Boxes an image: min {min:,}, median {median:,}, mean {mean:,.1f}, "
        "90% up to {p90:,}, 99% up to {p99:,}, max {max:,}"
    ).format(**split["boxes_per_image"])
    if crowded := split["most_crowded"][:top]:
        yield "  Most crowded:"
        yield from _first(_with_counts(crowded), top)
    yield from _faults(split["faults"], top)
    yield from _notes(split["notes"], top)
    if split["worst_batch"]:
        yield from _memory(split["worst_batch"])


def lines(report: dict[str, Any], top: int) -> Iterator[str]:
    splits = report["splits"]
    name = report["format"].upper()
    yield f"{name} labels: {_totals(report)}, in {_count(len(splits), 'split')}"
    yield from _notes(report["notes"], top)
    for split in splits:
        yield ""
        yield from _split(split, top)
    if report["boxes"]:
        yield ""
        yield "Mosaic augmentation joins up to four images into one. The estimates leave that out."
        yield "On a GPU, a top-k assigner that needs under 512 MiB runs the stock code."
