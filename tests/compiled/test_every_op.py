"""This reads the table, so a new op's kernel is run with no new test."""

import pytest

from support.compare import assert_same
from tritonsafe._ops.table import OPS


@pytest.mark.slow
@pytest.mark.needs("every_kernel", "gcc")
@pytest.mark.parametrize("op", OPS.values(), ids=list(OPS))
def test_a_case_of_the_self_test_passes_as_ptx(op, gpu, device):
    case = next(iter(op.cases(device, False)))
    assert_same(case.ours(backend="triton"), case.stock())
    assert gpu.launches
