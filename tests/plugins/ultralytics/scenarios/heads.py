"""Rotated NMS and the segment loss, in any release."""

import contextlib
import importlib
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from plugins.common.scenarios import mask_losses
from plugins.common.scenarios.helpers import boxes_of
from plugins.common.scenarios.mask_losses import cap, step, summary
from plugins.ultralytics.scenarios import api, rotated_boxes
from support import crowds, gpu_costs, memory

#: Just enough boxes for the fast path in half precision.
COUNT = 720


@contextlib.contextmanager
def _matrices():
    """Yields a list of the large N x N matrices that the stock code has made."""
    sizes, triu = [], torch.Tensor.triu_

    def noted(x, *args, **kwargs):
        sizes.extend([len(x)] * (len(x) >= COUNT))
        return triu(x, *args, **kwargs)

    with mock.patch.object(torch.Tensor, "triu_", noted):
        yield sizes


def case_has_nms():
    return hasattr(*api.NMS)


def case_nms_of_hard_input():
    with _matrices() as made:
        return {name: api.nms(*args) for name, args in rotated_boxes.hard(COUNT).items()}, made


def case_nms_on_the_threshold():
    """Each threshold is the overlap that decides some box, so an ulp would change the result."""
    boxes, scores = rotated_boxes.clustered(COUNT, 150)
    ranked = boxes[scores.argsort(descending=True)]
    deciding = api.metrics.batch_probiou(ranked, ranked).triu(1).amax(0)[-6:]
    thresholds = torch.cat([deciding, deciding.nextafter(torch.tensor(2.0))]).tolist()
    with _matrices() as made:
        return [api.nms(boxes, scores, threshold) for threshold in thresholds], made


def case_nms_of_predictions():
    """As validation calls it: several labels for each box, in half precision too."""
    boxes, _ = rotated_boxes.clustered(COUNT, 40)
    predictions = torch.cat([boxes[:, :4], torch.rand(COUNT, 3), boxes[:, 4:]], 1).t()[None]
    options = {"nc": 3, "multi_label": True, "rotated": True, "max_time_img": 1e3}
    with _matrices() as made:
        return [
            api.suppression.non_max_suppression(x, 0.5, 0.7, agnostic=agnostic, **options)
            for x, agnostic in ((predictions, False), (predictions.half(), True))
        ], made


def case_nms_for_export():
    first, second = rotated_boxes.clustered(COUNT, 40), rotated_boxes.scattered(COUNT, 1)
    traced = torch.jit.trace(lambda *args: api.nms(*args, 0.5), first, check_trace=False)
    found = [traced(*second)]
    if "use_triu" in getattr(*api.NMS).__code__.co_varnames:
        found += [api.nms(*first, 0.5, use_triu=False), first[1]]
    return found


def _under_400_mb(boxes, scores):
    """Also whether a sample of boxes is kept, and whether it should be."""
    with memory.address_space_limit(400 * 10**6):
        kept = api.nms(boxes, scores, 0.7)
    order = scores.argsort(descending=True)
    ranks = torch.arange(0, len(boxes), 150)
    overlaps = api.metrics.batch_probiou(boxes[order], boxes[order[ranks]])
    goes = ((overlaps > 0.7) & (torch.arange(len(boxes))[:, None] < ranks)).any(0)
    assert kept.equal(order[torch.isin(order, kept)])
    return torch.isin(order[ranks], kept), ~goes


def case_nms_of_30000_scattered():
    return _under_400_mb(*rotated_boxes.scattered(30_000))


def case_nms_of_30000_clustered():
    return _under_400_mb(*rotated_boxes.clustered(30_000, 3000))


def case_nms_of_30000_on_one_object():
    return _under_400_mb(*rotated_boxes.clustered(30_000, 1))


def case_nms_costs():
    found = []
    for count in (COUNT, COUNT, 2 * COUNT):  # the first call has the probes
        scene = rotated_boxes.clustered(count, 40)
        with gpu_costs.counting() as counts:
            kept = api.nms(*scene, 0.7)
        found.append((counts.ops, counts.syncs, kept))
    return found[1:]


def case_nms_short_of_memory():
    scene = rotated_boxes.clustered(2200, 300)
    api.nms(*rotated_boxes.scattered(COUNT), 0.7)
    with gpu_costs.counting(largest=15 * 10**6):
        return api.nms(*scene, 0.7)


def case_nms_with_room():
    return api.nms(*rotated_boxes.clustered(2200, 300), 0.7)


def case_masks_that_fit():
    return mask_losses.every_use(*api.mask_loss([310, 0, 30], 84))


