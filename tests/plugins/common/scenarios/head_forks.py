"""Forks of rotated NMS and of the mask losses, with memory and without.

Like `forks`, this imports tritonsafe, to switch it and to make memory short.
"""

import ast
import collections
import importlib
import inspect
import math
import tempfile
from functools import partial
from unittest import mock

import torch

import tritonsafe
from plugins.common.scenarios import mask_losses
from plugins.common.scenarios.forks import outcome
from plugins.common.scenarios.top_k_forks import STRIDE, _repairs, _repatch, _when_short_of_memory
from plugins.ultralytics.scenarios import rotated_boxes
from support import mutation
from support.compare import assert_same
from tritonsafe._patches.pieces.chunking import limited_scratch
from tritonsafe._patches.usage import Usage
from tritonsafe._reporting import log, repairs
from tritonsafe_plugins.common.mask_loss.loss import MaskLossCall
from tritonsafe_plugins.ultralytics import nms_neighbours as neighbours


def _ultralytics():
    return importlib.import_module("plugins.ultralytics.scenarios.api")


def _as_stock(call):
    with mock.patch.object(Usage, "how_to_run", lambda self: "stock"):
        return outcome(call)


def _rescue(call, assert_equal=assert_same, source=""):
    """What was done about a lack of memory, having checked that the fork got its own result."""
    expected = _as_stock(call)
    assert_same(outcome(call), expected, source)
    repairs.forget()
    with limited_scratch(2**20):
        assert_equal(_when_short_of_memory(call), expected, source)
    return tritonsafe.repairs()[0]["detail"].partition("; ")[2] if _repairs() else "nothing"


def _mutants(patched, *helpers):
    """Installs each in turn. The first of each function is an exact copy."""
    folder = tempfile.mkdtemp(dir=".")
    with log.muted(), mock.patch.dict(mutation._SWAPS, {ast.FloorDiv: ast.Mult}):
        for owner, name in (patched, *helpers):
            sources = list(mutation.forks(inspect.unwrap(vars(owner)[name])))
            sources = [x for x in sources if "& np.ndarray" not in x]  # that is an annotation
            for number, source in enumerate(sources[::STRIDE]):
                with mutation.installed(owner, name, source, folder):
                    if (owner, name) == patched:
                        _repatch()
                    yield "mutant" if number else "copy", source
            _repatch()


def case_nms_mutants():
    api, counts = _ultralytics(), collections.Counter()
    boxes, scores = rotated_boxes.clustered(520, 120)
    boxes[7], boxes[9, 2] = boxes[8], 0
    helpers = [(api.metrics, name) for name in ("batch_probiou", "_get_covariance_matrix")]
    for kind, source in _mutants(api.NMS, *helpers):
        with mock.patch.object(neighbours, "reach", wraps=neighbours.reach) as reach:
            done = _rescue(lambda: api.nms(boxes, scores.clone(), 0.5), source=source)
        counts[f"{kind}, {'fast' if reach.called else 'declined'}"] += 1
        counts["rescued"] += kind == "mutant" and done != "nothing"
    return counts


def _by_distance(a, b):
    """Boxes that are far apart for their size can overlap by this."""
    return torch.exp(-(a[:, None, :2] - b[:, :2]).abs().sum(2) / 60)


def case_nms_forks():
    api, (boxes, scores) = _ultralytics(), rotated_boxes.clustered(900, 200)
    corners = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:4]], 1)
    small = boxes * torch.tensor([1, 1, 0.1, 0.1, 1])
    found = {
        "upright": _rescue(partial(api.nms, corners, scores, 0.5, iou_func=api.metrics.box_iou)),
        "by distance": _rescue(partial(api.nms, small, scores, 0.5, iou_func=_by_distance)),
    }
    start = """
@staticmethod
def fast_nms(boxes, scores, iou_threshold, iou_func):
    order = scores.argsort(descending=True)
    sizes = boxes[order, 2]
    hits = iou_func(boxes[order], boxes[order]).triu(1) > iou_threshold
"""
    ends = {
        "own rule": "return order[~(hits & (sizes[:, None] > sizes)).any(0)]",
        "greedy": "for n, row in enumerate(hits): row &= ~hits[:n, n].any()\n    return order[~hits.any(0)]",
    }
    for name, end in ends.items():
        with mutation.installed(*api.NMS, f"{start}    {end}", tempfile.mkdtemp(dir=".")):
            _repatch()
            found[name] = _rescue(lambda: api.nms(boxes, scores, 0.5))
    inline = start.replace(", iou_func", "").replace(
        "iou_func(boxes[order], boxes[order])", "(sizes[:, None] - sizes).abs().add(1).reciprocal()"
    )
    with mutation.installed(*api.NMS, f"{inline}    return order[~hits.any(0)]", "."):
        _repatch()
        with mock.patch.object(api.suppression, "batch_probiou", None):
            found["inline IoU"] = _rescue(lambda: getattr(*api.NMS)(boxes, scores, 0.9))
    _repatch()
    return found


