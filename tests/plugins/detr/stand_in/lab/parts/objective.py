import torch


def rounded_iou(a, b):
    """Of the circles with the boxes' centres and widths, roughly."""
    gap = (a[:, None, :2] - b[:, :2]).square().sum(2)
    return torch.exp(-gap / (a[:, None, 2] + b[:, 2]).square()), gap


def relative_iou(a, b):
    """Each pair depends on the others."""
    return rounded_iou(a, b)[0].softmax(1)


def box_loss(a, b):
    overlaps, _ = rounded_iou(a, b)
    return (1 - torch.diag(overlaps)).sum()


def relative_loss(a, b):
    return (1 - torch.diag(relative_iou(a, b))).sum()
