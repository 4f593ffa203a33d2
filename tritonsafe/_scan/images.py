"""What an image file's first and last bytes tell. No pixel is decoded."""

from __future__ import annotations

import mmap
import os
import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

SUFFIXES = (
    *(".avif", ".bmp", ".dng", ".heic", ".heif", ".jp2", ".jpeg"),
    *(".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"),
)
_FORMATS = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<bmp>BM)|(?P<webp>RIFF....WEBP)|(?P<gif>GIF8)"
    rb"|(?P<tiff>II[*+]\0|MM\0[*+])|(?P<other>....(?:ftyp|jP  )|\xff\x4f\xff\x51)",
    re.DOTALL,
)
CUT = "the image file is cut short"


class Header(NamedTuple):
    format: str = ""
    #: Why the file cannot be loaded.
    fault: str = ""
    #: The width and height, which are not positive if unknown.
    size: tuple[int, int] = (0, 0)


def size(path: str) -> tuple[int, int]:
    import imagesize  # slow to import, and labels without their images do without

    try:
        width, height = imagesize.get(Path(path))  # a string could be taken for a URL
    except Exception:  # before version 2, whatever its parsers met
        return 0, 0
    return width, height


def _has_end(file: BinaryIO, kind: str) -> bool:
    """For a file with other bytes at its end, as phones and some editors add."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if kind == "png":
            return data.rfind(b"IEND") >= 0
        at = 2  # A thumbnail has an end of its own, so step over the segments up to the pixels.
        while data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] != b"\xda":
            is_padding = data[at + 1 : at + 2] == b"\xff"
            at += 1 if is_padding else 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        return data.find(b"\xff\xd9", at) >= 0


def _is_whole(file: BinaryIO, kind: str, start: bytes) -> bool:
    length = file.seek(0, os.SEEK_END)
    if kind == "bmp":  # some writers count padding that they leave out
        return int.from_bytes(start[2:6], "little") <= length + 3
    if kind == "webp":
        return int.from_bytes(start[4:8], "little") + 8 <= length
    if kind == "tiff" and b"*" in start[:4]:  # most writers put its table last
        return int.from_bytes(start[4:8], "little" if start[:1] == b"I" else "big") < length
    if kind not in ("jpeg", "png"):
        return True
    file.seek(max(0, length - 8))
    end = file.read(8)
    is_usual = end.endswith(b"\xff\xd9") if kind == "jpeg" else end.startswith(b"IEND")
    return is_usual or _has_end(file, kind)


def inspect(path: str) -> Header:
    try:
        if not os.path.isfile(path):  # a pipe would never open
            return Header(fault="the image file is missing")
        with open(path, "rb", buffering=0) as file:
            if not (start := file.read(16)):
                return Header(fault="the image file is empty")
            if not (match := _FORMATS.match(start)):
                is_expected = path.lower().endswith(SUFFIXES)
                return Header(fault="the file is not an image" if is_expected else "")
            kind = str(match.lastgroup)
            return Header(kind, "" if _is_whole(file, kind, start) else CUT, size(path))
    except OSError as error:
        return Header(fault=f"the image file cannot be read ({error.strerror})")
