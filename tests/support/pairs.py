"""Inputs for the ops on pairs, and their results worked out the plain way."""

import math
import random

import torch

from support import matching

ODD = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-40, 3e38]


def grid(side, strides=(8, 16, 32)):
    """The centres of a square image's cells, level by level, and each one's stride."""
    axes = [(torch.arange(side // stride) + 0.5) * stride for stride in strides]
    levels = [torch.cartesian_prod(axis, axis).flip(1) for axis in axes]
    sizes = [torch.full((len(x),), float(stride)) for x, stride in zip(levels, strides)]
    return torch.cat(levels), torch.cat(sizes)


def crowd(count, side, most=None):
    return matching.random_boxes(count, side, 0, least=3, most=most or side // 2), grid(side)[0]


def _spoilt(x, chance):
    for _ in range(chance.choice([0, 0, 4])):
        x.view(-1)[chance.randrange(x.numel())] = chance.choice(ODD)
    return x if chance.random() < 0.7 else x.transpose(0, -1).contiguous().transpose(0, -1)


def odd_scene(seed, most_boxes=20):
    """Whole numbers that coincide, in every form of batch, some of them strided or not finite."""
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    images = chance.choice([(), (1,), (2,)])

    def corners(*shape):
        low = torch.randint(20, (*shape, 2), generator=generator).float().sort(-2).values
        return torch.cat([low, low + torch.randint(-1, 9, low.shape, generator=generator)], -1)

    boxes = corners(*images, chance.randint(1, most_boxes))
    anchors = corners(*chance.choice([(), images]), chance.choice([1, 16, 63, 64, 65, 200]))
    anchors = anchors[..., : chance.choice([2, 4])].contiguous()
    return _spoilt(boxes, chance), _spoilt(anchors, chance)


def odd_list(seed, most_groups=30):
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    count, size = chance.randint(1, most_groups), chance.choice([1, 5, 128, 129, 300, 1100])
    groups = (torch.rand(size, generator=generator) ** 3 * (count + 2)).long().roll(1)
    groups = groups.masked_fill(groups == count + 1, chance.choice([-1, -(2**40), 2**40]))
    values = torch.randint(-9, chance.choice([0, 9, 999]), (size,), generator=generator) / 4
    dtype = chance.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
    return groups, _spoilt(values, chance).to(dtype), count


def meeting(boxes, anchors, margin):
    boxes, anchors = boxes[..., :, None, :], anchors[..., None, :, :]
    gaps = torch.cat([anchors[..., -2:] - boxes[..., :2], boxes[..., 2:] - anchors[..., :2]], -1)
    return (gaps > margin).all(-1).flatten(0, -2).nonzero(as_tuple=True)


def top(groups, values, k, count):
    lists = [[] for _ in range(count)]
    for pair, (group, value) in enumerate(zip(groups.tolist(), values.tolist())):
        if 0 <= group < count:
            lists[group].append((0, 0, pair) if math.isnan(value) else (1, -value, pair))
    return torch.tensor([([pair for *_, pair in sorted(x)] + [-1] * k)[:k] for x in lists])
