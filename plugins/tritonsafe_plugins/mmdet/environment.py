"""What an mmdet installation lacks, found without importing it."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path

import numpy
import torch

_SETUPTOOLS = '"setuptools<80"'  # which still has pkg_resources


def _folder(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _source(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _assigned(path: Path, name: str) -> str:
    found = re.search(rf"^{name} = ['\"](.+?)['\"]", _source(path), re.M)
    return found[1] if found else ""


def _fault_of_mmcv(mmdet: Path) -> str | None:
    mmcv = _folder("mmcv")
    if mmcv is None or not any(mmcv.glob("_ext.*")):
        lack = "this mmcv has none" if mmcv else "mmcv is missing"
        return f"mmdet needs mmcv's compiled ops, and {lack}"
    version = _assigned(mmcv / "version.py", "__version__")
    least = _assigned(mmdet / "__init__.py", "mmcv_minimum_version")
    most = _assigned(mmdet / "__init__.py", "mmcv_maximum_version")
    if version and least and most and not _release(least) <= _release(version) < _release(most):
        return f"This mmdet needs an mmcv from {least} and under {most}, not {version}"
    return None


def _new_environment(is_v2: bool) -> str:
    """An mmcv fits only the torch that it was built for, so conda-forge must choose both."""
    mmcv = "mmcv-full=1.7" if is_v2 else "mmcv=2.1"
    rest = '"mmdet<3"' if is_v2 else "opencv-python-headless"
    return (
        f"Make an environment with `micromamba create -n mmdet -c conda-forge {mmcv} torchvision "
        f'{_SETUPTOOLS}`, and in it run `pip install ".[mmdet]" {rest} "numpy<2"` in a clone of '
        "tritonsafe."
    )


def diagnose() -> str | None:
    mmdet = _folder("mmdet")
    if mmdet is None:
        return None
    is_v2 = (mmdet / "core").is_dir()
    if fault := _fault_of_mmcv(mmdet):
        return f"{fault}. {_new_environment(is_v2)}"
    # Left to itself, pip upgrades NumPy for the newest OpenCV.
    needs_numpy_1 = _release(torch.__version__) < (2, 3)
    limit = ' "numpy<2"' if needs_numpy_1 else ""
    if needs_numpy_1 and _release(numpy.__version__) >= (2, 0):
        return f"This torch cannot use NumPy 2: `pip install{limit}`."
    if importlib.util.find_spec("cv2") is None:
        return f"mmcv needs OpenCV: `pip install opencv-python-headless{limit}`."
    if is_v2:
        return None
    mmengine = _folder("mmengine")
    if mmengine is None:
        return "mmdet 3 needs mmengine: `pip install mmengine-lite`."
    uses_it = "pkg_resources" in _source(mmengine / "utils" / "package_utils.py")
    if uses_it and importlib.util.find_spec("pkg_resources") is None:
        return f"Configs that use mmdet:: need pkg_resources: `pip install {_SETUPTOOLS}`."
    return None
