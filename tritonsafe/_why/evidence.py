"""What the records show: each process's state, which rank is behind, and the likely cause."""

from __future__ import annotations

from typing import Sequence

from tritonsafe._record import memory, slots
from tritonsafe._record.reading import Process
from tritonsafe._reporting import causes
from tritonsafe._reporting.causes import Cause
from tritonsafe._reporting.samples import Suspects
from tritonsafe._why import words

#: A process has stalled after so many times its mean time for a batch, and after so many seconds.
_STALLED_BATCHES, _STALLED_SECONDS = 5, 3

#: Memory has grown if it has gained this share, and at least so many bytes.
_GROWTH, _LEAST_GROWTH = 0.25, 50e6

#: Memory is nearly full when less than this share of what the run could have is free.
_NEARLY_FULL = 0.1


def state(process: Process, now: float) -> str:
    """One of the states in docs/why.md."""
    if process.ending:
        return str(process.ending["how"])
    if process.is_alive is False:
        return "killed"
    status = process.status
    usual = (status.time - process.header["started"]) / max(status.requests, 1)
    if now - process.updated < max(_STALLED_BATCHES * usual, _STALLED_SECONDS):
        return "running"
    if not process.is_alive:
        return "silent"
    return "idle" if process.phase == "idle" else "stalled"


def _least(processes: Sequence[Process], measures: Sequence[int]) -> list[Process]:
    return [x for x, measure in zip(processes, measures) if measure == min(measures)]


def behind(ranks: Sequence[Process]) -> list[Process]:
    """Those that the others were waiting for. It is all of them if nothing shows which."""
    if loading := [x for x in ranks if x.phase == "loading"]:
        return _least(loading, [x.status.step for x in loading])
    last = _least(ranks, [x.status.step for x in ranks])
    # The others may have no part in a validation, or be through with theirs.
    if validating := [x for x in last if x.held() and not x.status.has_gradients]:
        return _least(validating, [x.status.requests for x in validating])
    return _least(last, [x.status.phase for x in last])


def first_to_fail(ranks: Sequence[Process], now: float) -> list[Process]:
    """Of a job's ranks, those whose trouble is not just the result of another's."""
    failed = [x for x in ranks if state(x, now) in ("error", "failed")]
    if own := [x for x in failed if not (x.ending or {})["is_from_another_rank"]]:
        return [min(own, key=lambda x: x.updated)]
    silent = [x for x in ranks if x not in failed]
    killed = [x for x in silent if state(x, now) == "killed"]
    # A launcher kills the ranks that are left, so one may be dead of another's end.
    return behind(killed or silent or ranks)


def _order_of_nan(process: Process) -> tuple[bool, int, bool, bool]:
    nan = process.nan or {}
    has_sample = bool(nan["cause"] and nan["cause"]["sample"])
    return nan["weights_ruined"] is False, nan["step"], nan["what"] != "loss", not has_sample


def first_nan(ranks: Sequence[Process]) -> Process | None:
    """The rank on which it began. The others get it through their gradients."""
    return min((x for x in ranks if x.nan), key=_order_of_nan, default=None)


def as_likely_as(first: Process, ranks: Sequence[Process]) -> list[Process]:
    others = (x for x in ranks if x.nan and x is not first)
    return [x for x in others if _order_of_nan(x) == _order_of_nan(first)]


def batches(process: Process) -> list[Suspects]:
    """Those that it was running or waiting for, or else its last."""
    if process.ending and process.ending.get("batches"):
        return list(map(Suspects.from_json, process.ending["batches"]))
    if awaited := process.awaited():
        return [awaited.batch]
    if held := process.held():
        role = slots.ROLES[process.status.role]
        if state(process, 0) == "exited":  # its loop may have ended, and kept its iterator
            return [Suspects("last", True, x.samples) for x in held]
        return [Suspects(role, process.status.is_certain, x.samples) for x in held]
    last = [process.batches[x] for x in sorted(process.batches)[-1:]]
    return [Suspects("last", True, x.samples) for x in last]


