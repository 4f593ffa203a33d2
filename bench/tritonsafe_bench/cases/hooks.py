"""What the hooks on the loader and on the backward pass add to a training step.

A real step would hide microseconds in its noise, so here the images are ready and the arithmetic is
next to nothing. All that our hooks read is of a real size: the batch, and the weights. The peer is
the same loop in a process of its own, since one process cannot have the hooks both on and off.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import weakref
from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from tritonsafe_bench.contest import OURS, Case, Contender, Contest

#: One call runs so many steps. Its milliseconds are then one step's microseconds.
STEPS = 1000

_IMAGES, _BOXES, _SIDE = 16, 7, 640

#: As many as eight workers have under way. With fewer, the loop would wait for its one worker.
_PREFETCHED = 16


class _Images(Dataset[Any]):
    def __init__(self) -> None:
        self.files = [f"/data/coco/images/train2017/{i:012}.jpg" for i in range(118_000)]
        self._image = torch.rand(3, _SIDE, _SIDE)
        corners = torch.rand(_BOXES, 2) * _SIDE / 2
        self._boxes = torch.cat([corners, corners + 20], 1)
        self._labels = torch.arange(_BOXES)

    def __len__(self) -> int:
        return len(self.files)

    def _open(self, file: str) -> Tensor:
        return self._image

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        return self._open(self.files[index]), {"boxes": self._boxes, "labels": self._labels}


class _Reach(torch.autograd.Function):
    """Puts all the weights in the graph, and spends no time on their gradients."""

    @staticmethod
    def forward(_: Any, loss: Tensor, *weights: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(context.needs_input_grad) - 1)


def _weights(device: torch.device) -> list[nn.Parameter]:
    """As many as ResNet-50 has, and of about its 24 million values: 53 convolutions and norms."""
    shapes = [shape for _ in range(53) for shape in ((512, 96, 3, 3), (512,), (512,))]
    return [nn.Parameter(torch.ones(shape, device=device)) for shape in shapes]


def _serve(workers: int, device: torch.device) -> None:
    """Run `STEPS` steps for each line that comes in."""
    torch.set_num_threads(1)
    stem, weights = nn.Parameter(torch.ones(64, 3, 7, 7, device=device)), _weights(device)
    torch.optim.SGD([stem], 0.1)  # with dynamo, which this loads, each of our hooks takes longer
    options: Any = {"num_workers": workers, "prefetch_factor": _PREFETCHED} if workers else {}
    loader = DataLoader(_Images(), _IMAGES, shuffle=True, collate_fn=len, **options)
    batches = (batch for _ in iter(int, 1) for batch in loader)
    for _ in sys.stdin:
        for _ in range(STEPS):
            next(batches)
            _Reach.apply(stem.sum(), *weights).backward()
        print(float(stem.grad.sum()) > 0, flush=True)  # type: ignore[union-attr]


class _Loop:
    def __init__(self, workers: int, device: torch.device, **settings: str) -> None:
        self._cache = tempfile.TemporaryDirectory()  # or `tritonsafe why` would show this run
        self._process: Any = subprocess.Popen(
            [sys.executable, "-m", __name__, str(workers), str(device)],
            env={**os.environ, "TRITONSAFE_CACHE": self._cache.name, **settings},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        weakref.finalize(self, self._process.communicate)

    def run(self) -> str:
        print(file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError("the loop has ended")
        return str(answer)


def _contest(workers: int, device: torch.device) -> Contest:
    ours, stock = _Loop(workers, device), _Loop(workers, device, TRITONSAFE_DISABLE="1")
    contenders = [Contender(OURS, ours.run), Contender("eager torch", stock.run)]
    return Contest(contenders, least_rounds=25)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for workers in (0, 1):
        name = f"{STEPS:,} empty steps of {_IMAGES} images, num_workers={workers}"
        yield Case("hooks", name, partial(_contest, workers, device))


if __name__ == "__main__":
    _serve(int(sys.argv[1]), torch.device(sys.argv[2]))
