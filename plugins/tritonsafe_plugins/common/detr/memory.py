"""The stock code's peaks in bytes, as measured on a CPU in float32."""

from __future__ import annotations

#: What our matcher takes for each box and query of its own image.
_BLOCKS = 35


def matcher(queries: int, boxes: int) -> float:
    """`queries` are those of the whole batch, and `boxes` those that each is compared with."""
    return 64 * queries * boxes


def diagonal(matches: int, has_gradient: bool) -> float:
    return (96 if has_gradient else 56) * matches**2


def decoder(images: int, queries: int, width: int, layers: int, weights: float) -> float:
    """What a step takes from the decoder on, with its loss and its backward pass.

    `weights` is the bytes that a layer keeps for each pair of an image's queries. It has a margin,
    because too low a figure ends the run, and too high a one only slows a step. In nine steps
    of seven models it was 1.05 to 1.33 times the measured peak.
    """
    per_query = width * (160 * layers + 80) + weights * queries * (layers + 2)
    return 1.15 * images * queries * per_query


def denoising_groups(most: int) -> int:
    """Each group has two queries for each box of the fullest image."""
    return max(1, 100 // most) if most else 0


def loss(counts: list[int], queries: int, layers: int, classes: int) -> tuple[float, float]:
    """Stock's peak and ours for RT-DETR's whole loss. Stock keeps a matrix for each layer."""
    groups = denoising_groups(max(counts))
    matched, noised = sum(min(count, queries) for count in counts), sum(counts) * groups
    rows = len(counts) * ((layers + 1) * queries + layers * 2 * max(counts) * groups)
    scores = rows * (20 + 11 * classes)
    matrices = 50 * ((layers + 1) * matched**2 + layers * noised**2)
    stock = max(matcher(len(counts) * queries, sum(counts)), matrices + scores)
    return stock, max(_BLOCKS * queries * sum(counts), scores)


def grouped_matcher(counts: list[int], queries: int) -> tuple[float, float]:
    """Stock's peak and ours for rfdetr's before 1.9.2, where `queries` are those of all groups."""
    return 50 * len(counts) * queries * sum(counts), _BLOCKS * queries * sum(counts)
