"""Mutants of the steps on masks. This imports tritonsafe, to switch it."""

import tempfile

import torch
from torchvision.models.detection import roi_heads, transform

import tritonsafe
from plugins.common.scenarios.stages import filled, small_boxes
from support import free_memory, mutation
from support.compare import assert_same
from tritonsafe._reporting import log

BOXES = small_boxes(40, 100)
MASKS = filled(BOXES, 100)


def _resize():
    return transform._resize_image_and_masks(torch.rand(3, 100, 100), 130, 200, {"masks": MASKS})


def _project():
    return roi_heads.project_masks_on_boxes(MASKS, BOXES + 2, torch.arange(40), 7)


def _paste():
    return roi_heads.paste_masks_in_image(torch.rand(40, 1, 28, 28), BOXES * 1.1 - 5, (100, 100))


def _outcome(call):
    torch.manual_seed(0)
    try:
        return call()
    except Exception as error:
        return type(error).__name__


def _rescues_in_pieces():
    return sum(x["count"] for x in tritonsafe.repairs() if "in pieces" in x["detail"])


def _mutants(call, module, *names):
    """How many were run in pieces, having checked that each keeps its own result."""
    folder, before = tempfile.mkdtemp(dir="."), _rescues_in_pieces()
    tritonsafe.deactivate()
    forks = [(name, x) for name in names for x in mutation.forks(vars(module)[name])]
    for name, source in forks:
        with log.muted(), mutation.installed(module, name, source, folder):
            expected = _outcome(call)
            tritonsafe.activate()
            assert_same(_outcome(call), expected, source)
            with free_memory.for_all_but_the_first_call():
                assert_same(_outcome(call), expected, source)
            tritonsafe.deactivate()
    tritonsafe.activate()
    return _rescues_in_pieces() - before


def case_resizing():
    return _mutants(_resize, transform, "_resize_image_and_masks")


def case_projecting():
    return _mutants(_project, roi_heads, "project_masks_on_boxes")


def case_pasting():
    return _mutants(_paste, roi_heads, "paste_masks_in_image", "paste_mask_in_image")
