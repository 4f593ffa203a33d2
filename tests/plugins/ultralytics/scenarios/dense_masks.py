"""The steps on masks that have quicker code of ours, on seeded input. They need 8.0.196 or later.

`TEST_EXAMPLES` sets how many inputs each has.
"""

import collections
import contextlib
import copy
import hashlib
import inspect
import itertools
import os
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from plugins.common.scenarios.helpers import attempt, yolo_module
from plugins.common.scenarios.stages import filled, small_boxes
from support import crowds, gpu_costs
from tritonsafe_plugins.ultralytics import label_masks, segment_assigner, windowed_loss

EXAMPLES = int(os.environ.get("TEST_EXAMPLES", 6))

#: How often each of these steps of ours has run, by case.
_steps = collections.defaultdict(int)


def _counted(name, module, function):
    stock = getattr(module, function)

    def counting(*args):
        _steps[name] += args[0].numel() > 0
        return stock(*args)

    return mock.patch.object(module, function, counting)


def _digest(x):
    """It tells the zeros apart by their sign, and takes all NaNs for one."""
    if isinstance(x, (list, tuple)):
        return [_digest(each) for each in x]
    bits = x.detach().masked_fill(x.isnan(), 7).contiguous().numpy()
    return f"{x.dtype} {x.shape} {x.stride()} {hashlib.sha1(bits).hexdigest()}"


@contextlib.contextmanager
def _threads(count):
    """Each thread's share of a tensor ends in scalar code, which may round the other way."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _boxes(count, height, width, largest):
    """Some cross the edges, a third lie exactly on pixels, and a few hold the last pixel."""
    corners = torch.rand(count, 2) * torch.tensor([width, height]) - 2
    boxes = torch.cat([corners, corners + 1.1 + torch.rand(count, 2) * largest], 1)
    boxes[::3] = boxes[::3].round()
    boxes[-3:] = torch.tensor([width - 30, height - 2, width + 1, height + 1])
    return boxes


def _loss(seed, largest=12, counts=(400, 0, 55, 20)):
    """The loss as a function of a namespace's tensors, and that namespace."""
    torch.manual_seed(seed)
    height, width = torch.randint(70, 90, (2,)).tolist()
    images, anchors, objects, has_maps = len(counts), 500, 30, seed % 3 != 2
    loss = object.__new__(yolo_module("utils.loss").v8SegmentationLoss)
    loss.overlap = has_maps
    layout = torch.channels_last if seed % 4 == 3 else torch.contiguous_format
    given = SimpleNamespace(
        proto=torch.randn(images, 32, height, width).contiguous(memory_format=layout),
        weights=torch.randn(images, anchors, 32) * [0.3, 5][seed % 2],
        boxes=torch.stack([_boxes(anchors, height, width, largest) * 4 for _ in counts]),
        masks=torch.randint(objects + 1, (images, height, width)).float(),
    )
    if not has_maps:
        given.masks = torch.rand(images * objects, height, width).round()
    is_positive = torch.arange(anchors, 0, -1) <= torch.tensor(counts)[:, None]
    own = torch.randint(objects, (images, anchors))
    numbers = torch.arange(images * objects)[:, None].float() % images
    method = loss.calculate_segmentation_loss
    last = [torch.tensor([height, width]) * 4.0, has_maps][: 1 + _takes(method, "overlap")]

    def compute(proto, weights):
        return method(is_positive, given.masks, own, given.boxes, numbers, proto, weights, *last)

    return compute, given


def _takes(method, name):
    return name in method.__code__.co_varnames[: method.__code__.co_argcount]


def _step(compute, given, scale=1.7):
    inputs = given.proto.requires_grad_(), given.weights.requires_grad_()
    value = compute(*inputs)
    return _digest([value, *torch.autograd.grad(value * scale, inputs)])


def case_losses():
    found = []
    with _counted("losses", windowed_loss, "_pixels_in"):
        for seed in range(EXAMPLES):
            with _threads([1, 3][seed % 5 == 1]):
                found.append(_step(*_loss(seed)))
    return found


def case_large_boxes():
    _step(*_loss(0))  # the probes
    with _counted("large boxes", windowed_loss, "_pixels_in"):
        return _step(*_loss(0, largest=120))


