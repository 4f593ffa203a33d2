"""Where the paths in a YOLO yaml lead: for ultralytics, and after the data set has moved."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
import sys
from itertools import takewhile

from tritonsafe._scan import files, images
from tritonsafe._scan.errors import Unreadable
from tritonsafe._scan.findings import Log
from tritonsafe._scan.formats import yaml_file, yolo_layout

_SPLIT = re.compile(r"(train)(?:ing)?|(val)(?:id(?:ation)?)?|(test)(?:ing)?")
_CONFIG = {"win32": "~/AppData/Roaming", "darwin": "~/Library/Application Support"}


def _datasets_dir() -> str:
    """ultralytics' setting. Older releases keep it in a yaml, and add no folder to the variable."""
    home = _CONFIG.get(sys.platform) or os.environ.get("XDG_CONFIG_HOME", "~/.config")
    chosen = os.environ.get("YOLO_CONFIG_DIR")
    for folder in filter(None, (os.path.join(chosen or home, "Ultralytics"), chosen)):
        for name in ("settings.json", "settings.yaml"):  # JSON is YAML
            with contextlib.suppress(Unreadable, TypeError, KeyError):
                path = os.path.expanduser(os.path.join(folder, name))
                return str(yaml_file.read(path)["datasets_dir"])
    return "datasets"


def _words(path: str) -> list[str]:
    """Its parts from the last to the first, with one spelling of each split."""
    parts = [part for part in path.lower().replace("\\", "/").split("/") if part.strip(".")]
    return [m[m.lastindex or 0] if (m := _SPLIT.fullmatch(p)) else p for p in reversed(parts)]


def is_there(place: str) -> bool:
    return os.path.isfile(place) or yolo_layout.exists(place)


class Paths:
    """`root` is the yaml's `path`. A data set that has moved is searched for under `home`."""

    def __init__(self, yaml: str, root: str, home: str) -> None:
        self.here, self.root, self.home = os.path.dirname(yaml), root, home

    def as_loaded(self, written: str, is_listed: bool) -> str:
        """The one place where ultralytics looks, when it is started in the current folder."""
        root = self.root or self.here
        if not os.path.exists(root):
            root = os.path.join(_datasets_dir(), root)
        place = os.path.abspath(os.path.join(root, written))
        # Roboflow writes ../train/images for a folder that lies beside the yaml.
        if written.startswith("../") and not is_listed and not os.path.exists(place):
            return os.path.abspath(os.path.join(root, written[3:]))
        return place

    def nearby(self, written: str) -> str:
        """Where other tools would look, or where it is if it has moved along with its yaml."""
        root, written = self.root.replace("\\", "/"), written.replace("\\", "/")
        bases = (self.here, os.curdir, "datasets") if root else ()
        roots = [*(os.path.join(base, root) for base in bases), self.here]
        spellings = [written, written[3:]] if written.startswith("../") else [written]
        places = (os.path.abspath(os.path.join(root, s)) for root in roots for s in spellings)
        return next(filter(is_there, places), "")

    @functools.cached_property
    def _candidates(self) -> dict[str, list[str]]:
        """Each folder of images that has labels, and each text file that may list images."""
        found = set()
        for folder, _, paths in files.walk(self.home, Log()):
            texts, twin = files.label_texts(paths), yolo_layout.images_for(folder)
            if twin != folder or texts:
                found.add(twin)
            if twin == folder and not files.ending(paths, *images.SUFFIXES):
                found.update(texts)
        return {path: _words(path) for path in found}

    def search(self, written: str) -> str:
        """The one path that ends most like `written`, and is not another split's. Or ""."""
        words = _words(f"{self.root}/{written}")

        def split(words: list[str]) -> set[str]:
            return set(words[:2]) & {"train", "val", "test"}

        likeness = {
            path: sum(takewhile(bool, map(operator.eq, own, words)))
            for path, own in self._candidates.items()
            if split(own) == split(words)
        }
        most = max(likeness.values(), default=0)
        best = [path for path, count in likeness.items() if count == most]
        return best[0] if most and len(best) == 1 else ""