def case_masks_let_go():
    return mask_losses.holds_its_input(*api.mask_loss([310], 84))


def case_masks_costs():
    return [mask_losses.costs(*api.mask_loss(counts, 84)) for counts in ([20] * 4, [310, 0, 30])]


def case_masks_with_one_byte_free():
    """As on Windows, an allocation would still succeed."""
    with mock.patch.object(torch.cuda, "mem_get_info", lambda device: (1, 2**36)):
        return summary(step(*api.mask_loss([310, 0, 30], 84)))


def case_1000_masks_under_a_cap():
    function, inputs = api.mask_loss([1000], 320)
    with cap(1e9)():
        return summary(step(function, inputs))


def case_1000_masks():
    return summary(step(*api.mask_loss([1000], 320)))


def _mixed(limit, between=contextlib.nullcontext, **options):
    """Some releases crop an image of under 50 positives by another rule."""
    function, inputs = api.mask_loss([520, 0, 30, 51], 92, **options)
    with limit():
        return summary(step(function, inputs, 1024.0, between))


def case_mixed_masks():
    return _mixed(contextlib.nullcontext)


def case_mixed_masks_under_a_cap():
    return _mixed(cap(6e7))


def case_mixed_masks_short_in_the_backward_pass():
    return _mixed(contextlib.nullcontext, between=cap(5e6))


def case_separate_masks():
    return _mixed(contextlib.nullcontext, overlap=False)


def case_separate_masks_under_a_cap():
    return _mixed(cap(6e7), overlap=False)


def _whole_loss(limit):
    """Each image fits alone, but stock holds them all. The prototypes are enlarged to save time."""
    model, loss = api.segmenter()
    images, count, side = 8, 40, 160
    batch = {
        "batch_idx": torch.arange(images).repeat_interleave(count).float(),
        "cls": torch.zeros(images * count, 1),
        "bboxes": crowds.centred(boxes_of(images * count, 96)) / 96,
        "masks": torch.randint(count + 1, (images, side, side)).float(),
    }
    output = model(torch.rand(images, 3, 96, 96))
    output = output if isinstance(output, dict) else list(output)
    key = "proto" if isinstance(output, dict) else 2
    output[key] = torch.nn.functional.interpolate(output[key], side)
    with limit():
        total = loss(output, batch)[0].sum()
        total.backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
    return [total.detach(), torch.cat(gradients)[::50]]


def case_whole_loss():
    return _whole_loss(contextlib.nullcontext)


def case_whole_loss_under_a_cap():
    return _whole_loss(cap(1.5e8))


def case_yolo_segment_train():
    """One image of 144 squares, with masks at full size."""
    root = Path("squares").resolve()
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    Image.fromarray(np.random.randint(255, size=(320, 320, 3), dtype=np.uint8)).save(
        root / "images" / "0.png"
    )
    square = np.array([[0, 0], [0.12, 0], [0.12, 0.12], [0, 0.12]])
    places = [(x / 13, y / 13) for x in range(12) for y in range(12)]
    lines = (" ".join(map(str, [0, *(square + place).flat])) for place in places)
    (root / "labels" / "0.txt").write_text("\n".join(lines))
    (root / "data.yaml").write_text(f"path: {root}\ntrain: images\nval: images\nnames: [square]")
    settings = f"data={root}/data.yaml model=yolo11n-seg.yaml epochs=1 batch=1 imgsz=320"
    settings += f" mask_ratio=1 mosaic=0 scale=0 translate=0 project={root}/runs device=cpu"
    settings += " pretrained=False amp=False plots=False workers=0"
    command = shutil.which("yolo", path=Path(sys.executable).parent)
    argv = mock.patch("ultralytics.cfg.ARGV", ["yolo", "segment", "train", *settings.split()])
    # Only the step has the cap: the libraries that write the results reserve much address space.
    capped, callbacks = (
        contextlib.ExitStack(),
        importlib.import_module("ultralytics.utils.callbacks"),
    )
    hooks = {
        "on_train_batch_start": [lambda _: capped.enter_context(cap(1e9)())],
        "on_train_batch_end": [lambda _: capped.close()],
    }
    hooked = mock.patch.dict(callbacks.default_callbacks, hooks)
    with argv, hooked, capped, contextlib.suppress(SystemExit):
        runpy.run_path(command, run_name="__main__")
    weights = torch.load(root / "runs/train/weights/last.pt", weights_only=False)["model"]
    return all(p.isfinite().all() for p in weights.parameters())
