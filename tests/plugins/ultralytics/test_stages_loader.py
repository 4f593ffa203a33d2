"""The loader's quick steps give stock's samples."""

import functools

import pytest

from support import processes, releases
from support.compare import assert_same
from tritonsafe_plugins.ultralytics import strided

pytestmark = pytest.mark.needs("ultralytics", "linux")

POLYGONS = {"resample", "warp"}
MASKS = {*POLYGONS, "draw_overlapping"}

#: For each case, the implementations that it must run. Large arrays may add `_clip` and `_split`.
SAMPLES = {
    "default": {*MASKS, "_clip", "_split"},
    "mixed": MASKS,
    "tilted": MASKS,
    "each_mask": {*POLYGONS, "draw_each"},
    "rect": {*MASKS, "_split"},
    "validation": {"resample", "draw_overlapping", "_split"},
    "detection": POLYGONS,
    "long": MASKS,
    "rotated": POLYGONS,
    "pose": set(),
    "boxes": set(),
    "no_objects": set(),
}

#: For each case, how often each implementation gives the result.
STEPS = {
    "resampling": {"resample": 24},
    "warping": {"warp": 48},
    "odd_corners": {"resample": 4},
    "drawing_nan": {},
    "not_for_us": {},
    "forks": {},
    "clipping": {"_clip": 16},
    "planes": {"_split": 8},
}


def makes_samples():
    """Stock has to make them too. Before, it fails on 256 polygons under NumPy 2."""
    return releases.installed("ultralytics") >= (8, 3, 5)


@functools.lru_cache(maxsize=None)
def runs():
    cases = [*STEPS, *SAMPLES, "workers"] if makes_samples() else STEPS
    return processes.stock_and_patched("ultralytics.loader", *cases, TRITONSAFE_FAST="auto")


def values(case):
    stock, patched = (run[case] for run in runs())
    assert (stock.error, patched.error) == (None, None), stock.trace + patched.trace
    assert patched.random == stock.random
    return stock.value, patched.value


@pytest.mark.parametrize("case", STEPS)
def test_a_step_has_stocks_bits_and_errors(case):
    (expected, _), (found, ran) = values(case)
    assert_same(found, expected)
    assert ran == STEPS[case]


@pytest.mark.parametrize("case", SAMPLES)
def test_samples_are_stocks(case):
    if not makes_samples():
        pytest.skip("this release cannot make these samples")
    (expected, _), (found, ran) = values(case)
    assert_same(found, expected)
    assert SAMPLES[case] <= set(ran) <= {*SAMPLES[case], "_clip", "_split"}


def test_a_workers_batches_are_stocks():
    if not makes_samples():
        pytest.skip("this release cannot make these samples")
    for (expected, _), (found, ran) in zip(*values("workers")):
        assert_same(found, expected)
        assert set(ran) >= MASKS


def test_ours_is_off_only_for_the_fork():
    lines = [x for x in runs()[1].log.splitlines() if "the stock code runs" in x]
    assert len(lines) == 1 and "does not know this version of case_forks" in lines[0]


def keeps_the_unclipped(self, w, h):
    x = self.segments[..., 0].clip(0, w)
    self.segments[..., 1] = self.segments[..., 1].clip(0, h)
    return x


def swaps_the_axes(self, w, h):
    self.segments[..., 0] = self.segments[..., 0].clip(0, w)
    self.segments[..., 0] = self.segments[..., 1].clip(0, h)


@pytest.mark.parametrize("fork", [keeps_the_unclipped, swaps_the_axes])
def test_a_fork_that_does_not_clip_in_place_is_left_alone(fork):
    assert "than clip in place" in strided.only_clips_in_place(fork)
