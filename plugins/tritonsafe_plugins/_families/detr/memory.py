"""The stock code's peaks in bytes, as measured on a CPU in float32."""

from __future__ import annotations


def matcher(queries: int, boxes: int) -> float:
    """`queries` are those of the whole batch, and `boxes` those that each is compared with."""
    return 64 * queries * boxes


def diagonal(matches: int, has_gradient: bool) -> float:
    return (96 if has_gradient else 56) * matches**2


def decoder(images: int, queries: int, width: int, layers: int, weights: float) -> float:
    """What a step takes from the decoder on, with its loss and its backward pass.

    `weights` is the bytes that a layer keeps for each pair of an image's queries. It has a margin,
    because too low a figure ends the run, and too high a one only slows a step.
    """
    per_query = width * (160 * layers + 80) + weights * queries * (layers + 2)
    return 1.15 * images * queries * per_query
