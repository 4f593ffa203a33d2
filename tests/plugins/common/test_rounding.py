"""Pairs get the bits of the matrix that they are from, on however many threads."""

import pytest
import torch

from plugins.common.scenarios.top_k import threads
from support.compare import assert_same
from tritonsafe_plugins.common.rounding import Matrix, vectorised

FUNCTIONS = [lambda x: x.pow(6.0), lambda x: torch.pow(10, x), torch.sigmoid]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("shape", [(1, 1, 1), (9, 7, 1), (301, 333, 1), (53, 197, 11), (3, 9, 80)])
def test_each_place_has_the_matrixs_bits(shape, count):
    generator = torch.Generator().manual_seed(count)
    matrix = torch.rand(shape, generator=generator)
    row, column = (torch.rand(shape[:2], generator=generator) < 0.9).nonzero(as_tuple=True)
    with threads(count):
        for function in FUNCTIONS:
            found = Matrix(*shape).apply(function, matrix[row, column], row, column)
            assert_same(found, function(matrix)[row, column])


def test_the_place_does_matter():
    rows = torch.rand(300, 15, generator=torch.Generator().manual_seed(0))
    for function in FUNCTIONS:
        if not torch.equal(torch.stack([*map(function, rows)]), vectorised(function, rows)):
            return
    pytest.skip("this build of torch has no vector code that rounds differently")
