"""Batches for DETR's family, and ways to compare what is made of them."""

import contextlib
import os
import sys
from unittest import mock

import torch

from plugins.common.scenarios.helpers import digest, inputs_device
from plugins.common.scenarios.stages import capped

CLASSES = 7

#: The boxes of each image: usual, with empty images, more than there are queries, and alone.
COUNTS = [7, 3, 12, 1], [0, 9, 0], [2, 130, 5], [11], [0, 0]

IS_FULL_SIZE = bool(os.environ.get("TEST_FULL_SIZE"))
CROWD = [3, 2500 if IS_FULL_SIZE else 600]


def cap(usual, at_full_size):
    """The megabytes in which `CROWD` is rescued."""
    return at_full_size if IS_FULL_SIZE else usual


def boxes(*shape):
    """Centres and sizes, within the image."""
    size = torch.rand(*shape, 2) ** 2 * 0.3 + 0.004
    return torch.cat([size / 2 + torch.rand(*shape, 2) * (1 - size), size], -1)


def targets(counts, labels="labels"):
    return [
        {
            "boxes": boxes(n),
            labels: torch.randint(CLASSES, (n,)),
            "image_id": torch.tensor([40 + i]),
        }
        for i, n in enumerate(counts)
    ]


def batches(labels="labels", dtype=torch.float32):
    """Logits, predicted boxes and targets. Every other has twins, which tie, and is a strided view."""
    for number, counts in enumerate(COUNTS * 2):
        truth, queries = targets(counts, labels), 78 + 6 * number
        logits, predicted = (
            torch.randn(len(counts), queries, CLASSES) * 3,
            boxes(len(counts), queries),
        )
        logits, predicted = logits.to(dtype), predicted.to(dtype)
        if number % 2:
            for x in (*logits, *predicted, *(y[key] for y in truth for key in ("boxes", labels))):
                x[1::2] = x[:-1:2]
            logits, predicted = logits[:, 6:], predicted[:, 6:]
        yield logits, predicted, truth


def solved(matcher, calls):
    """Each call's result, and the bits of every matrix that the solver was given."""
    module, seen = sys.modules[type(matcher).__module__], []
    solve = module.linear_sum_assignment

    def noting(costs):
        seen.append((tuple(costs.shape), digest([torch.as_tensor(costs, device="cpu") + 0])))
        return solve(costs)

    calls = list(calls)
    with mock.patch.object(module, "linear_sum_assignment", noting):
        matcher(*calls[0])
        seen.clear()  # the probes call the solver too
        return [matcher(*call) for call in calls], sorted(seen)


@contextlib.contextmanager
def autocast():
    """Yields the dtype that it gives a model's outputs."""
    kind = inputs_device().type
    with torch.autocast(kind):
        yield torch.float16 if kind == "cuda" else torch.bfloat16


def step(model, loss_of):
    """The loss, the gradients, and the next random number."""
    torch.manual_seed(1)
    model.zero_grad()
    loss = loss_of()
    loss.backward()
    gradients = [x.grad for x in model.parameters() if x.grad is not None]
    assert loss.isfinite() and all(x.isfinite().all() for x in gradients)
    return loss.item(), digest(x + 0 for x in gradients), torch.rand(1).item()


def with_and_without_a_cap(megabytes, run_step, attention):
    """The loss, and the lengths of that attention's gradients, which rounding hardly changes."""

    def run():
        loss, *_ = run_step()
        return loss, [x.grad.norm().item() for x in attention.parameters()]

    return capped(megabytes, run), run()
