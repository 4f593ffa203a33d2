"""YOLOv7's loss, from the checkout or stand-in that is on the path."""

from types import SimpleNamespace

import torch
from utils import loss

from support.second_device import move

TARGETS = torch.tensor([[0, 1, 0.5, 0.5, 0.3, 0.4], [1, 0, 0.3, 0.3, 0.2, 0.2]])
STRIDES = (8, 16, 32)


def built(targets, place=lambda x: x, name="ComputeLossOTA"):
    """The constructor wants a whole model, of which `build_targets` reads only this."""
    if not hasattr(loss, name):
        name = "ComputeLossOTA"
    computer = object.__new__(getattr(loss, name))
    settings = SimpleNamespace(na=1, nc=2, nl=3, hyp={"anchor_t": 4.0}, stride=STRIDES)
    vars(computer).update(vars(settings), anchors=place(torch.ones(3, 1, 2)))
    p = [place(torch.randn(2, 1, 64 // stride, 64 // stride, 7)) for stride in STRIDES]
    with torch.no_grad():
        found = computer.build_targets(p, place(targets), place(torch.zeros(2, 3, 64, 64)))
    return [x for part in found for x in part]


def case_usual():
    return built(TARGETS)


def case_on_a_device():
    return [x.cpu() for x in built(TARGETS, move)]


def case_empty():
    kinds = ("ComputeLossOTA", "ComputeLossAuxOTA")
    return {(len(x), x.device.type) for name in kinds for x in built(TARGETS[:0], name=name)}


def case_empty_on_a_device():
    return {x.device == move(TARGETS).device for x in built(TARGETS[:0], move)}
