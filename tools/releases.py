"""Fetching and unpacking a release, and reading its source."""

from __future__ import annotations

import ast
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Sequence

#: The packages of RT-DETR, D-FINE, DEIM, DETR, Deformable-DETR and DINO.
DETR_CHECKOUTS = "src", "engine", "models"

#: The packages that have known code, and the plugin whose table holds it.
PLUGINS = {
    **{name: name for name in ("detectron2", "maskrcnn_benchmark", "mmdet", "super_gradients")},
    **{name: name for name in ("torchmetrics", "torchvision", "ultralytics", "yolox")},
    "mmrotate": "mmdet",
    **dict.fromkeys(("transformers", "rfdetr", *DETR_CHECKOUTS), "detr"),
    "sam2": "sam",
    "segment_anything": "sam",
}


class Refusal(Exception):
    """Why a release is not added."""


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8")
    if done.returncode:
        raise Refusal(f"{command[0]} failed: {done.stderr.strip().splitlines()[-1:]}")
    return done.stdout


@dataclass
class Release:
    name: str
    #: For a commit, its date and its hash.
    version: str
    #: An archive or a checkout. Without one, pip fetches it.
    path: Path | None
    package: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def unpack(self, into: Path) -> Path:
        """Returns the folder that holds its package."""
        path = self.path or _download(f"{self.name}=={self.version}", into)
        if path.is_dir():
            commit, archive = self.version.rpartition("+")[2], into / "commit.tar"
            _run("git", "-C", path, "archive", "-o", archive, commit, *_patterns(path))
            path = archive
        try:
            shutil.unpack_archive(path, into, "zip" if path.suffix == ".whl" else None)
        except (OSError, EOFError) as error:
            raise Refusal(f"{path} cannot be unpacked: {error}") from None
        for start in (*into.glob("*/__init__.py"), *into.glob("*/*/__init__.py")):
            if start.parent.name in PLUGINS:
                self.package = start.parent.name
                return start.parents[1]
        raise Refusal(f"it has none of the packages {', '.join(sorted(PLUGINS))}")

    def beside(self, known: tuple[str, str] | None, given: Sequence[Release]) -> Release | None:
        """A known release, from the same checkout or from among those `given` if it can be."""
        if known is None:
            return None
        if known[0] == self.name and self.path and self.path.is_dir():
            return replace(self, version=known[1])
        return next((x for x in given if (x.name, x.version) == known), Release(*known, None))


def _patterns(checkout: Path) -> list[str]:
    """A DETR's scenes build its model from its own configuration."""
    return ["*.py", "configs"] if (checkout / "configs").is_dir() else ["*.py"]


def _download(requirement: str, into: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=into))
    options = "--quiet", "--no-deps", "--no-build-isolation", "--dest", folder
    _run(sys.executable, "-m", "pip", "download", *options, "--", requirement)
    return next(folder.iterdir())


def named(text: str, downloads: Path, history: Sequence[str] | None) -> list[Release]:
    path = Path(text).resolve() if Path(text).exists() else _download(text, downloads)
    if path.is_dir():
        which = ["--", *history] if history else ["-1"]
        commits = _run("git", "-C", path, "log", "--format=%cs+%h", "--abbrev=8", *which).split()
        if not commits:
            raise Refusal(f"no commit of {path} has changed {' '.join(history or ())}")
        return [Release(path.name, commit, path) for commit in commits]
    if not (found := re.match(r"(.+?)-(\d[^-]*?)(-.*\.whl|\.tar\.gz)$", path.name)):
        raise Refusal(f"{path} is not a wheel, an sdist or a git checkout")
    return [Release(found[1].replace("_", "-").lower(), found[2], path)]


def parsed(path: Path) -> list[ast.stmt]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(path.read_bytes(), str(path)).body if path.is_file() else []


def definitions(path: Path) -> dict[str, Any]:
    """A file's functions, methods and constants, by qualname."""
    found: dict[str, Any] = {}
    for node in parsed(path):
        if isinstance(node, ast.ClassDef):
            methods = (x for x in node.body if isinstance(x, ast.FunctionDef))
            found.update({f"{node.name}.{method.name}": method for method in methods})
        elif isinstance(node, ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            found[getattr(node.targets[0], "id", "")] = node
    return found


def locate(folder: Path, file: str, qualname: str) -> str | None:
    """The file that defines it: this one, or else another of its package."""
    text = f"def {qualname.split('.')[-1]}(".encode()
    for path in (folder / file, *sorted((folder / file.split("/")[0]).rglob("*.py"))):
        if path.is_file() and text in path.read_bytes() and qualname in definitions(path):
            return path.relative_to(folder).as_posix()
    return None
