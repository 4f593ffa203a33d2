"""How a `reimplement` row reads the arguments of a fork that has added some."""

import pytest

from tritonsafe.experimental import reimplement
from tritonsafe.plugin import Mismatch

ROW = reimplement(
    "net:f", reason="why", read=lambda function, x: x, around=lambda runner, call, stock: call
)


def fork(x, more=None, *, flag=False):
    raise AssertionError("the stock code ran")


def test_those_that_have_their_defaults_are_passed_over():
    assert ROW.check(fork) is None
    assert ROW.replacement(fork, "read", None, flag=False) == "read"


@pytest.mark.parametrize(("more", "flag"), [(1, False), (None, True)])
def test_any_other_leaves_the_call_to_the_stock_code(more, flag):
    with pytest.raises(Mismatch, match="an argument that the plugin does not take"):
        ROW.replacement(fork, "read", more, flag=flag)
