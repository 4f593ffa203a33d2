"""Listing and reading files. Paths are strings, which cost less than pathlib's."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable, Iterator

from tritonsafe_scan.errors import Unreadable, expected

IMAGES = (
    *(".avif", ".bmp", ".dng", ".heic", ".heif", ".jp2", ".jpeg"),
    *(".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"),
)
_NO_LABELS = re.compile(r"(classes|readme(\..*)?)\.txt$", re.IGNORECASE)


def ending(names: Iterable[str], *suffixes: str) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]


def label_texts(paths: Iterable[str]) -> list[str]:
    """The .txt files, but for those that labelling tools leave among the labels."""
    return [path for path in ending(paths, ".txt") if not _NO_LABELS.match(os.path.basename(path))]


def stem(path: str) -> str:
    return path.rpartition(".")[0]


def is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def listing(folder: str) -> tuple[list[str], list[str]]:
    """The paths of the folders and the files in `folder`, in order, without hidden ones."""
    folders, files = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name == "lost+found":
                    continue
                if entry.is_dir():
                    folders.append(entry.path)
                elif entry.is_file() or not os.path.exists(entry):  # a broken link, but no pipe
                    files.append(entry.path)
    except OSError as error:
        raise Unreadable(str(error.filename), str(error.strerror)) from None
    return sorted(folders), sorted(files)


def walk(root: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk` through links, but with whole paths, and it raises on a loop or an error."""
    waiting: list[tuple[str, tuple[str, ...]]] = [(root, ())]
    while waiting:
        folder, above = waiting.pop()
        real = os.path.realpath(folder)
        if real in above:
            raise Unreadable(folder, f"symbolic links lead in a loop back to {real}")
        folders, files = listing(folder)
        yield folder, folders, files
        waiting += [(inner, (*above, real)) for inner in reversed(folders)]


def under(root: str) -> list[str]:
    """Every file at any depth, or none if there is no such folder."""
    return [file for _, _, files in walk(root) for file in files] if os.path.isdir(root) else []


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        raise Unreadable(path, str(error.strerror)) from None


def read_text(path: str) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise undecodable(path, error) from None


def undecodable(path: str, error: UnicodeDecodeError) -> Unreadable:
    line = error.object.count(b"\n", 0, error.start) + 1
    return Unreadable(path, f"line {line}", f"{error.reason}; save the file as UTF-8")


def rows(path: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the words of each line that is not blank."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if words := line.split():
            yield number, words


def is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def numbers(path: str, line: int, words: list[str]) -> list[float]:
    try:
        return list(map(float, words))
    except ValueError:
        word = next(word for word in words if not is_number(word))
        raise Unreadable(path, f"line {line}", expected("a number", word)) from None


def image_size(path: str) -> tuple[int, int]:
    """The width and height in an image's header. They are not positive if it cannot be read."""
    import imagesize  # slow to import, and COCO and VOC do without

    try:
        width, height = imagesize.get(Path(path))  # a string could be taken for a URL
    except Exception:  # before version 2, whatever its parsers met
        return 0, 0
    return width, height


def shorten(paths: list[str]) -> tuple[str, list[str]]:
    """The deepest folder that holds all of `paths`, and their names from there."""
    folder = os.path.commonpath([os.path.dirname(path) for path in (min(paths), max(paths))])
    start = len(os.path.join(folder, ""))
    return folder, [path[start:] for path in paths]
