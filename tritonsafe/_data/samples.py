"""Reading a sample's index and name, as small values that may be kept."""

from __future__ import annotations

import operator
import re
from pathlib import PurePath
from typing import Any, Callable

import numpy as np
import torch

from tritonsafe._reporting.samples import Sample

#: Nothing is kept of a batch that has more samples.
MOST_SAMPLES = 1024

#: The fields that hold the name of a sample's file, the likeliest first.
NAME_FIELDS = "im_file", "img_path", "image_path", "file_name", "filename", "image_file", "path"

LONGEST_TEXT = 1024

#: The attribute is quicker than the device's type, but torch 1.10 lacks it.
is_cpu: Callable[[Any], bool] = (
    operator.attrgetter("is_cpu")
    if hasattr(torch.Tensor, "is_cpu")
    else lambda x: x.device.type == "cpu"
)

_FILE = re.compile(
    r".+\.(jpe?g|png|bmp|tiff?|webp|gif|p[bgp]m|jp2|avif|heic|dng|exr|dcm|nii(\.gz)?|np[yz]|pt)",
    re.IGNORECASE | re.DOTALL,
)


def best_named(loaded: Sample, listed: Sample) -> Sample:
    """`loaded`, with the name from the data set's list unless it carries its own file's."""
    has_file = loaded.name and not loaded.name.startswith("image_id ")
    return loaded if has_file else loaded._replace(name=listed.name or loaded.name)


def on_host(value: Any) -> bool:
    """Whether it is an array whose values can be read with no sync, and with no subclass's code."""
    if type(value) is torch.Tensor:
        return is_cpu(value) and value.layout is torch.strided
    return type(value) is np.ndarray and not value.dtype.hasobject


def plain(key: Any) -> Any:
    """A sampler may give NumPy's integers, or tensors."""
    return key.tolist() if isinstance(key, (np.generic, np.ndarray, torch.Tensor)) else key


def small_key(key: Any) -> Any:
    """A copy of a sampler's index, if it is a number, a short text or a few of those. Else None."""
    if issubclass(type(key), np.generic) or (on_host(key) and not key.shape):
        key = key.item()
    if type(key) in (tuple, list) and len(key) <= 8:
        return type(key)(None if type(x) in (tuple, list) else small_key(x) for x in key)
    return key if type(key) in (int, bool, float) else short_text(key)


def small_keys(indices: Any, is_batched: bool) -> list[Any]:
    """A copy of what a sampler gave for one batch. It is empty for too many, or a generator."""
    if not is_batched:
        return [small_key(indices)]
    is_sequence = type(indices) in (list, tuple, range) or (on_host(indices) and indices.ndim == 1)
    if not is_sequence or len(indices) > MOST_SAMPLES:
        return []
    keys = indices.tolist() if on_host(indices) else indices
    return [key if type(key) is int else small_key(key) for key in keys]


def short_text(value: Any) -> str | None:
    """The text of a string or a path, unless it is too long for a name."""
    if not issubclass(type(value), (str, PurePath)):
        return None
    text = str.__str__(value) if isinstance(value, str) else PurePath.__str__(value)
    return text if 0 < len(text) <= LONGEST_TEXT else None


def file_name(value: Any) -> str | None:
    """The value as text, if it looks like the name of an image's file."""
    text = short_text(value)
    return text if text and _FILE.fullmatch(text) else None


def name_in(value: Any) -> str | None:
    """That of a value which is a file's name, or one sample's record."""
    if issubclass(type(value), dict):
        return next(filter(None, (short_text(dict.get(value, x)) for x in NAME_FIELDS)), None)
    return file_name(value)
