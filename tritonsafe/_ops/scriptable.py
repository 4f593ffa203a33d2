"""What TorchScript compiles in place of the ops that torch has too.

It works from torch 2.1, and the scripted ops take none of our keyword arguments.
"""

from typing import Any, Callable, List, TypeVar

import torch
from torch import Tensor

F = TypeVar("F")


def scripted_as(stock: Callable[..., Tensor]) -> Callable[[F], F]:
    def decorate(op: Any) -> Any:
        op.__prepare_scriptable__ = lambda: stock
        return op

    return decorate


def nonzero(x: Tensor) -> Tensor:
    return torch.nonzero(x)


def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    return torch.masked_select(x, mask.to(x.device))


def reshape(x: Tensor, shape: List[int]) -> Tensor:
    return x.reshape(shape)


def view(x: Tensor, shape: List[int]) -> Tensor:
    return x.view(shape)


def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.gather(x, dim, index.to(x.device))


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.index_select(x, dim, index.to(x.device))
