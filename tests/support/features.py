"""The names that `@pytest.mark.needs` and `--require` take.

CI has stand-ins for most checkouts. To test the real code, clone it and run the lines below.

MonoFlex and relaug, with maskrcnn_benchmark's mutants, in the `onedl` environment:

    pip install yacs h5py scikit-image pandas shapely
    export MONOFLEX_CHECKOUT=path/to/MonoFlex RELAUG_CHECKOUT=path/to/relaug
    pytest --require=monoflex,relaug --only-required

YOLOv5 and YOLOv7, in `full`. Take a release of YOLOv5, since its main branch imports ultralytics:

    pip install opencv-python-headless pandas psutil pyyaml requests scipy seaborn tensorboard
    pip install tqdm ipython "setuptools<80"
    export YOLOV5_CHECKOUT=path/to/yolov5 YOLOV7_CHECKOUT=path/to/yolov7
    pytest --require=yolov5,yolov7 --only-required

DETR's family, in `detr`:

    pip install faster-coco-eval tensorboard calflops
    export DETR_CHECKOUTS=path/to/D-FINE:path/to/RT-DETR/rtdetrv2_pytorch
    pytest -m detr_checkouts

To test checkouts of SAM and SAM 2 in the place of conda-forge's, in `onedl`:

    export PYTHONPATH=path/to/segment-anything:path/to/sam2
    pytest --require=segment_anything,sam2 tests/plugins/sam/test_sam.py
"""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from support.releases import FRAMEWORKS

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


def _module(name):
    return lambda: importlib.util.find_spec(name) is not None


def triton_version():
    return tuple(map(int, re.findall(r"\d+", importlib.import_module("triton").__version__)[:3]))


#: The newest Triton for which the tests' figures of compiled code were set.
FIGURES_SET_FOR = (3, 9)


def assert_figure(holds, found):
    """For spills, access widths and instruction counts, which a later compiler is free to move."""
    if not holds and triton_version()[:2] > FIGURES_SET_FOR:
        pytest.xfail(f"Triton {triton_version()} has moved this figure: {found}")
    assert holds, found


def _triton_from(*oldest):
    from tritonsafe._dispatch import availability

    return availability.import_problem(oldest) is None


def _why_no_sandbox():
    from tritonsafe._drill import sandbox

    return sandbox.why_unavailable()


def with_own_mounts():
    """The start of a command that may mount what it likes, unseen by other processes."""
    return ["unshare", "-m" if os.geteuid() == 0 else "-rm"]


def _can_mount():
    command = [*with_own_mounts(), "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
    return subprocess.run(command, capture_output=True).returncode == 0


def _is_interpreted():
    return "TRITON_INTERPRET" in os.environ


KNOWN = {
    # A real one. Under --compiled, a simulated one will do for "gpu".
    "cuda": torch.cuda.is_available,
    "gpu": torch.cuda.is_available,
    # Every kernel can run in this process: on a GPU, in the interpreter, or under --compiled.
    "triton": lambda: _triton_from(3, 6) if _is_interpreted() else _triton_from(3, 1),
    "interpreter": lambda: _is_interpreted() and _triton_from(3, 6),
    # What the installed Triton can compile.
    "every_kernel": lambda: _triton_from(3, 1),
    "match_kernel": lambda: _triton_from(2, 1),
    "old_triton": lambda: _module("triton")() and not _triton_from(2, 1),
    "gcc": lambda: sys.platform == "linux" and shutil.which("gcc"),
    "dispatch_modes": lambda: TORCH >= (2, 1),
    "custom_ops": lambda: TORCH >= (2, 4),
    "second_device": lambda: TORCH >= (1, 13),
    # In between, torch lets no kernel that is written in Python return a subclass.
    "second_device_allocator": lambda: TORCH == (1, 13) or TORCH >= (2, 10),
    "dynamo": lambda: TORCH >= (2, 1),
    "torchscript": lambda: hasattr(torch.jit, "script"),
    "linux": lambda: sys.platform == "linux",
    "own_shm": lambda: sys.platform == "linux" and shutil.which("unshare") and _can_mount(),
    "untyped_storage": lambda: TORCH >= (1, 13),
    "sandbox": lambda: os.name == "posix" and not _why_no_sandbox(),
    "installers": lambda: all([_module("build")(), _module("uv")(), shutil.which("git")]),
    "detr_checkouts": lambda: "DETR_CHECKOUTS" in os.environ,
    "monoflex": lambda: "MONOFLEX_CHECKOUT" in os.environ,
    "relaug": lambda: "RELAUG_CHECKOUT" in os.environ,
    "yolov5": lambda: "YOLOV5_CHECKOUT" in os.environ,
    "yolov7": lambda: "YOLOV7_CHECKOUT" in os.environ,
    **{
        name: _module(name)
        for name in (
            *FRAMEWORKS,
            "matplotlib",
            "numba",
            "onnx",
            "toolz",
            "IPython",
            "pycocotools",
            "faster_coco_eval",
            "timm",
            "accelerate",
            "lightning",
            "hydra",
            "torchdata",
        )
    },
}


@functools.lru_cache(maxsize=None)
def has(name):
    return bool(KNOWN[name]())
