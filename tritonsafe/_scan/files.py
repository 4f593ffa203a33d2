"""Listing and reading files. Paths are strings, which cost less than pathlib's."""

from __future__ import annotations

import os
import re
from collections import deque
from typing import Iterable, Iterator

from tritonsafe._scan.errors import TooDeep, Unreadable, expected
from tritonsafe._scan.findings import Log, Note

#: The most bytes of one image's labels, or of a list of images.
MOST_TEXT = 2**29
#: How much of a file is read to tell whether it holds labels.
HEAD = 2**16
#: The most levels of folders. The time to resolve one path grows with the square of its depth.
_MOST_LEVELS = 100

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


def listing(folder: str, log: Log) -> tuple[list[str], list[str]]:
    """The paths of the folders and the files in `folder`, in order, without hidden ones."""
    folders, files = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name == "lost+found":
                    continue
                if entry.is_symlink() and not os.path.exists(entry):
                    files.append(entry.path)  # its reader will say so
                elif entry.is_dir():
                    folders.append(entry.path)
                elif entry.is_file():  # no pipe
                    files.append(entry.path)
    except OSError as error:
        log.malformed(folder, [Unreadable(folder, str(error.strerror))])
    return sorted(folders), sorted(files)


def walk(root: str, log: Log) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk` through links, with whole paths. Each folder comes once, and links come last."""
    waiting, seen, again = deque([root]), set(), []
    while waiting:
        folder = waiting.pop()
        levels = folder[len(root) :].strip(os.sep).split(os.sep)
        if len(levels) > _MOST_LEVELS:
            outermost = os.path.join(root, levels[0])
            raise TooDeep(f"{outermost}: folders are nested more than {_MOST_LEVELS} deep")
        if (real := os.path.realpath(folder)) in seen:
            again.append(folder)
            continue
        seen.add(real)
        folders, files = listing(folder, log)
        yield folder, folders, files
        links = set(filter(os.path.islink, folders))
        waiting.extend(inner for inner in reversed(folders) if inner not in links)
        waiting.extendleft(sorted(links))
    note = Note("skipped", f"Links to folders that were already read: {len(again):,}", again)
    if again and note not in log.notes:
        log.notes.append(note)


def under(root: str, log: Log) -> list[str]:
    """Every file at any depth, or none if there is no such folder."""
    return [file for *_, files in walk(root, log) for file in files] if os.path.isdir(root) else []


def head(path: str, count: int = HEAD) -> bytes:
    """The start of a file that may hold anything, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read(count)
    except OSError:
        return b""


def first_row(path: str) -> list[str]:
    lines = head(path).decode("utf-8-sig", "replace").lstrip().splitlines()
    return lines[0].split() if lines else []


def read_bytes(path: str, most: int = MOST_TEXT) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if (size := os.fstat(file.fileno()).st_size) > most:
                raise Unreadable(path, f"has {size:,} bytes, and the limit is {most >> 20:,} MiB")
            return file.read()
    except OSError as error:
        raise Unreadable(path, str(error.strerror)) from None


def read_text(path: str, most: int = MOST_TEXT) -> str:
    try:
        return read_bytes(path, most).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise undecodable(path, error) from None


def undecodable(path: str, error: UnicodeDecodeError) -> Unreadable:
    line = error.object.count(b"\n", 0, error.start) + 1
    return Unreadable(path, f"line {line}", f"{error.reason}; save the file as UTF-8")


def lines(path: str, errors: list[Unreadable]) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. A file that cannot be read has none."""
    try:
        text = read_text(path)
    except Unreadable as error:
        errors.append(error)
    else:
        yield from ((n, line) for n, line in enumerate(text.splitlines(), 1) if line.strip())


def is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def is_mostly_numbers(words: list[str]) -> bool:
    """Whether a row may be a label, well formed or not."""
    return 2 * sum(map(is_number, words)) > len(words)


def numbers(path: str, line: int, words: list[str]) -> list[float]:
    try:
        return list(map(float, words))
    except ValueError:
        word = next(word for word in words if not is_number(word))
        raise Unreadable(path, f"line {line}", expected("a number", word)) from None


def shorten(paths: list[str]) -> tuple[str, list[str]]:
    """The deepest folder that holds all of `paths`, and their names from there."""
    folder = os.path.commonpath([os.path.dirname(path) for path in (min(paths), max(paths))])
    start = len(os.path.join(folder, ""))
    return folder, [path[start:] for path in paths]
