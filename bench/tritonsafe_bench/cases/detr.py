"""The installed DETRs' matchers and losses, patched and stock, with 300 queries and 80 classes."""

from __future__ import annotations

import importlib
import importlib.util
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_bench.cases.frameworks import missing
from tritonsafe_bench.contest import (
    MIXED,
    OURS,
    Case,
    Contender,
    Contest,
    precisions,
    under_autocast,
)

_QUERIES, _CLASSES = 300, 80

#: A decoder's layers. With the encoder's proposals, RT-DETR matches one more set of queries.
_LAYERS = 6

Work = Callable[[Sequence[int], torch.device], Callable[[], Any]]


def _boxes(*shape: int) -> Tensor:
    """Centres and sizes, with sides of 1% to 31% of the image."""
    size = torch.rand(*shape, 2) ** 2 * 0.3 + 0.01
    return torch.cat([size / 2 + torch.rand(*shape, 2) * (1 - size), size], -1)


def _outputs(images: int, queries: int, device: torch.device) -> dict[str, Tensor]:
    """Under autocast a model's logits are float16. Its boxes refine float32 ones, and stay so."""
    dtype = torch.float16 if torch.is_autocast_enabled() else torch.float32
    logits, boxes = torch.randn(images, queries, _CLASSES) - 3, _boxes(images, queries)
    return {"logits": logits.to(device, dtype), "pred_boxes": boxes.to(device)}


def _targets(counts: Sequence[int], key: str, device: torch.device) -> list[dict[str, Tensor]]:
    made = ({"boxes": _boxes(n), key: torch.randint(_CLASSES, (n,))} for n in counts)
    return [{name: x.to(device) for name, x in target.items()} for target in made]


def _criterion(device: torch.device) -> Any:
    config = importlib.import_module("transformers").RTDetrConfig(num_labels=_CLASSES)
    return importlib.import_module("transformers.loss.loss_rt_detr").RTDetrLoss(config).to(device)


def _matcher(counts: Sequence[int], device: torch.device) -> Callable[[], Any]:
    outputs = _outputs(len(counts), _QUERIES, device)
    return partial(_criterion(device).matcher, outputs, _targets(counts, "class_labels", device))


def _loss(counts: Sequence[int], device: torch.device) -> Callable[[], Any]:
    """Every layer's loss and the denoising losses, as the model gives them, and their gradient."""
    criterion, targets = _criterion(device), _targets(counts, "class_labels", device)
    most = max(counts)
    groups = max(1, 100 // most)
    matched = [_outputs(len(counts), _QUERIES, device) for _ in range(_LAYERS + 1)]
    noised = [_outputs(len(counts), 2 * most * groups, device) for _ in range(_LAYERS)]
    inputs = [x.requires_grad_() for outputs in (*matched, *noised) for x in outputs.values()]
    starts = torch.arange(groups, device=device)[:, None] * 2 * most
    positives = [(starts + torch.arange(n, device=device)).flatten() for n in counts]
    outputs = {
        **matched[0],
        "auxiliary_outputs": matched[1:],
        "dn_auxiliary_outputs": noised,
        "denoising_meta_values": {"dn_positive_idx": positives, "dn_num_group": groups},
    }

    def run() -> Any:
        loss: Any = sum(criterion(outputs, targets).values())
        with torch.autocast("cuda", enabled=False):
            return loss.detach(), torch.autograd.grad(loss, inputs)

    return run


def _rfdetr(counts: Sequence[int], device: torch.device) -> Callable[[], Any]:
    """It trains with 13 groups of queries."""
    matcher = importlib.import_module("rfdetr.models.matcher").HungarianMatcher(2, 5, 2)
    outputs = _outputs(len(counts), 13 * _QUERIES, device)
    outputs["pred_logits"] = outputs.pop("logits")
    return partial(matcher, outputs, _targets(counts, "labels", device), 13)


def _ultralytics(counts: Sequence[int], device: torch.device) -> Callable[[], Any]:
    kind = importlib.import_module("ultralytics.models.utils.ops").HungarianMatcher
    logits, predicted = _outputs(len(counts), _QUERIES, device).values()
    (truth,) = _targets([sum(counts)], "labels", device)
    matcher = kind({"class": 2, "bbox": 5, "giou": 2})
    return partial(matcher, predicted, logits, *truth.values(), list(counts))


def _contest(
    work: Work, counts: Sequence[int], sets: int, device: torch.device, is_mixed: bool
) -> Contest:
    torch.manual_seed(0)
    with torch.autocast("cuda", enabled=is_mixed):
        run = work(counts, device)
    run = under_autocast(run) if is_mixed else run

    def patch() -> None:
        tritonsafe.activate()
        for _ in range(5):  # the probes and the trial
            run()

    needs = 64 * sets * _QUERIES * len(counts) * sum(counts)
    stock = Contender("stock", run, prepare=tritonsafe.deactivate, needs_bytes=needs)
    return Contest([Contender(OURS, run, prepare=patch), stock], least_rounds=5)


_CROWD = [2000, *[7] * 7]

#: With the sets of 300 queries whose costs would take as much memory as stock does.
_WORK: list[tuple[str, str, Work, int, list[list[int]]]] = [
    ("transformers", "RT-DETR's matcher", _matcher, 1,
        [[1], [7] * 2, [7] * 8, [150] * 8, [150] * 16, _CROWD]),
    ("transformers", "RT-DETR's loss", _loss, 7, [[7] * 2, [7] * 8, [150] * 8]),
    ("rfdetr", "matcher", _rfdetr, 13, [[7] * 8, _CROWD]),
    ("ultralytics", "RT-DETR's matcher", _ultralytics, 1, [[7] * 8, [150] * 8, _CROWD]),
]  # fmt: skip


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for package, name, work, sets, batches in _WORK:
        if importlib.util.find_spec(package) is None:
            yield Case("detr", f"{package} {name}", partial(missing, package))
            continue
        for counts in batches:
            size = "one image of 2,000 boxes" if counts is _CROWD else f"{counts[0]} an image"
            case = f"{package} {name}, batch {len(counts)}, {size}"
            for is_mixed in precisions(device):
                build = partial(_contest, work, counts, sets, device, is_mixed)
                yield Case("detr", case + MIXED if is_mixed else case, build)