def case_odd_losses():
    """A pixel that is cropped away still makes stock's loss NaN, if it is not finite."""
    spoiled = [
        (0, "proto", (0, 0, 0, 0), torch.inf),
        (0, "proto", (0, 0, 0, 0), 3e38),
        (0, "weights", (0, -1, 0), torch.nan),
        (0, "boxes", (0, -1), 8),
        (0, "boxes", (0, -1, 0), torch.nan),
        (0, "boxes", (0, -1, 2), -torch.inf),
        (2, "masks", (0, 0, 0), torch.inf),
    ]
    found = [_step(*_loss(0), scale=x) for x in (0, -1, torch.inf)]
    for seed, name, place, value in spoiled:
        compute, given = _loss(seed)
        getattr(given, name)[place] = value
        found.append(_step(compute, given))
    compute, given = _loss(0)
    given.masks = given.masks.repeat(1, 2, 1)  # which stock refuses
    found.append(attempt(_step, compute, given))
    compute, given = _loss(0)
    return found, attempt(_step, lambda *x: checkpoint(compute, *x, use_reentrant=False), given)


def _overlaps(seed):
    """Scores in quarters give ties, and the boxes of many pairs have some that do not count."""
    torch.manual_seed(seed)
    images, objects, anchors, (height, width) = 4, 40, 300, torch.randint(64, 80, (2,)).tolist()
    assigner = yolo_module("utils.tal").SegTaskAlignedAssigner([10, 7][seed % 2], 2)
    assigner.bs, assigner.n_max_boxes = images, objects
    predicted = _boxes(images * anchors, height, width, 30).view(images, anchors, 4) * 4
    boxes = _boxes(images * objects, height, width, 30).view(images, objects, 4) * 4
    predicted[0, :9, seed % 4] = torch.tensor([torch.nan, torch.inf, -torch.inf]).repeat(3)
    is_pair = torch.rand(images, objects, anchors) < torch.rand(images, objects, 1) ** 2 / 3
    is_pair[seed % images] = False
    layout = torch.channels_last if seed % 3 == 2 else torch.contiguous_format
    # Channels that nearly cancel leave the logits' signs to the rounding of their sums.
    proto = torch.randn(images, 16, height, width).repeat(1, 2, 1, 1)
    weights = torch.randn(images, 16, anchors)
    weights = torch.cat([weights, weights * [-1, 0.5][seed % 2]], 1).permute(0, 2, 1)
    options = {
        "scores": torch.rand(images, anchors, 2).mul(4).round() / 4,
        "labels": torch.rand(images, objects, 1).round(),
        "pd_coef": weights,
        "mask_scale": torch.tensor(0.25).expand(images, 1),
        "proto": proto.contiguous(memory_format=layout),
        "gt_masks": torch.rand(images, objects, height, width) < 0.3,
    }
    pairs = is_pair.nonzero(as_tuple=True)
    with torch.no_grad():
        return _digest(assigner.pair_overlaps(pairs, boxes, predicted, **options))


def case_overlaps():
    with _counted("overlaps", segment_assigner, "_mask_iou"):
        return [_overlaps(seed) for seed in range(EXAMPLES)]


def _validator(is_native, has_maps, device):
    """It keeps each image's statistics, and the IoUs behind them."""
    kind, ops = (
        yolo_module("models.yolo.segment.val").SegmentationValidator,
        yolo_module("utils.ops"),
    )
    validator, stats = object.__new__(kind), []
    saves_json = is_native and "multi_encode" in inspect.getsource(kind.pred_to_json)
    settings = {"overlap_mask": has_maps, "save_json": saves_json, "plots": False}
    vars(validator).update(
        args=yolo_module("cfg").get_cfg(overrides=settings),
        device=torch.device(device),
        iouv=torch.linspace(0.5, 0.95, 10),
        niou=10,
        process=ops.process_mask_native if is_native else ops.process_mask,
        metrics=SimpleNamespace(update_stats=stats.append),
        seen=0,
        jdict=[],
        class_map=[1, 2],
        is_custom_json=False,
        build_gdict=False,
    )
    return validator, stats


