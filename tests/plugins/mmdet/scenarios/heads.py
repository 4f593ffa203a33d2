"""The targets that mmdet 3's shipped heads make for a batch, as their losses ask for them."""

from functools import partial

import torch
from mmdet.structures.mask import BitmapMasks
from mmengine import MessageHub

from plugins.common.scenarios import fused
from plugins.mmdet.scenarios import api
from plugins.mmdet.scenarios import assigners as mmdet_assigners
from support import crowds


def _head(folder, name, classes, **train_cfg):
    model = api.Config.fromfile(f"{api.CONFIGS}/{folder}/{name}").model
    model.train_cfg = {**model.get("train_cfg", {}), **train_cfg} or None
    model.bbox_head.update(num_classes=classes, train_cfg=model.train_cfg, in_channels=32)
    model.bbox_head.update(stacked_convs=1, feat_channels=32)
    return api.build_detector(model.bbox_head).cuda()


def _truth(images):
    return [api.InstanceData(bboxes=x.boxes, labels=x.labels) for x in images]


def _levels(rows, side, half):
    """From `(anchors, channels)` for each image, a map for each level."""
    sides = [side // stride for stride in (8, 16, 32)]
    levels = torch.stack(rows).to(half or torch.float32).split([n * n for n in sides], 1)
    return [x.mT.unflatten(2, (n, n)) for x, n in zip(levels, sides)]


class _Taken(Exception):
    """Ends a loss once it has its targets."""


def _targets(head, *arguments):
    """What `get_targets` gives and leaves in its lists."""

    def take(*args, **kwargs):
        found = type(head).get_targets(head, *args, **kwargs)
        raise _Taken(found, [x for x in args[2:4] if isinstance(x[0], torch.Tensor)])

    head.get_targets = take
    try:
        return head.loss_by_feat(*arguments)
    except _Taken as taken:
        return _plain(taken.args)


def _plain(x):
    if isinstance(x, (list, tuple)):
        return [*map(_plain, x)]
    return dict(sorted(vars(x).items())) if hasattr(x, "pos_inds") else x


def rtmdet(kind, count, seed, half, masks=False, change=None):
    """One image is padded, so that some anchors are not valid. The options vary with the seed."""
    workload = crowds.workload(count, (11, 1, 80)[seed % 3])
    images, side = workload.images(kind, seed), workload.side
    options = {"pos_weight": 2.5, "allowed_border": 0} if seed % 2 else {}
    name = f"rtmdet{'-ins' * masks}_tiny_8xb32-300e_coco.py"
    head, truth = _head("rtmdet", name, workload.classes, **options), _truth(images)
    metas = [{"img_shape": (side, side), "pad_shape": (side, side)} for _ in images]
    metas[0].update(img_shape=(side - 40, 30), pad_shape=(side - 40, side - 70))
    sides = [
        torch.cat([x.points - x.predicted[:, :2], x.predicted[:, 2:] - x.points], 1) for x in images
    ]
    maps = [_levels(rows, side, half) for rows in ([x.logits for x in images], sides)]
    if change:
        change(head)

    def with_masks():
        for one in truth:
            shapes = torch.zeros(len(one), side, side, dtype=torch.uint8)
            for shape, (x1, y1, x2, y2) in zip(shapes[1:], one.bboxes[1:].long()):
                shape[y1:y2, x1 : (x1 + x2) // 2] = 1
            one.masks = BitmapMasks(shapes.cpu().numpy(), side, side)
        kernels = [x[:, :1].expand(-1, head.num_gen_params, -1, -1) for x in maps[0]]
        return _targets(head, *maps, kernels, None, truth, metas)

    return with_masks if masks else partial(_targets, head, *maps, truth, metas)


class _Recorder(torch.nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def forward(self, predicted, target):
        self.seen.append((predicted, target))
        return torch.zeros(())


def yolox(kind, count, seed, half):
    workload = crowds.workload(count, (11, 1, 80)[seed % 3])
    images, head = (
        workload.images(kind, seed),
        _head("yolox", "yolox_s_8xb8-300e_coco.py", workload.classes),
    )
    head.use_l1 = seed % 2 == 0
    offsets = []
    for x in images:
        centre, size = (crowds.centred(x.predicted) / x.strides[:, None]).split(2, 1)
        offsets.append(torch.cat([centre - x.points / x.strides[:, None] + 0.5, size.log()], 1))
    rows = [x.logits for x in images], offsets, [x.logits[:, :1].flip(0) for x in images]
    maps = [_levels(some, workload.side, half) for some in rows]

    def call():
        seen = []
        for name in ("obj", "cls", "bbox", "l1"):
            setattr(head, f"loss_{name}", _Recorder(seen))
        head.loss_by_feat(*maps, _truth(images), [{}] * len(images))
        return seen

    return call


def _untrained(folder, name, kind, count, seed, half):
    """These heads have five levels, and are given their own predictions."""
    workload = crowds.workload(count, 80)
    head, side = _head(folder, name, workload.classes), workload.side
    MessageHub.get_current_instance().update_info("epoch", 9)  # before that, TOOD uses ATSS
    images = workload.images(kind, seed)
    with torch.no_grad():
        maps = head([torch.randn(len(images), 32, *[-(-side // 2**n)] * 2) for n in range(3, 8)])
    metas = [{"img_shape": (side, side), "pad_shape": (side, side)}] * len(images)
    return partial(_targets, head, *maps, _truth(images), metas)


HEADS = {"rtmdet": rtmdet, "rtmdet_ins": partial(rtmdet, masks=True), "yolox": yolox}
OTHERS = {
    "atss": partial(_untrained, "atss", "atss_r50_fpn_1x_coco.py"),
    "tood": partial(_untrained, "tood", "tood_r50_fpn_1x_coco.py"),
    "fcos": partial(_untrained, "fcos", "fcos_r50-caffe_fpn_gn-head_1x_coco.py"),
}

globals().update(fused.cases({**HEADS, **OTHERS}, within=("get_targets", "multi_apply", "run")))


def _changed(change):
    return rtmdet("trained", 30, 0, None, change=change)()


def _subclassed(part, **methods):
    part.__class__ = type("Fork", (type(part),), methods)


def case_own_iou():
    def halved(self, *boxes, **options):
        return api.assigners.BboxOverlaps2D()(*boxes, **options) / 2

    return _changed(lambda head: _subclassed(head.assigner.iou_calculator, __call__=halved))


def case_own_sampler():
    def sample(self, assigned, *rest):
        assigned.gt_inds[::2] = 0
        return type(self).__base__.sample(self, assigned, *rest)

    return _changed(lambda head: _subclassed(head.sampler, sample=sample))


def case_own_head():
    def single(self, scores, *rest, **options):
        return type(self).__base__._get_targets_single(self, -scores, *rest, **options)

    return _changed(lambda head: _subclassed(head, _get_targets_single=single))


def case_k_of_16():
    return _changed(lambda head: setattr(head.assigner, "topk", 16))


def case_crowd():
    """A step of the whole detector, which has no room for stock's assigner."""
    model = mmdet_assigners.shipped("rtmdet", "rtmdet_tiny_8xb32-300e_coco.py")
    samples = []
    for name, count in (("calm.png", 3), ("crowd.png", 10_000)):
        shapes = dict.fromkeys(("img_shape", "pad_shape"), (64, 64))
        samples.append(api.DetDataSample(metainfo={"img_path": name, **shapes}))
        (samples[-1].gt_instances,) = _truth([crowds.image("tiny", count, side=64)])
    from support import free_memory

    with free_memory.only(10**9):
        return list(model.cuda()(torch.rand(2, 3, 64, 64), samples, mode="loss"))