def growth(trend: Sequence[memory.Point]) -> str | None:
    """A sentence, if memory kept growing. Every run's grows in its first steps, and then stays."""
    settled = [x for x in trend if x.step > 1] or trend[1:]
    if len(settled) < 3:
        return None
    first, middle, last = settled[0], settled[len(settled) // 2], settled[-1]
    gain = last.total - first.total
    is_steady = min(middle.total - first.total, last.total - middle.total) > gain / 10
    if gain < max(_GROWTH * first.total, _LEAST_GROWTH) or not is_steady:
        return None
    spans = [words.duration(last.time - first.time)]
    if last.step > first.step:
        spans.insert(0, words.count(last.step - first.step, "step"))
    if last.epoch > first.epoch:
        spans.insert(0, words.count(last.epoch - first.epoch + 1, "epoch"))
    is_in_workers = last.workers_bytes - first.workers_bytes > gain / 2
    return (
        f"Its memory grew from {words.size(first.total)} to {words.size(last.total)} over "
        f"{', '.join(spans[:-1])}{' and ' if spans[1:] else ''}{spans[-1]}, mostly in "
        f"{'the workers of its loader' if is_in_workers else 'the main process'}."
    )


def _sign_of_systems_kill(process: Process) -> str | None:
    kills = memory.kills() if process.header["boot"] == memory.boot_id() else None
    if kills is not None and process.kills is not None and kills > process.kills:
        return "The system has since killed a process for lack of memory."
    free, used = process.free, process.trend[-1].total if process.trend else 0
    if free is not None and free < _NEARLY_FULL * (free + used):
        return f"It held {words.size(used)}, and only {words.size(free)} was free."
    return None


def _unusual(process: Process) -> Cause | None:
    held = process.held()
    samples = [x for batch in held for x in batch.samples]
    return causes.unusual(samples, held[0].earlier) if held else None


def _after(sentences: Sequence[str | None], cause: Cause) -> Cause:
    """The cause, with the evidence for it before its own text."""
    return cause._replace(text="\n".join(filter(None, [*sentences, cause.text])))


def _of_kill(process: Process) -> Cause | None:
    grew, sign = growth(process.trend), _sign_of_systems_kill(process)
    awaited = process.awaited()
    sample, loading = awaited and awaited.batch.culprit, None
    if awaited and sample:
        whose = "it" if awaited.worker is None else f"worker {awaited.worker}"
        loading = f"The sample that {whose} was loading is {sample}."
    if odd := _unusual(process):
        verdict = "The likely cause is the system's kill, when that batch took too much memory."
        text = f"{odd.text}\n{verdict if sign else 'It may have taken too much memory.'}"
        return _after([grew, sign], odd._replace(text=text))
    if grew:
        verdict = "The likely cause is a leak, and then the system's kill for lack of memory."
        if not sign and process.free is not None:
            free = words.size(process.free)
            verdict = f"A limit on the job's memory may have killed it. The system had {free} free."
        return _after([loading, grew, sign], Cause("memory_growth", verdict))
    if loading:
        return _after([sign], Cause("loading", loading, sample))
    return (
        Cause("memory", f"{sign}\nThe system may have killed this run for that.") if sign else None
    )


def cause(process: Process, now: float) -> Cause | None:
    found, ending = state(process, now), process.ending or {}
    if found in ("error", "failed"):
        told = ending["cause"] and Cause.from_json(ending["cause"])
        lost_worker = any(x["role"] == "killed" for x in ending["batches"])
        may_have_leaked = ending["is_out_of_memory"] or lost_worker
        grew = growth(process.trend) if may_have_leaked else None
        if grew and not (told and told.kind in ("objects", "pixels")):
            return _after(
                [told and told.text, grew], Cause("memory_growth", "The likely cause is a leak.")
            )
        return _after([grew], told) if told else None
    if found == "killed":
        return _of_kill(process)
    if found in ("stalled", "silent", "interrupted"):
        awaited = process.awaited()
        if awaited and (sample := awaited.batch.culprit):
            whose = (
                "It" if awaited.worker is None else f"Worker {awaited.worker} (pid {awaited.pid})"
            )
            verb = "had been" if ending else "has been"
            seconds = words.duration(ending.get("time", now) - awaited.since)
            return Cause("loading", f"{whose} {verb} loading {sample} for {seconds}.", sample)
        if process.phase == "loading" and process.status.workers_pid:
            worker = f"worker {process.status.worker} (pid {process.status.workers_pid})"
            return Cause("loading", f"The batch that it is waiting for is that of {worker}.")
        return _unusual(process)
    return None
