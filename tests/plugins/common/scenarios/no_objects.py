"""What every framework's detectors are put through, with and without objects."""

import os
import random
import traceback

import numpy as np
import torch

from plugins.common.scenarios.helpers import digest

SIDE = 128
BOXES = torch.tensor([[16.0, 20, 90, 100], [60, 8, 120, 56]])

#: The number of objects in each image. The first batch shows that the set-up itself works.
BATCHES = {"objects": (2, 2), "one empty": (0, 2), "none": (0, 0)}


def masks_of(boxes, side=SIDE):
    """`(boxes, side, side)`, each filling its box."""
    masks = torch.zeros(len(boxes), side, side, dtype=torch.bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes.long()):
        mask[top:bottom, left:right] = True
    return masks


def outcome(function, *args):
    """Its result from fixed seeds, or the text of its error."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    try:
        return function(*args)
    except Exception as error:
        if os.environ.get("TEST_TRACES"):
            return traceback.format_exc()
        return f"{type(error).__name__}: {error}"


def step(model, losses_of, counts):
    """Each loss, and the bits of the gradients. It raises unless all are finite."""
    model.train()
    model.zero_grad(set_to_none=True)
    losses = losses_of(counts)
    values = {name: loss.item() for name, loss in losses.items()}
    if faulty := [name for name, value in values.items() if not np.isfinite(value)]:
        raise FloatingPointError(f"not finite: {faulty}")
    sum(losses.values()).backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    for name, x in (*gradients.items(), *model.named_buffers()):
        if x.isnan().any() or (name in gradients and x.isinf().any()):
            raise FloatingPointError(f"not finite: {name}")
    return {"losses": values, "gradients": digest(gradients.values())}


def steps(model, losses_of):
    """The outcome of each of `BATCHES`. `losses_of(counts)` returns a dict of scalars."""
    return {name: outcome(step, model, losses_of, counts) for name, counts in BATCHES.items()}
