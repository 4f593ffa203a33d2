"""Seeded input for rotated NMS: `(boxes, scores)`."""

import math

import torch


def scattered(count, seed=0, side=1024):
    chance = torch.Generator().manual_seed(seed)
    x = torch.rand(count, 6, generator=chance)
    return torch.cat([x[:, :2] * side, 8 + x[:, 2:4] * 60, x[:, 4:5] * math.pi], 1), x[:, 5].clone()


def clustered(count, objects, seed=0):
    """Each object is detected many times."""
    boxes, scores = scattered(count, seed)
    noise = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return boxes[torch.arange(count) % objects] + noise * torch.tensor([3, 3, 2, 2, 0.1]), scores


ODD = {
    "nan": [math.nan, 50, 20, 20, 0],
    "nan angle": [50, 50, 20, 20, math.nan],
    "infinite": [50, 50, math.inf, 20, 0],
    "no size": [50, 50, 0, 0, 0],
    "no width": [50, 50, 0, 300, 0.7],
    "hairline": [50, 50, 1e-3, 3000, 0.7],
    "negative": [50, 50, -40, -30, 0.7],
    "huge": [50, 50, 1e12, 1e12, 0],
    "far": [1e30, 50, 20, 20, 0],
}


def hard(count):
    """`{name: (boxes, scores, threshold)}`."""
    boxes, scores = clustered(count, count // 6)
    classes = torch.arange(count)[:, None] % 80 * torch.tensor([7680.0, 7680, 0, 0, 0])
    found = {f"threshold {t}": (boxes, scores, t) for t in (-1, 0, 1e-8, 1e-3, 0.01, 0.7, 1)}
    found.update(
        {
            "scattered": (*scattered(count), 0.1),
            "one object": (*clustered(count, 1), 0.9),
            "identical": (boxes[:1].repeat(count, 1), scores, 0.5),
            "tied scores": (boxes, (scores * 4).round(), 0.5),
            "nan scores": (boxes, scores.where(scores > 0.1, scores * math.nan), 0.5),
            "class offsets": (clustered(count, 4)[0] + classes, scores, 0.5),
            "normalised": (boxes / torch.tensor([1024, 1024, 1024, 1024, 1]), scores, 0.5),
            "strided": (boxes.t().contiguous().t(), scores.repeat(2)[::2], 0.5),
            "with gradients": (boxes.clone().requires_grad_(), scores, 0.5),
        }
    )
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        found[str(dtype)] = boxes.to(dtype), scores.to(dtype), 0.5
    for name, row in ODD.items():
        odd = boxes.clone()
        odd[scores.argsort()[[3, count // 2]]] = torch.tensor(row, dtype=torch.float32)
        found[name] = odd, scores, 0.3
    return found
