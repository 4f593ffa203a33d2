"""The names that `@pytest.mark.needs` and `--require` take."""

import functools
import importlib.util
import os
import shutil
import sys

import torch

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


def _module(name):
    return lambda: importlib.util.find_spec(name) is not None


def _triton():
    from tritonsafe import _triton

    return _triton.import_problem() is None


KNOWN = {
    "cuda": torch.cuda.is_available,
    "triton": _triton,
    "interpreter": lambda: _triton() and not torch.cuda.is_available(),
    "old_triton": lambda: _module("triton")() and not _triton(),
    "second_device": lambda: TORCH >= (1, 13),
    # In between, torch lets no kernel that is written in Python return a subclass.
    "second_device_allocator": lambda: TORCH == (1, 13) or TORCH >= (2, 10),
    "dynamo": lambda: TORCH >= (2, 1),
    "torchscript": lambda: hasattr(torch.jit, "script"),
    "linux": lambda: sys.platform == "linux",
    "installers": lambda: all([_module("build")(), _module("uv")(), shutil.which("git")]),
    "monoflex": lambda: "MONOFLEX_CHECKOUT" in os.environ,
    "relaug": lambda: "RELAUG_CHECKOUT" in os.environ,
    **{
        name: _module(name)
        for name in (
            *("torchvision", "detectron2", "mmdet", "mmrotate", "super_gradients"),
            *("matplotlib", "numba", "onnx", "toolz"),
        )
    },
}


@functools.lru_cache(maxsize=None)
def has(name):
    return bool(KNOWN[name]())
