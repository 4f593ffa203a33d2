"""`stack`, `pack` and `collate`."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data.dataloader import default_collate

import tritonsafe
from tritonsafe_bench.cases import inputs
from tritonsafe_bench.contest import OURS, Case, Contender, Contest


def _data(joined: Any) -> Any:
    return joined.data


def _stack(tensors: list[Tensor], peer: Contender) -> Contest:
    contenders = [Contender(OURS, partial(tritonsafe.stack, tensors), _data), peer]
    if hasattr(torch, "nested"):
        nested = torch.nested
        contenders.append(
            Contender(
                "nested tensor", lambda: nested.to_padded_tensor(nested.nested_tensor(tensors), 0)
            )
        )
    return Contest(
        contenders, 4 * (sum(x.numel() for x in tensors) + peer.run().numel()), has_backends=True
    )


def _stack_boxes(count: int, most: int, device: torch.device) -> Contest:
    boxes = inputs.box_lists(count, device, most)
    return _stack(boxes, Contender("pad_sequence", lambda: pad_sequence(boxes, batch_first=True)))


def _stack_images(count: int, device: torch.device) -> Contest:
    images = [
        torch.rand(3, 800 - 24 * (n % 8), 1344 - 37 * (n % 5), device=device) for n in range(count)
    ]

    def fill_and_copy() -> Tensor:
        out = images[0].new_zeros(count, 3, 800, 1344)
        for room, image in zip(out, images):
            room[:, : image.shape[1], : image.shape[2]] = image
        return out

    return _stack(images, Contender("fill and copy", fill_and_copy))


def _pack(count: int, most: int, device: torch.device) -> Contest:
    boxes = inputs.box_lists(count, device, most)

    def with_offsets() -> tuple[Tensor, Tensor]:
        return torch.cat(boxes), torch.tensor([0, *(x.shape[0] for x in boxes)]).cumsum(0)

    contenders = [
        Contender(OURS, partial(tritonsafe.pack, boxes), _data),
        Contender("cat", lambda: torch.cat(boxes)),
        Contender("cat and offsets", with_offsets, lambda found: found[0]),
    ]
    return Contest(contenders, 8 * sum(x.numel() for x in boxes), has_backends=True)


def _collate(count: int, side: int) -> Contest:
    """Every sample has as many boxes, or the default collate could not take part."""
    batch = [
        {"image": torch.rand(3, side, side), "boxes": inputs.boxes(9, n), "id": n}
        for n in range(count)
    ]
    collate = tritonsafe.Collate()
    contenders = [
        Contender(OURS, lambda: collate(batch), lambda found: [*map(_data, found.values())]),
        Contender(
            "default_collate",
            lambda: default_collate(batch),
            lambda found: [*found.values()],
            tritonsafe.deactivate,
        ),
    ]
    return Contest(contenders)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for count, most in ((8, 40), (32, 40), (320, 40), (32, 10_000)):
        name, in_quick = f"{count} box lists of under {most:,} rows", (count, most) == (32, 40)
        yield Case("stack", name, partial(_stack_boxes, count, most, device), in_quick)
        yield Case("pack", name, partial(_pack, count, most, device), in_quick)
    yield Case("stack", "8 images of up to 800 x 1344", partial(_stack_images, 8, device))
    for count, side in ((8, 640), (64, 64)):
        yield Case(
            "collate",
            f"{count} samples of {side} px, on the CPU",
            partial(_collate, count, side),
            count == 8,
        )
