"""Awkward masks, and what the ops on masks must give for them, in plain Python."""

import itertools
import random

import torch

DTYPES = torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16
DTYPES += torch.float32, torch.float64


def masks(seed, count, height, width, dtypes=DTYPES):
    """Blank, full and noisy ones, and boxes that reach the edges, in any dtype and layout."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    made = torch.zeros(count, height, width, dtype=torch.bool)
    for mask in made:
        for _ in range(draw.randrange(3)):
            rows, columns = (
                sorted(draw.choices([0, n, draw.randint(0, n)], k=2)) for n in mask.shape
            )
            mask[slice(*rows), slice(*columns)] = True
        mask ^= torch.rand(mask.shape) < draw.choice([0, 0, 0, 0.01, 0.5])

    dtype = draw.choice(dtypes)
    if dtype.is_floating_point:
        made = torch.where(made, draw.choice([1.0, -0.25, torch.nan]), draw.choice([0.0, -0.0]))
    elif dtype != torch.bool:
        made = made * draw.choice([1, 255] if dtype == torch.uint8 else [1, -1, 256])
    order = draw.choice([(0, 1, 2), (0, 1, 2), (0, 2, 1), (1, 2, 0)])
    stored = made.to(dtype).permute(order).contiguous().permute([order.index(n) for n in range(3)])
    if draw.random() < 0.2:
        return stored.repeat_interleave(2, 2)[:, :, 1::2]
    return stored


def pair(seed, most=6, sides=(1, 2, 7, 40, 131), dtypes=DTYPES):
    draw = random.Random(seed)
    size = draw.choices(sides, k=2)
    return [masks(seed + n, draw.randint(1, most), *size, dtypes) for n in (1, 2)]


def iou(a, b):
    a, b = (x.flatten(1) != 0 for x in (a, b))
    shared, union = (a[:, None] & b).sum(2), (a[:, None] | b).sum(2)
    return (shared.float() / union.float()).nan_to_num()


def run_lengths(mask):
    pixels = (mask != 0).t().flatten().tolist()
    lengths = [len(list(run)) for _, run in itertools.groupby(pixels)]
    return lengths if pixels and not pixels[0] else [0, *lengths]


def compressed(lengths):
    text = []
    for place, length in enumerate(lengths):
        number = length - (lengths[place - 2] if place > 2 else 0)
        while not -16 <= number < 16:
            text.append(48 + 32 + number % 32)
            number //= 32
        text.append(48 + number % 32)
    return bytes(text)


def encoded(masks, form=compressed):
    return [{"size": list(mask.shape), "counts": form(run_lengths(mask))} for mask in masks]
