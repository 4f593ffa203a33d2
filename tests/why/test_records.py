"""The record's file, and what `why` makes of its figures."""

import os

import pytest

from tritonsafe._record import folders, memory, reading, slots
from tritonsafe._reporting import causes
from tritonsafe._reporting.causes import Sizes
from tritonsafe._reporting.samples import Sample
from tritonsafe._why import evidence

pytestmark = pytest.mark.needs("linux")


def test_old_records_are_cleared_but_not_a_running_one_or_another_file(tmp_path):
    paths = [tmp_path / f"run-{x:08x}.record" for x in range(folders.KEPT + 9)]
    for age, path in enumerate([*paths, tmp_path / "run-1.jsonl"]):
        path.touch()
        os.utime(path, (0, 1e6 - age))
    with open(paths[-1]) as running:
        assert folders.lock(running.fileno())
        folders.clear_old(tmp_path, ranks=1)
    kept = [*paths[: folders.KEPT - 1], paths[-1], tmp_path / "run-1.jsonl"]
    assert sorted(tmp_path.iterdir()) == kept


def test_a_job_that_is_started_again_is_another_run():
    def process(rank, born, last):
        header = {"job": 1, "ranks": 2, "rank": rank, "born": born, "started": born + 1}
        status = slots.Status(last, *[0] * (len(slots.Status._fields) - 1))
        return reading.Process(header, status, {}, [], [], None, None, None, None, None, False)

    first, *second = process(0, 10, 12), process(0, 13.1, 20), process(1, 13, 20)
    assert reading.runs([first, *second]) == [[first], second]


def test_a_value_that_is_long_or_half_written():
    slot = slots.Slot(0, 2000)
    names = {"names": [f"/data/train/{x}.jpg" for x in range(300)]}
    framed = slots.frame(slot, slots.encode(names))
    assert len(framed) <= slot.size and slots.read(framed, slot) == names
    assert slots.read(framed[:-1] + b"?", slot) is None
    noise = slots.frame(slot, slots.encode({"noise": os.urandom(3000).hex()}))
    assert len(noise) <= slot.size and slots.read(noise, slot) is None


def test_the_trend_spans_a_long_run_and_fits_its_slot(monkeypatch):
    clock = iter(range(1_800_000_000, 1_900_000_000, 1000))
    monkeypatch.setattr(memory, "time", lambda: next(clock))
    trend = memory.Trend()
    *_, last = (trend.read(10**6 * step, step, 10**12) for step in range(200))
    assert [last["points"][x].epoch for x in (0, -1)] == [0, 199]
    assert slots.read(
        bytes(slots.MEMORY.offset) + slots.frame(slots.MEMORY, slots.encode(last)), slots.MEMORY
    )


@pytest.mark.parametrize(
    ("gigabytes", "has_grown"),
    [
        ([1, 1, 2, 3, 4, 5], True),
        ([1, 5, 5, 5, 5, 5], False),
        ([1, 2, 5, 5, 5, 5], False),
        ([5, 5, 5.1, 5.2, 5.3, 5.4], False),
    ],
)
def test_only_steady_growth_is_a_leak(gigabytes, has_grown):
    trend = [memory.Point(x, 9 * x, x, int(size * 1e9), 0) for x, size in enumerate(gigabytes)]
    assert bool(evidence.growth(trend)) == has_grown


@pytest.mark.parametrize(
    ("objects", "pixels", "earlier", "kind"),
    [
        (900, 100, [(30, 100)] * 9, "objects"),
        (2, 9000, [(30, 100)] * 9, "pixels"),
        (90, 9000, [(30, 100)] * 9, "pixels"),
        (31, 101, [(30, 100)] * 9, "nothing_unusual"),
        (9, 100, [(1, 100)] * 9, "nothing_unusual"),
        (900, 100, [(30, 100)] * 99 + [(2000, 100)], "objects"),
        (100, 100, [(30, 100)] * 99 + [(200, 100)], "nothing_unusual"),
        (900, 100, [], "objects"),
    ],
)
def test_what_is_unusual(objects, pixels, earlier, kind):
    sizes = Sizes()
    for largest in earlier:
        sizes = sizes.plus(*largest)
    batch = [Sample(0, "a", 5, pixels=100), Sample(1, "b", objects, pixels=pixels)]
    cause = causes.of_no_memory(batch, sizes)
    assert cause.kind == kind and cause.sample in (None, batch[1])
