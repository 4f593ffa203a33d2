"""What counts as free, and how old a reading may be."""

from types import SimpleNamespace

import pytest
import torch

from support.memory import address_space_limit
from tritonsafe._dispatch import host_memory, memory

CPU, GB = torch.device("cpu"), 10**9


@pytest.fixture
def afresh():
    host_memory._free_in_second.cache_clear()
    yield
    host_memory._free_in_second.cache_clear()


def statistics(**current):
    return {name: {"all": {"current": value}} for name, value in current.items()}


@pytest.fixture
def gpu(monkeypatch):
    """Figures in the form of `torch.cuda`'s, for a GPU of 24 GB on which torch's tensors take 10."""
    state = SimpleNamespace(free=0, cached=0, gaps=[], share=1.0)
    functions = SimpleNamespace(
        mem_get_info=lambda _: (state.free, 24 * GB),
        get_per_process_memory_fraction=lambda _: state.share,
        memory_stats_as_nested_dict=lambda _: statistics(
            allocated_bytes=10 * GB,
            reserved_bytes=10 * GB + state.cached + sum(state.gaps),
            inactive_split_bytes=sum(state.gaps),
            inactive_split=len(state.gaps),
        ),
    )
    monkeypatch.setattr(memory, "torch", SimpleNamespace(cuda=functions))
    state.fits = lambda size: memory.fits(size, torch.device("cuda", 0))
    return state


@pytest.mark.parametrize(
    ("figures", "most"),
    [
        ({"free": 3 * GB}, 3 * GB),
        ({"free": 3 * GB, "cached": 2 * GB}, 5 * GB),
        ({"free": 3 * GB, "gaps": [GB // 10] * 40}, 3 * GB),
        ({"gaps": [GB // 10] * 40}, GB // 10),
        ({"free": 9 * GB, "cached": GB, "gaps": [GB // 10] * 10, "share": 0.625}, 4 * GB),
    ],
    ids=["the driver's", "torch's cache", "not its gaps", "but one gap", "within its share"],
)
def test_what_is_free_on_a_gpu(figures, most, gpu):
    vars(gpu).update(figures)
    assert gpu.fits(most - 1) and not gpu.fits(most)


def test_a_gpu_is_read_anew_for_each_batch(gpu):
    found = []
    for gpu.free in [12 * GB, 12 * GB, 12 * GB, 3 * GB] * 3:
        found.append(gpu.fits(5 * GB))
    assert found == [True, True, True, False] * 3


def test_so_is_the_host_for_a_large_call(afresh, monkeypatch):
    found = []
    for free in [12 * GB, 12 * GB, 12 * GB, 3 * GB] * 3:
        monkeypatch.setattr(host_memory, "free_bytes", lambda free=free: free)
        assert memory.fits(10**6, CPU)
        found.append((memory.fits(5 * GB, CPU), memory.is_safe_to_try(5 * GB, CPU)))
    assert found == [(True, True), (True, True), (True, True), (False, False)] * 3


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_other_makers_gpus(kind, monkeypatch):
    functions = SimpleNamespace(
        mem_get_info=lambda _: (3 * GB, 24 * GB),
        memory_stats_as_nested_dict=lambda _: statistics(allocated_bytes=GB, reserved_bytes=GB),
        recommended_max_memory=lambda: 24 * GB,
        current_allocated_memory=lambda: 21 * GB,
    )
    monkeypatch.setattr(memory, "torch", SimpleNamespace(**{kind: functions}))
    device = SimpleNamespace(type=kind, index=0)
    assert memory.fits(2 * GB, device) and not memory.fits(4 * GB, device)


def test_a_device_that_does_not_say_has_room():
    assert memory.fits(10**15, torch.device("meta"))


@pytest.mark.needs("linux")
def test_a_limit_on_address_space_counts():
    with address_space_limit(10**8):
        assert memory.fits(5e7, CPU) and not memory.fits(2e8, CPU)
    assert memory.fits(2e8, CPU)
