"""Two calls of NumPy's in the loader that are slow only for the strides of what they are given.

Ours stand for those calls and not for ultralytics' code around them, so they serve any release.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace
from typing import Any, Callable, Iterator

import numpy as np
import torch

from tritonsafe.experimental import Call, Recognizer, Runner, Traits, occurrences, with_fallback
from tritonsafe.plugin import Mismatch
from tritonsafe_plugins.common.installed import Function, syntax_tree
from tritonsafe_plugins.common.memory import Array
from tritonsafe_plugins.ultralytics.outlines import has_negative_zero

#: For an array of fewer bytes, ours saves less than the runner costs.
_SMALLEST = 2**19

#: In `Instances.clip`.
CLIPS = "self.segments[..., 0].clip", "self.segments[..., 1].clip"


@dataclass(eq=False)
class ArrayCall(Call):
    """`function(array)`."""

    op = "strided_array"

    array: Array

    def stock(self) -> Any:
        return self.function(self.array)

    def peak_bytes(self) -> float:
        return self.array.nbytes

    def describe(self) -> str:
        return f"an array of {self.array.size:,} values"

    def comparable(self, result: Any) -> torch.Tensor:
        return torch.tensor(result)


@dataclass(eq=False)
class ClipCall(ArrayCall):
    """`array.clip(0, high)` of `(polygons, points)`. It gives some rows, and their new values."""

    high: int

    def stock(self) -> Any:
        return slice(None), self.array.clip(0, self.high)

    def comparable(self, result: Any) -> torch.Tensor:
        (rows, values), whole = result, self.array.copy()
        whole[rows] = values
        return torch.tensor(whole)


def _runner(ours: Callable[[Any, Traits], Any], probes: Callable[..., Any]) -> Runner[Any]:
    return Runner([ours], recognizer=Recognizer(probes, functions=lambda _: {}), has_trials=False)


def _is_large(array: Any, dtype: type) -> bool:
    return type(array) is np.ndarray and array.dtype == dtype and array.nbytes >= _SMALLEST


def _clip(call: ClipCall, _: Traits) -> Any:
    """Only the rows that it changes."""
    # As unsigned numbers, the bits of NaN and of any float that has a sign are the larger.
    largest = call.array.view(np.uint32).max(1)
    rows = np.flatnonzero(largest > np.float32(call.high).view(np.uint32))
    values = call.array[rows]
    if has_negative_zero(values):
        raise Mismatch("a point is at -0.0")
    return rows, values.clip(0, call.high, out=values)


def _clip_probes(call: ClipCall, *_: Any) -> Iterator[ClipCall]:
    values = [0, 1, 8], [-1, 0, 8], [0, 8, 9], [1, np.nan, np.inf]
    yield replace(call, array=np.array(values, np.float32), high=8)


_CLIPPING = _runner(_clip, _clip_probes)


def only_clips_in_place(function: Function) -> str | None:
    """Each of `CLIPS` must occur only as `x = x.clip(low, high)`."""
    tree = syntax_tree(function)
    assigned_to = {
        x.value.func: x.targets[0]
        for x in ast.walk(tree)
        if isinstance(x, ast.Assign) and len(x.targets) == 1
        if isinstance(x.value, ast.Call) and len(x.value.args) == 2 and not x.value.keywords
    }
    for text in CLIPS:
        for method in occurrences(tree, text):
            target = ast.dump(assigned_to.get(method, tree)).replace("Store()", "Load()")
            if not ast.dump(method).startswith(f"Attribute(value={target}"):
                return f"it does more with `{text}` than clip in place"
    return None


def clipping(method: Any) -> Any:
    """The handler of `coordinates.clip`, whose result is only assigned to `coordinates`."""
    values: Any = getattr(method, "__self__", None)
    if not (_is_large(values, np.float32) and values.ndim == 2 and values.flags.writeable):
        return method

    def clip(_: Function, low: Any, high: Any) -> Any:
        if not (type(low) is type(high) is int and 0 == low < high < 2**24):
            return method(low, high)
        rows, clipped = _CLIPPING.run(ClipCall(method, None, values, high))
        values[rows] = clipped
        return values  # which NumPy assigns to itself at no cost

    return with_fallback(clip, method)


def _unflipped(planes: Array) -> tuple[Array, list[int]]:
    """The `(height, width, 3)` image that `(3, height, width)` is a view of, and its steps."""
    steps = [-1 if stride < 0 else 1 for stride in planes.strides]
    return planes[:: steps[0], :: steps[1], :: steps[2]].transpose(1, 2, 0), steps


def _split(call: ArrayCall, _: Traits) -> Array:
    """OpenCV parts the channels with vector instructions, where NumPy moves a byte at a time."""
    import cv2  # it comes with ultralytics

    image, (channels, rows, columns) = _unflipped(call.array)
    planes: Array = np.empty(call.array.shape, np.uint8)
    cv2.split(image, list(planes[::channels]))
    if columns < 0:
        every_row = planes.reshape(-1, planes.shape[2])
        cv2.flip(every_row, 1, dst=every_row)
    return planes[:, ::-1].copy() if rows < 0 else planes


def _split_probes(call: ArrayCall, *_: Any) -> Iterator[ArrayCall]:
    planes = np.arange(240, dtype=np.uint8).reshape(2, 40, 3).transpose(2, 0, 1)
    return (replace(call, array=x) for x in (planes, planes[::-1, :, ::-1], planes[:, ::-1]))


_SPLITTING = _runner(_split, _split_probes)


def _planes(stock: Any, planes: Any, *args: Any, **options: Any) -> Any:
    is_image = _is_large(planes, np.uint8) and planes.ndim == len(planes) == 3
    if args or options or not (is_image and _unflipped(planes)[0].flags.c_contiguous):
        return stock(planes, *args, **options)
    return _SPLITTING.run(ArrayCall(stock, None, planes))


def making_contiguous(function: Any) -> Any:
    """The handler of `np.ascontiguousarray`, where it is given an image with its channels first."""
    return with_fallback(_planes, function) if function is np.ascontiguousarray else function
