"""Equality scenes for tools/add_release.py, each of which needs only one of the two packages."""

import importlib
from functools import partial

import torch


def _encoded(package):
    encode = importlib.import_module(f"{package}.utils.amg").mask_to_rle_pytorch
    noise = [torch.rand(4, 70, 90) < share for share in (0, 0.001, 0.5, 1)]
    return repr([encode(x) for x in (*noise, noise[2].mT, noise[2][:, :1], noise[2].int() * 3)])


case_segment_anything, case_sam2 = (partial(_encoded, x) for x in ("segment_anything", "sam2"))
