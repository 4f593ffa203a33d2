"""A tiny codebase with two faults, for the example plugin to repair."""

from torch import Tensor, nn


class Head(nn.Linear):
    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.view(len(features), -1))


def box_loss(predicted: Tensor, target: Tensor) -> Tensor:
    return (predicted - target).abs().mean()
