"""Running a function as stock, and then under the guard."""

import pytest

import tritonsafe
from support.compare import text_of
from support.features import TORCH

elsewhere = pytest.mark.needs("second_device")
strict_clamp = pytest.mark.skipif(TORCH < (1, 12), reason="this torch truncates a float bound")


def move(x):
    from support import second_device

    return second_device.move(x)


def repaired(function, *args, stock_says):
    """The guarded result, after showing that the stock code fails."""
    with pytest.raises((RuntimeError, IndexError, ValueError, AttributeError), match=stock_says):
        function(*args)
    result = tritonsafe.guard(function)(*args)
    (repair,) = tritonsafe.repairs()
    assert (repair["file"], repair["count"]) == (function.__code__.co_filename, 1)
    return result


def still_raised(function, *args):
    """The guarded error's text. Its type and message are the stock code's."""
    with pytest.raises(Exception) as stock:
        function(*args)
    with pytest.raises(Exception) as guarded:
        tritonsafe.guard(function)(*args)
    assert type(guarded.value) is type(stock.value)
    # unflatten quotes its C++ stack.
    assert str(guarded.value).startswith(str(stock.value).partition("Exception raised from")[0])
    assert tritonsafe.repairs() == []
    return text_of(guarded.value)
