import torch
from scipy.optimize import linear_sum_assignment
from torch import nn


class Pairing(nn.Module):
    """A cost of its own, with random numbers that the whole batch shares."""

    def forward(self, guesses, truth):
        costs = self.costs(guesses, truth).view(*guesses["pred_boxes"].shape[:2], -1)
        blocks = costs.split([len(x["boxes"]) for x in truth], -1)
        return [[*map(torch.as_tensor, linear_sum_assignment(x[n]))] for n, x in enumerate(blocks)]

    @torch.no_grad()
    def costs(self, guesses, truth):
        gaps = guesses["pred_boxes"].flatten(0, 1)[:, None] - torch.cat([x["boxes"] for x in truth])
        scores = guesses["scores"].flatten(0, 1)[:, torch.cat([x["labels"] for x in truth])]
        return (gaps.square() * (1 + torch.rand(4))).sum(2) - 0.01 * scores


class Scaled(Pairing):
    """Each image's costs depend on the others'."""

    def costs(self, guesses, truth):
        found = super().costs(guesses, truth)
        return found / found.mean()


class Relative(Pairing):
    """Its helper takes two lists of one shape for pairs, as it does in the loss."""

    @staticmethod
    def offsets(anchors, boxes):
        if anchors.shape != boxes.shape:
            anchors, boxes = anchors[:, None], boxes[None]
        return (boxes - anchors) / (anchors + 0.1)

    @torch.no_grad()
    def costs(self, guesses, truth):
        offsets = self.offsets(
            guesses["pred_boxes"].flatten(0, 1), torch.cat([x["boxes"] for x in truth])
        )
        scores = guesses["scores"].flatten(0, 1)[:, torch.cat([x["labels"] for x in truth])]
        return offsets.abs().sum(-1).squeeze() - 0.01 * scores
