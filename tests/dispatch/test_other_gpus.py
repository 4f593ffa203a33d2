"""A model on `cuda:1`, in a program that never calls `set_device`."""

import threading

import pytest
import torch

from tritonsafe._dispatch import random_state
from tritonsafe._drill.rows import Row


@pytest.mark.parametrize("has_threads", [False, True])
def test_its_random_numbers_are_taken_back(has_threads, gpus, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1 + has_threads)
    with random_state.undone() as left:
        first = torch.rand(3, device="cuda:1")
    assert list(left) == ["cuda:1"] and torch.equal(torch.rand(3, device="cuda:1"), first)


def test_the_drill_gives_its_peak_and_waits_for_no_other(gpus, monkeypatch):
    waited, row = [], Row([], [], [])
    weights = torch.ones(1000, device="cuda:1")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "synchronize", waited.append)
        row.resume()
        weights.repeat(100)
        row.pause()
    assert (row.as_json()["device"], row.as_json()["peak_bytes"]) == ("cuda", 404_000)
    assert set(waited) == {1}
