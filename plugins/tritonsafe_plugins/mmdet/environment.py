"""What an mmdet installation lacks, found without importing it."""

from __future__ import annotations

import importlib.util
import os


def diagnose() -> str | None:
    mmdet = importlib.util.find_spec("mmdet")
    if mmdet is None or not mmdet.submodule_search_locations:
        return None
    is_v2 = os.path.isdir(os.path.join(next(iter(mmdet.submodule_search_locations)), "core"))
    mmcv = importlib.util.find_spec("mmcv")
    folders = (mmcv and mmcv.submodule_search_locations) or ()
    if not any(name.startswith("_ext.") for folder in folders for name in os.listdir(folder)):
        wanted = "mmcv-full>=1.7,<1.8" if is_v2 else "mmcv>=2.0,<2.2"
        lack = "this mmcv has none" if mmcv else "mmcv is missing"
        return (
            f"mmdet needs mmcv's compiled ops, and {lack}. "
            f'Get a build for your torch with `conda install -c conda-forge "{wanted}"` or with '
            f'`pip install openmim && mim install "{wanted}"`. Uninstall mmcv-lite first.'
        )
    if not is_v2 and importlib.util.find_spec("mmengine") is None:
        return "mmdet 3 needs mmengine: `pip install mmengine`."
    return None
