"""The mask loss of RTMDet-Ins."""

import contextlib
import datetime
import multiprocessing
from pathlib import Path

import torch
from torch import distributed
from torch.utils.checkpoint import checkpoint

from plugins.common.scenarios import mask_losses
from plugins.common.scenarios.helpers import boxes_of
from plugins.common.scenarios.mask_losses import cap, step
from plugins.mmdet.scenarios import api as mmdet_api
from plugins.mmdet.scenarios import rtmdet_api
from support import scenario


def _loss(counts, side):
    return rtmdet_api.mask_loss(rtmdet_api.model().bbox_head, counts, side)


class _Network(torch.nn.Module):
    """Weights behind a reentrant checkpoint, which forbids `autograd.grad` through it."""

    def __init__(self):
        super().__init__()
        self.features, self.kernels = torch.nn.Conv2d(8, 8, 1), torch.nn.Linear(169, 169)

    def forward(self, features, kernels):
        return checkpoint(self.features, features, use_reentrant=True), self.kernels(kernels)


def _fail_if_large(x):
    if len(x) > 250:
        raise RuntimeError("CUDA out of memory. Tried to allocate more than the test allows")


def _run_short(head, place):
    parse = head.parse_dynamic_params

    def hook(_, args):
        if place == "after the average":
            _fail_if_large(args[0])
        elif place == "in the backward pass":
            args[0].register_hook(_fail_if_large)

    head.loss_mask.register_forward_pre_hook(hook)
    if place == "before the average":
        head.parse_dynamic_params = lambda kernels: _fail_if_large(kernels) or parse(kernels)


def _rank(rank, places, store):
    timeout = datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", f"file://{store}", timeout, 2, rank)
    network, found = torch.nn.parallel.DistributedDataParallel(_Network()), {}
    for place in places:
        head = rtmdet_api.model().bbox_head
        _run_short(head, place)
        function, inputs = rtmdet_api.mask_loss(head, [[300, 0], [9, 4]][rank], 20)
        network.zero_grad()
        loss = function(*network(*inputs))
        loss.backward()
        results = [loss.detach(), *(p.grad.clone() for p in network.parameters())]
        found[place] = results, scenario._counts()["repaired mask_loss"]
    torch.save(found, f"{store}.{rank}")
    distributed.destroy_process_group()


def _two_ranks(*places):
    """Forked, so these cases come before any that starts threads."""
    store = Path(f"store{len(places)}").resolve()
    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=_rank, args=(rank, places, store)) for rank in range(2)]
    for method in ("start", "join"):
        for rank in ranks:
            getattr(rank, method)()
    return [torch.load(f"{store}.{rank}") for rank in range(2)]


def case_two_ranks():
    return _two_ranks("nowhere")


def case_one_rank_runs_short():
    return _two_ranks("before the average", "after the average", "in the backward pass")


def case_masks_that_fit():
    return mask_losses.every_use(*_loss([300, 0, 30], 20))


def case_masks_costs():
    return [mask_losses.costs(*_loss(counts, 20)) for counts in ([20] * 4, [300, 0, 30])]


def _whole_model(limit):
    model, side = rtmdet_api.model(num_classes=2), 256
    for layer in model.bbox_head.rtm_reg:  # boxes that overlap the objects, for more positives
        torch.nn.init.constant_(layer.bias, 3)
    boxes = [boxes_of(count, side, count) for count in (60, 0, 61, 62)]
    samples, pixels = [], torch.arange(side)
    for some in boxes:
        across, down = ((some[:, :2, None] <= pixels) & (pixels < some[:, 2:, None])).unbind(1)
        masks = mmdet_api.BitmapMasks((down[:, :, None] & across[:, None]).numpy(), side, side)
        sample = mmdet_api.DetDataSample(
            metainfo={"img_shape": (side,) * 2, "pad_shape": (side,) * 2}
        )
        labels = torch.arange(len(some)) % 2
        sample.gt_instances = mmdet_api.InstanceData(bboxes=some, labels=labels, masks=masks)
        samples.append(sample)
    with limit():
        losses = model(torch.rand(len(boxes), 3, side, side), samples, mode="loss")
        model.parse_losses(losses)[0].backward()
    gradients = torch.cat([p.grad.flatten() for p in model.parameters()])
    return [losses["loss_mask"].detach(), gradients]


def case_whole_model():
    return _whole_model(contextlib.nullcontext)


def case_whole_model_under_a_cap():
    return _whole_model(cap(2e8))


def case_1000_masks_under_a_cap():
    """The loss is computed at twice the size of the features, so at 320 x 320."""
    function, inputs = _loss([1000], 160)
    with cap(1e9)():
        loss, features, kernels = step(function, inputs)
    return loss, features.isfinite().all(), kernels.any(2).sum()


class _Weighted(torch.nn.Module):
    """A fork's loss with a weight of its own."""

    def __init__(self, loss):
        super().__init__()
        self.loss, self.scale = loss, torch.nn.Parameter(torch.tensor(1.5))

    def forward(self, logits, *args, **kwargs):
        return self.loss(logits * self.scale, *args, **kwargs)


def _weighted(place):
    head = rtmdet_api.model().bbox_head
    head.loss_mask = _Weighted(head.loss_mask)
    _run_short(head, place)
    function, inputs = rtmdet_api.mask_loss(head, [300, 0, 30], 20)
    return step(lambda *x: function(*x[:2]), [*inputs, head.loss_mask.scale])


def case_own_weight():
    return _weighted("nowhere")


def case_own_weight_runs_short():
    return _weighted("after the average")
