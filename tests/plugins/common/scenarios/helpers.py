import contextlib
import hashlib
import importlib
import math
import os

import torch

from support import matching


def digest(tensors):
    """Bits, in a form small enough to pickle for every weight of a model."""
    found = hashlib.sha256()
    for x in tensors:
        found.update(b"none" if x is None else x.detach().cpu().contiguous().numpy().tobytes())
    return found.hexdigest()


def yolo_module(name):
    """Before 8.0.136 they were in `ultralytics.yolo`."""
    try:
        return importlib.import_module(f"ultralytics.{name}")
    except ModuleNotFoundError:
        return importlib.import_module(f"ultralytics.yolo.{name.replace('models.yolo', 'v8')}")


def inputs_device():
    """Where the scenario's own tensors are: on the simulated GPU, if there is one."""
    return torch.empty(0).device


def mixed_precision():
    """A GPU's, under `TEST_AMP=1`."""
    return torch.autocast("cuda") if os.environ.get("TEST_AMP") else contextlib.nullcontext()


def train(model, losses_of, steps=3):
    """Each step's losses and gradients."""
    model.to(inputs_device())
    optimiser, history = torch.optim.SGD(model.parameters(), lr=1e-6), []
    for step in range(steps):
        optimiser.zero_grad()
        with mixed_precision():
            losses = losses_of(step)
        total = sum(
            sum(x.sum() for x in loss) if isinstance(loss, list) else loss
            for loss in losses.values()
        )
        assert math.isfinite(total.item()), losses
        total.backward()
        history.append((total.item(), digest(p.grad for p in model.parameters())))
        optimiser.step()
    return history


def boxes_of(count, side, seed=0):
    return matching.random_boxes(count, side, seed, least=8, most=side // 3).clamp(max=side)


def hard_scenes(with_nan=True):
    """Large enough to be fused: `{name: (boxes, anchors)}`."""
    anchors = matching.grid_anchors(256, 256)
    boxes = matching.awkward_boxes(62, 256, anchors)
    scenes = {"plain": (boxes, anchors), "whole numbers": (boxes.round(), anchors.round())}
    for name, corners in matching.ODDITIES.items():
        if with_nan or name not in ("nan", "inf", "huge"):
            odd = torch.tensor([corners], dtype=torch.float32)
            scenes[f"{name} box"] = torch.cat([boxes[:5], odd, boxes[5:]]), anchors
            scenes[f"{name} both"] = torch.cat([odd, boxes]), torch.cat([anchors, odd])
    return scenes


def attempt(function, *args):
    """The result, or the type of the exception."""
    try:
        return function(*args)
    except (AssertionError, RuntimeError, ValueError) as error:
        return type(error).__name__
