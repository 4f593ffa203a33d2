"""The loader's steps on the points of polygons, each called on its own, in any release."""

import inspect

import numpy as np

from plugins.common.scenarios.helpers import yolo_module

SIZE = 96, 64


def exactly(array):
    """All that a later step could see of it, with the signs of its zeros."""
    return str(array.dtype), array.shape, array.strides, array.tobytes()


def resampled(polygons, length):
    given = list(polygons)
    result = yolo_module("utils.ops").resample_segments(given, length)
    return result is given, [(x is old, *exactly(x)) for x, old in zip(result, polygons)]


def warped(polygons, matrix, size=SIZE, is_rotated=False):
    transform = yolo_module("data.augment").RandomPerspective()
    transform.size, transform.preserve_obb = size, is_rotated
    takes_size = "size" in inspect.signature(transform.apply_segments).parameters
    result = transform.apply_segments(polygons, matrix, *[size] * takes_size)
    return [exactly(x) for x in (*result, polygons)]


def case_resampling():
    chance, found = np.random.default_rng(0), []
    for length in (2, 3, 7, 100, 1000, 1301):
        corners = [1, 2, length, length + 1, length - 1, max(1, length - 2)]
        corners += chance.integers(1, min(length, 60), 40).tolist()
        for dtype, scale in (("f4", 1), ("f4", 1e4), ("f8", 640)):
            polygons = [(chance.normal(size=(x, 2)) * scale).astype(dtype) for x in corners]
            found.append(resampled(polygons, length))
        found.append(resampled([x.round(-3) for x in polygons], length))  # it has -0.0
    return found


def _scattered(chance, count, points):
    """Small and large. They cross themselves, and lie in the image, on its edges and beyond."""
    around = chance.uniform(-1, 1, (count, points, 2)) * chance.choice([0, 2, 9, 99], (count, 1, 1))
    return (around + chance.uniform(-30, 120, (count, 1, 2))).astype(np.float32)


def case_warping():
    chance, found = np.random.default_rng(0), []
    for seed in range(48):
        polygons = _scattered(chance, 60, [1, 3, 4, 30, 1000, 5][seed % 6])
        matrix = np.eye(3)
        if seed % 4 == 0:
            polygons = (polygons // 8 * 8) + 0.0  # many are exactly on an edge
        else:
            matrix[:2] += chance.normal(size=(2, 3)) * (0.3, 0.3, 9)
            matrix[2, :2] = chance.normal(size=2) * [0, 0, 0.001, 0.02][seed % 4]
        if seed % 5 == 0:
            polygons = np.stack([np.asfortranarray(x) for x in polygons])  # as the loader has them
        if seed % 7 == 3:
            polygons = polygons.astype(np.float64)
        matrix = matrix.astype(np.float64 if seed % 11 == 5 else np.float32)
        found.append(warped(polygons, matrix, is_rotated=seed % 9 == 1))
    return found
