"""Putting into words why tensors will not stack."""

from __future__ import annotations

from typing import Sequence

_LISTED = 4


def explain_shapes(shapes: Sequence[Sequence[int]], noun: str = "sample") -> str:
    """Which items have which of these differing shapes, and the likely cause."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for number, shape in enumerate(shapes):
        groups.setdefault(tuple(shape), []).append(number)
    parts = []
    for shape, numbers in groups.items():
        subject, verb = (f"{noun}s", "have") if len(numbers) > 1 else (noun, "has")
        listed = _some([str(number) for number in numbers], ", ")
        parts.append(f"{subject} {listed} {verb} shape {shape}")
    return f"{_some(parts, '; ')}. {likely_cause(list(groups))}"


def _some(items: Sequence[str], separator: str) -> str:
    if len(items) > _LISTED:
        items = [*items[:_LISTED], "..."]
    return separator.join(items)


def likely_cause(shapes: Sequence[tuple[int, ...]]) -> str:
    shapes = [shape for shape in shapes if shape != (0,)]
    if len({len(shape) for shape in shapes}) > 1:
        return "The ranks differ: a grey image may have no channel axis, or one box no row axis."
    ragged = {axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1}
    if len(shapes[0]) == 3 and ragged in ({0}, {2}):
        (axis,) = ragged
        if {shape[axis] for shape in shapes} <= {1, 3, 4}:
            return (
                "If these are images, some are grey or have alpha: convert each to RGB on loading."
            )
    if ragged <= {0}:
        return "They look like one row for each object, which a plain stack cannot hold."
    return "If these are images, a resize or a pad is missing from the transforms."
