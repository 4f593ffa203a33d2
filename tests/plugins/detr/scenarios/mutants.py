"""Forks of transformers' matcher and GIoU. Like `forks`, this imports tritonsafe."""

import collections
import os
import tempfile

import torch
from transformers.loss import loss_for_object_detection as home
from transformers.loss import loss_rt_detr

import tritonsafe
from plugins.detr.scenarios import batches as made
from plugins.detr.scenarios import of_transformers as api
from support import edits, free_memory, mutation
from tritonsafe._reporting import log
from tritonsafe_plugins.common import memory
from tritonsafe_plugins.detr import diagonals
from tritonsafe_plugins.detr import matcher as our_matcher

STRIDE = int(os.environ.get("TEST_MUTANT_STRIDE", 3))

_KIND = loss_rt_detr.RTDetrHungarianMatcher


def _outcome(call):
    try:
        return repr(call())
    except Exception as error:
        return type(error).__name__


def _ways():
    """For each: the stock call, the patched one, and the bytes in which only a piece fits."""
    matcher, targets = api.matcher("rt_detr")[0], made.targets([9, 30, 0, 12], "class_labels")
    outputs = {"logits": torch.randn(4, 64, made.CLASSES), "pred_boxes": made.boxes(4, 64)}
    a, b = (home.center_to_corners_format(made.boxes(512)) for _ in "ab")

    def matched(call):
        return [torch.stack(x).tolist() for x in call(matcher, outputs, targets)]

    replacement = our_matcher.patch("any:Matcher.forward").replacement

    def forward():
        return getattr(_KIND.forward, "__wrapped__", _KIND.forward)

    yield (
        lambda: matched(forward()),
        lambda: matched(lambda *args: replacement(forward(), *args)),
        memory.detr_matcher(64, 40),
    )
    yield (
        lambda: torch.diag(home.generalized_box_iou(a, b)).tolist(),
        lambda: diagonals.diagonal(home.generalized_box_iou, torch.diag, a, b).tolist(),
        memory.detr_diagonal(200, False),
    )


def _checked(forks):
    """Counts the forks that were rescued, having checked that each got its own result."""
    counts, ways = collections.Counter(), list(_ways())
    tritonsafe.deactivate()
    for place, fork in forks:
        stock, patched, room = ways[place]
        with fork, log.muted():
            expected, before = _outcome(stock), sum(x["count"] for x in tritonsafe.repairs())
            assert _outcome(patched) == expected
            with free_memory.only(room):
                assert _outcome(patched) == expected, "in a rescue"
        is_rescued = sum(x["count"] for x in tritonsafe.repairs()) > before
        counts["rescued" if is_rescued else "left" if expected[0] == "[" else "broken"] += 1
    return counts


_PLACES = [(0, _KIND, "forward"), (1, home, "generalized_box_iou"), (1, home, "box_iou")]


def case_mutants():
    folder = tempfile.mkdtemp(dir=".")
    return _checked(
        (place, mutation.installed(owner, name, source, folder))
        for place, owner, name in _PLACES
        for source in list(mutation.forks(vars(owner)[name]))[::STRIDE]
    )


def case_edits():
    folder = tempfile.mkdtemp(dir=".")
    return _checked(
        (place, edits.installed(sources, folder))
        for place, owner, name in _PLACES[:2]
        for _, sources in list(edits.of([(owner, name)]))
    )