def case_reach():
    """For each threshold: the greatest overlap of boxes whose reaches touch, and at half that gap."""
    count, found = 5_000, {}
    short = 0.25 * 3000 ** torch.rand(count, 1) * 4 ** (torch.rand(count, 2) ** 8)
    long = short * 127.9 ** (torch.rand(count, 1) * 2).clamp(max=1)
    angle = torch.rand(count, 1) * math.pi + torch.randn(count, 2) * torch.rand(count, 1) ** 12
    first, second = (
        torch.stack([angle[:, n] * 0, angle[:, n] * 0, long[:, n], short[:, n], angle[:, n]], 1)
        for n in range(2)
    )
    metrics = _ultralytics().metrics
    # The bound is tightest on the line along which the first box's Gaussian is greatest.
    across, _, both = metrics._get_covariance_matrix(first)
    direction = torch.cat([torch.ones(count, 1), both / across, torch.zeros(count, 3)], 1)

    def greatest(a, b):
        parts = zip(a.split(100), b.split(100))
        return max(metrics.batch_probiou(*part).diag().max().item() for part in parts)

    for threshold in (1e-3, 0.01, 0.3, 0.7):
        gap = sum(
            torch.from_numpy(neighbours.reach(x.numpy(), threshold))[2] for x in (first, second)
        )
        is_regular = gap < 1e29
        moved = (second + direction * gap[:, None].float() * share for share in (1, 0.5))
        overlaps = [greatest(first[is_regular], x[is_regular]) for x in moved]
        found[threshold] = *overlaps, is_regular.sum().item()
    return found


def _assert_close(found, expected, source):
    if isinstance(expected, str) or not all(x.isfinite().all() for x in expected):
        assert_same(found, expected, source)
    else:
        mask_losses.assert_close(found, expected, source)


def _mask_rescue(function, inputs, source=""):
    with mock.patch.object(MaskLossCall, "min_bytes", 0):
        return _rescue(partial(mask_losses.step, function, inputs), _assert_close, source)


def _mask_survey(make, *places):
    counts = collections.Counter()
    for kind, source in _mutants(*places):
        done = _mask_rescue(*make(), source)
        counts[f"{kind}, {'refused' if done == 'nothing' else 'rescued'}"] += 1
    return counts


def case_segment_mutants():
    api = _ultralytics()
    return _mask_survey(
        partial(api.mask_loss, [170, 0, 30, 60], 32, anchors=200),
        (api.Loss, "calculate_segmentation_loss"),
        (api.Loss, "single_mask_loss"),
    )


def case_segment_forks():
    api, found = _ultralytics(), {}

    def dice(dims, truth, weights, prototypes, *_):
        shares = torch.tensordot(weights, prototypes, 1).sigmoid()
        return (1 - (shares * truth).sum(dims) / (shares + truth).sum(dims)).mean() * len(truth)

    def wrong_gradient(truth, weights, prototypes, *_):
        """Its value adds up, and its gradient does not."""
        extra = weights.sum(0).square().sum()
        return dice((1, 2), truth, weights, prototypes) + (extra - extra.detach())

    losses = {
        "dice of each": partial(dice, (1, 2)),
        "dice of all": partial(dice, (0, 1, 2)),
        "coupled gradient": wrong_gradient,
    }
    for name, loss in losses.items():
        kind = type("Fork", (api.Loss,), {"single_mask_loss": staticmethod(loss)})
        found[name] = _mask_rescue(*api.mask_loss([170, 0, 30], 32, kind=kind, anchors=200))
    return found


def case_segment_precision():
    """Rescues under autocast, in validation, and with a scaler's factor on half-precision input."""
    function, inputs = _ultralytics().mask_loss([170, 0, 30], 32, anchors=200)
    halves = [x.detach().half().requires_grad_() for x in inputs]
    expected = mask_losses.step(function, [x.float() for x in halves], 2.0**16)
    before = _repairs()
    with mock.patch.object(MaskLossCall, "min_bytes", 0):
        with torch.autocast("cpu", torch.float16):
            found = _when_short_of_memory(lambda: mask_losses.step(function, halves, 2.0**16))
        with torch.inference_mode():
            validated = _when_short_of_memory(lambda: function(*halves))
    return found, validated, expected, _repairs() - before


def case_rtmdet_mutants():
    api = importlib.import_module("plugins.mmdet.scenarios.rtmdet_api")
    head = api.model().bbox_head
    return _mask_survey(
        partial(api.mask_loss, head, [40, 0, 9], 8, anchors=100),
        (type(head).__base__, "loss_mask_by_feat"),
        (type(head).__base__, "_mask_predict_by_feat_single"),
    )