def _images(seed, count, is_native, has_maps, ratio, side=256):
    """A batch whose second image has no labels, and predictions that nearly match the first's."""
    boxes = small_boxes(count, side, seed, sizes=(12, 50))
    masks = filled(boxes / ratio, side // ratio).float()
    masks *= torch.rand_like(masks) < 0.95
    if has_maps:
        numbers = (masks * torch.arange(1, count + 1)[:, None, None]).amax(0)
        masks = torch.stack([numbers, numbers * 0])
    stride, classes = 1 if is_native else 4, torch.arange(count) % 2.0
    batch = {
        "img": torch.zeros(2, 3, side, side),
        "batch_idx": torch.zeros(count),
        "cls": classes[:, None],
        "bboxes": crowds.centred(boxes) / side,
        "masks": masks,
        "ori_shape": [(side, side)] * 2,
        "ratio_pad": [((1, 1), (0, 0))] * 2,
        "im_file": ["1.png", "b.png"],
    }
    near = boxes + torch.randn(count, 4)
    predicted = {"bboxes": near, "conf": torch.linspace(0.9, 0.1, count), "cls": classes}
    predicted["masks"] = filled(near / stride, side // stride)
    if ".byte()" not in inspect.getsource(yolo_module("utils.ops").process_mask):
        predicted["masks"] = predicted["masks"].float()
    return [predicted, copy.deepcopy(predicted)], batch


def _validated(seed, is_native, has_maps, ratio, spoil=None, count=240, device="cpu"):
    torch.manual_seed(seed)
    validator, stats = _validator(is_native, has_maps, device)
    predictions, batch = _images(seed, count // (1 + 7 * is_native), is_native, has_maps, ratio)
    if spoil:
        spoil(predictions[0], batch)
    for tensors in (*predictions, batch):
        tensors.update({key: x.to(device) for key, x in tensors.items() if torch.is_tensor(x)})
    return lambda: validator.update_metrics(predictions, batch) or (stats, validator.jdict)


def case_validation():
    found = []
    with _counted("resized", label_masks, "_resized"):
        ways = itertools.product([False, True], [True, False], [4, 2])
        for seed, way in zip(range(max(8, EXAMPLES)), itertools.cycle(ways)):
            found.append(_validated(seed, *way)())
            assert found[-1][0][0]["tp_m"].any() and not found[-1][0][0]["tp_m"].all()
    return found


def case_odd_validation():
    """Masks of other values than 0 and 1, and labels of a size that interpolation rounds."""

    def in_twos(predicted, batch):
        predicted["masks"] *= 2

    def soft(predicted, batch):
        batch["masks"] *= torch.rand_like(batch["masks"])

    def resized(predicted, batch):
        batch["masks"] = F.interpolate(batch["masks"][None], (85, 85))[0]

    return [_validated(0, True, x is not soft, 4, x)() for x in (in_twos, soft, resized)]


def case_what_others_see():
    """The labels' masks are floats for a subclass that reads them, and for a direct call."""
    validator, _ = _validator(False, True, "cpu")
    predictions, batch = _images(0, 240, False, True, 4)
    seen = [validator._prepare_batch(0, batch)["masks"]]

    class Reading(type(validator)):
        def _process_batch(self, preds, batch):
            seen.append(batch["masks"])
            return super()._process_batch(preds, batch)

    validator.__class__ = Reading
    validator.update_metrics(predictions, batch)
    return _digest(seen)


def case_what_a_confusion_matrix_sees():
    validator, _ = _validator(False, True, "cpu")
    seen = []
    validator.args.plots = True
    validator.confusion_matrix = SimpleNamespace(
        process_batch=lambda predicted, labels, conf: seen.append(labels["masks"])
    )
    validator.update_metrics(*_images(0, 240, False, True, 4))
    return _digest(seen)


def case_forks():
    """Each fork differs only on large input, which no probe would show."""

    def shifted(stock):
        return lambda masks, boxes: stock(masks, boxes + 3 * (masks.shape[-1] > 60))

    def halved(stock):
        return lambda a, b: stock(a, b) / (1 + (len(a) > 100))

    found = []
    for home, name, fork, case in [
        ("utils.loss", "crop_mask", shifted, lambda: _step(*_loss(0))),
        ("utils.tal", "crop_mask", shifted, lambda: _overlaps(1)),
        ("models.yolo.segment.val", "mask_iou", halved, _validated(0, False, True, 4)),
    ]:
        module = yolo_module(home)
        with mock.patch.object(module, name, fork(getattr(module, name))):
            found.append(case())
    return found


def case_validation_costs():
    """For 240 and 480 objects an image, without and with `save_json`."""
    found = []
    for is_native, count in itertools.product([False, True], [240, 480]):
        way = 0, is_native, True, 4
        _validated(*way, count=count, device="cuda")()  # the probes, and each kernel's first use
        validate = _validated(*way, count=count, device="cuda")
        with gpu_costs.counting() as costs:
            result = validate()
        found.append((result, costs.launches, costs.syncs, costs.host_bytes))
    return found


def case_steps():
    return dict(_steps)
