"""Runs on a checkout of MonoFlex or on its stand-in, whichever is on the path."""

import importlib.util
import os
import pdb
from types import SimpleNamespace

import torch
from model.head.detector_loss import Loss_Computation

SLOTS = 4


def _debugger():
    raise RuntimeError("opened the debugger")


pdb.set_trace = _debugger


def build(changes=()):
    if importlib.util.find_spec("config") is None:
        return Loss_Computation(None)
    from config import cfg

    root = os.path.dirname(os.path.dirname(importlib.util.find_spec("config").origin))
    cfg = cfg.clone()
    cfg.merge_from_file(os.path.join(root, "runs", "monoflex.yaml"))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu"])
    cfg.MODEL.HEAD.LOSS_NAMES = [name for name in cfg.MODEL.HEAD.LOSS_NAMES if name not in changes]
    return Loss_Computation(cfg)


def pinhole(points):
    return torch.cat([points[:, :2] * points[:, 2:] / 700, points[:, 2:]], 1)


def target(objects, truncated=False, degenerate=False, move=lambda x: x):
    present = (torch.arange(SLOTS) < objects).to(torch.uint8)
    heatmap = torch.zeros(3, 8, 8)
    heatmap[0, 4, :objects] = 1
    fields = {
        "hm": heatmap,
        "reg_mask": present,
        "reg_weight": present.float(),
        "trunc_mask": present * truncated,
        "cls_ids": torch.zeros(SLOTS, dtype=torch.int32),
        "target_centers": torch.full((SLOTS, 2), 4, dtype=torch.int32),
        "2d_bboxes": torch.tensor([[2.0, 2, 2 if degenerate else 6, 7]] * SLOTS),
        "keypoints": torch.rand(SLOTS, 10, 3).round(),
        "keypoints_depth_mask": torch.ones(SLOTS, 3),
        "dimensions": torch.rand(SLOTS, 3) + 1,
        "locations": torch.rand(SLOTS, 3) + 9,
        "offset_3D": torch.rand(SLOTS, 2),
        "rotys": torch.rand(SLOTS),
        "alphas": torch.rand(SLOTS),
        "orientations": torch.tensor([[1.0, 0, 0, 0, 0.2, 0, 0, 0]] * SLOTS),
        "pad_size": torch.zeros(2),
        "ori_img": torch.zeros(1),
    }
    fields = {name: move(x) for name, x in fields.items()}
    fields["calib"] = SimpleNamespace(f_u=700.0, project_image_to_rect=pinhole)
    return SimpleNamespace(get_field=fields.__getitem__)


def step(targets, changes=()):
    heads = {"cls": torch.rand(2, 3, 8, 8) * 0.8 + 0.1, "reg": torch.rand(2, 50, 8, 8)}
    loss = build(changes)
    losses, log = loss({name: x.requires_grad_() for name, x in heads.items()}, targets)
    attached = [name for name, value in losses.items() if value.requires_grad]
    sum(losses.values()).backward()
    heatmaps = torch.stack([t.get_field("hm") for t in targets])
    return {
        "losses": {name: value.detach() for name, value in losses.items()},
        "log": log,
        "attached": attached,
        "gradients": [x.grad for x in heads.values()],
        "heatmap": loss.loss_weights["hm_loss"]
        * loss.cls_loss_fnc(heads["cls"], heatmaps)[0].detach(),
    }


FEWER = ("corner_loss", "weighted_avg_depth_loss", "trunc_offset_loss")


def case_normal():
    return step([target(3), target(1, truncated=True)])


def case_one_empty_image():
    return step([target(0), target(2)])


def case_normal_with_fewer_losses():
    return step([target(3), target(1)], FEWER)


def case_empty():
    return step([target(0), target(0)])


def case_empty_with_fewer_losses():
    return step([target(0), target(0)], FEWER)


def case_truncated():
    return step([target(2, truncated=True), target(0)])


def case_degenerate():
    return step([target(2, degenerate=True), target(1, degenerate=True)])


def prepared(move):
    loss = build()
    constants = vars(loss.anno_encoder)  # made on MODEL.DEVICE
    constants.update({name: move(x) for name, x in constants.items() if torch.is_tensor(x)})
    fields = loss.prepare_targets([target(3, move=move), target(1, move=move)])[1]
    found = loss.prepare_predictions(fields, {"reg": move(torch.rand(2, 50, 8, 8))})
    return [{name: x.cpu() for name, x in part.items()} for part in found[:2]]


def case_on_the_cpu():
    return prepared(lambda x: x)


def case_on_another_device():
    from support.second_device import move

    return prepared(move)
