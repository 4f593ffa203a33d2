import torch
import utils  # noqa: F401  the real one imports from it


class Model(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 8, stride=8)
        self._initialize_biases()

    def _initialize_biases(self, cf=None):
        first = self.bias.view(1, -1)
        first[:, 0] -= 4
        self.bias = torch.nn.Parameter(first.view(-1))
