"""Checking and timing one case."""

from __future__ import annotations

import functools
import gc
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tritonsafe
from tritonsafe_bench import machine
from tritonsafe_bench.contest import OURS, TORCH_PATH, Case, Contender, Contest
from tritonsafe_kernels.errors import is_out_of_memory

#: Quick calls are repeated until one sample takes this long.
_SAMPLE_SECONDS = 0.005
_MOST_ROUNDS = 200
_MOST_TRIAL_CALLS = 13

#: A call this slow is timed while its memory is measured, and a contender stops at this total.
_SLOW_SECONDS, _MOST_SECONDS = 5, 25


class _DeviceLost(Exception):
    """After a fault such as an illegal access, nothing more can run on a GPU in this process."""

    def __init__(self, row: dict[str, Any]) -> None:
        self.row = row


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and torch.equal(a, b.to(a.device))
    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
        return len(a) == len(b) and all(map(_equal, a, b))
    return bool(a == b)


def _failure(name: str, error: BaseException, device: torch.device) -> dict[str, Any]:
    line = next(iter(str(error).strip().splitlines()), "")
    detail = f"{type(error).__name__}: {line:.200}"
    row = {"outcome": "out of memory" if is_out_of_memory(error) else "crashed", "detail": detail}
    try:
        machine.wait(device)
    except RuntimeError:
        raise _DeviceLost({"name": name, **row}) from error
    return row


def _too_large(needs: int, device: torch.device) -> dict[str, Any] | None:
    if device.type == "cuda" or needs < 0.8 * machine.free_host_bytes():
        return None
    return {"outcome": "out of memory", "detail": f"not tried: it needs about {needs / 1e9:.0f} GB"}


def _release(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _running_trials() -> int:
    return sum(trial["outcome"] == "running" for trial in tritonsafe.status()["trials"])


def _settled_result(contender: Contender) -> Any:
    """A plugin's first calls are a trial of both ways. The bench times the way that is kept."""
    of_other_cases = _running_trials()
    contender.prepare()  # which may begin one
    for _ in range(_MOST_TRIAL_CALLS):
        found = contender.result(contender.run())
        if _running_trials() <= of_other_cases:
            break
    return found


def _check(contest: Contest, device: torch.device) -> dict[str, dict[str, Any]]:
    """Run each contender, which also warms it up, and compare the results.

    Ours is "unchecked" if no peer ran, and "wrong" if it differs. A peer that differs is "inexact".
    """
    rows: dict[str, dict[str, Any]] = {}
    expected = None
    for contender in (*contest.contenders[1:], contest.contenders[0]):
        try:
            row = _too_large(contender.needs_bytes, device)
            if row is None:
                found = _settled_result(contender)
                machine.wait(device)  # or a fault would be blamed on the next contender
                is_ours = contender.name in (OURS, TORCH_PATH)
                row = {"outcome": "unchecked" if is_ours and expected is None else "ok"}
                if expected is None:
                    expected = None if is_ours else found
                elif not _equal(found, expected):
                    # A peer may round differently, and is still timed.
                    row = {"outcome": "wrong" if is_ours else "inexact"}
                del found
        except Exception as error:
            row = _failure(contender.name, error, device)
        if row["outcome"] == "out of memory":
            _release(device)
        rows[contender.name] = row
    return {contender.name: rows[contender.name] for contender in contest.contenders}


def _time(contest: Contest, rows: dict[str, Any], device: torch.device, budget: float) -> None:
    timed = [c for c in contest.contenders if rows[c.name]["outcome"] in ("ok", "inexact")]
    samples: dict[str, list[float]] = {contender.name: [] for contender in timed}
    calls = dict.fromkeys(samples, 1)

    def turn(contender: Contender) -> None:
        name = contender.name
        try:
            contender.prepare()
            took = 0.0
            if "peak_bytes" not in rows[name]:
                start = time.perf_counter()
                rows[name]["peak_bytes"] = machine.peak_bytes(contender.run, device)
                took = time.perf_counter() - start
            if took < _SLOW_SECONDS or device.type == "cuda":
                took = machine.seconds(contender.run, device)
            # The contender before has left the caches and the allocator in its own state.
            if took < 0.1:
                if not samples[name]:
                    calls[name] = 1 + int(_SAMPLE_SECONDS / machine.seconds(contender.run, device))
                took = machine.seconds(contender.run, device, calls[name])
            samples[name].append(took)
        except Exception as error:
            rows[name] = _failure(name, error, device)
            timed.remove(contender)

    start = time.perf_counter()
    for number in range(_MOST_ROUNDS):
        if number >= contest.least_rounds and time.perf_counter() - start > budget:
            break
        for contender in timed[:: -1 if number % 2 else 1]:
            if sum(samples[contender.name]) < _MOST_SECONDS:
                turn(contender)
    for contender in timed:
        low, median, high = np.percentile(samples[contender.name], [25, 50, 75]).tolist()
        rounds = len(samples[contender.name])
        rows[contender.name].update(median_s=median, p25_s=low, p75_s=high, rounds=rounds)


def _rows(
    case: Case, device: torch.device, budget: float, bandwidths: tuple[float, float | None]
) -> dict[str, Any]:
    try:
        if refusal := _too_large(case.needs_bytes, device):
            return {"skipped": refusal["detail"]}
        contest = case.build()
    except Exception as error:
        return {"skipped": _failure("making the input", error, device)["detail"]}
    if contest.has_backends and device.type == "cuda":
        ours = contest.contenders[0]
        other = ours._replace(name=TORCH_PATH, run=functools.partial(ours.run, backend="torch"))
        contest = contest._replace(contenders=[*contest.contenders, other])
    rows = _check(contest, device)
    _time(contest, rows, device, budget)
    bandwidth = bandwidths[contest.reads_host]
    for row in rows.values():
        if contest.bytes_moved and bandwidth and "median_s" in row:
            row["bandwidth_share"] = contest.bytes_moved / row["median_s"] / bandwidth
    return {"contenders": [{"name": name, **row} for name, row in rows.items()]}


def measure(
    case: Case,
    device: torch.device,
    budget: float,
    bandwidth: float,
    host_bandwidth: float | None = None,
) -> dict[str, Any]:
    """One entry of the results. A failure is a result too."""
    entry: dict[str, Any] = {"op": case.op, "case": case.name, "contenders": []}
    try:
        entry.update(_rows(case, device, budget, (bandwidth, host_bandwidth)))
    except _DeviceLost as lost:
        return {**entry, "contenders": [lost.row], "device_lost": True}
    _release(device)
    return entry
