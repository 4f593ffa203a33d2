"""One run's explanation, as JSON and as text. docs/why.md has the fields."""

from __future__ import annotations

from typing import Any, Dict, Iterator, Sequence

from tritonsafe._record.reading import Process
from tritonsafe._reporting import skips
from tritonsafe._reporting.samples import Suspects, capitalized, describe_batches
from tritonsafe._why import evidence, words

VERSION = 1

Json = Dict[str, Any]

#: A job has the first of these that any of its ranks has.
_STATES = (
    "error",
    "failed",
    "killed",
    "interrupted",
    "running",
    "stalled",
    "silent",
    "idle",
    "exited",
)

_PHASES = {
    "loading": "waiting for a batch",
    "running": "running a batch",
    "forward": "in its forward pass",
    "backward": "in or past its backward pass",
    "idle": "outside any loop over a loader",
}

_SENTENCES = {
    "error": "died{when} of {error}, raised at {file}:{line}",
    "failed": "exited{when} with a failure, at {file}:{line}",
    "killed": "ended{when} with no word, so it was killed or it aborted. It was {phase}",
    "interrupted": "was stopped{when} by Ctrl-C. It was {phase}",
    "running": "is running{when}",
    "stalled": "has made no progress for {idle}. It is {phase}{when}",
    "silent": "has written nothing for {idle}, and may be stalled or dead. It was {phase}{when}",
    "idle": "has read no batch for {idle}. It is {phase}{when}",
    "exited": "exited{when}, and no error was seen",
}

#: The text lists so many ranks, and names the batches of so many.
_RANKS_LISTED, _RANKS_NAMED = 16, 4


def _process(process: Process, now: float) -> Json:
    header, status, ending = process.header, process.status, process.ending or {}
    loading = [
        {"worker": x.worker, "pid": x.pid, "since": x.since, **x.batch.as_json()}
        for x in process.loading
        if (x.worker is not None and not ending) or x is process.awaited()
    ]
    return {
        **{name: header[name] for name in ("rank", "host", "pid")},
        "state": evidence.state(process, now),
        "phase": process.phase,
        "step": process.step,
        "epoch": status.epoch,
        "idle_seconds": round(max(now - process.updated, 0), 1),
        **{name: ending.get(name) for name in ("error", "file", "line")},
        "batches": [x.as_json() for x in evidence.batches(process)],
        "loading": loading,
        "memory": [point._asdict() for point in process.trend],
        "skips": process.skips,
    }


def summary(ranks: Sequence[Process], now: float) -> Json:
    states = {evidence.state(x, now) for x in ranks}
    return {
        "id": ranks[0].header["id"],
        "program": ranks[0].header["program"],
        "started": min(x.header["started"] for x in ranks),
        "updated": max(x.updated for x in ranks),
        "state": next(x for x in _STATES if x in states),
        "step": max(x.step for x in ranks),
        "ranks": ranks[0].header["ranks"],
    }


def explanation(ranks: Sequence[Process], now: float) -> Json:
    found = summary(ranks, now)
    is_well = found["state"] in ("running", "exited")
    suspects = [] if is_well else evidence.first_to_fail(ranks, now)
    causes = [(x, y.as_json()) for x in suspects if (y := evidence.cause(x, now))]
    if len(causes) == 1:
        suspects = [causes[0][0]]
    nan = None
    if (first := evidence.first_nan(ranks)) and first.nan:
        has_died_of_it = any(x.ending and x.ending.get("is_from_nan") for x in suspects)
        is_cause = has_died_of_it or (first.nan["weights_ruined"] is not False and not causes)
        nan = {"rank": first.header["rank"], **first.nan, "is_cause": is_cause}
        nan["on_other_ranks"] = [
            {"rank": x.header["rank"], "batches": x.nan["batches"]}
            for x in evidence.as_likely_as(first, ranks)
            if x.nan
        ]
        if is_cause:
            causes = [(first, nan["cause"])] if nan["cause"] else []
        if has_died_of_it:
            suspects = [first]
    return {
        **found,
        "processes": [_process(x, now) for x in ranks],
        "suspects": [x.header["rank"] for x in suspects],
        "nan": nan,
        "cause": {"rank": causes[0][0].header["rank"], **causes[0][1]} if causes else None,
    }


def _sentence(process: Json) -> str:
    """What became of it, without a subject."""
    step, phase = process["step"], process["phase"]
    is_within = phase == "backward" and process["state"] != "exited"
    when = f" {'in' if is_within else 'after'} step {step:,}" if step else ""
    facts = {"when": when, "idle": words.duration(process["idle_seconds"]), "phase": _PHASES[phase]}
    return _SENTENCES[process["state"]].format_map({**process, **facts})


def _batches(batches: list[Json], rank: int | None) -> list[str]:
    lines = describe_batches(list(map(Suspects.from_json, batches)))
    prefix = "" if rank is None else f"on rank {rank}, "
    return [x if x.startswith(" ") else capitalized(prefix + x) for x in lines]


def _ranks(run: Json) -> Iterator[str]:
    processes, suspects = run["processes"], run["suspects"]
    shown = sorted(processes, key=lambda x: x["rank"] not in suspects)[:_RANKS_LISTED]
    for process in sorted(shown, key=lambda x: x["rank"] or 0):
        yield "Rank {rank} ({host}, pid {pid}) {}.".format(_sentence(process), **process)
    if len(processes) > len(shown):
        yield f"--json has {words.count(len(processes) - len(shown), 'more rank')}."
    if missing := run["ranks"] - len(processes):
        yield (
            f"There is no record here of {words.count(missing, 'rank')}, which may be at fault. "
            "Set TRITONSAFE_REPORT to a folder that all the machines share."
        )
    if (
        run["state"] in ("stalled", "silent", "idle", "killed", "interrupted")
        and len(processes) > 1
    ):
        if len(suspects) == len(processes):
            yield "No rank is behind the others."
        elif run["state"] != "killed" or all(x["state"] == "killed" for x in processes):
            names = ", ".join(map(str, suspects[:_RANKS_LISTED]))
            yield f"Rank {names} is behind." if len(suspects) == 1 else f"Ranks {names} are behind."


def _nan(nan: Json, has_ranks: bool) -> Iterator[str]:
    yield nan["text"]
    yield from _batches(nan["batches"], nan["rank"] if has_ranks else None)
    for other in nan["on_other_ranks"][:_RANKS_NAMED]:
        yield from _batches(other["batches"], other["rank"])
    if nan["cause"]:
        yield nan["cause"]["text"]


def lines(run: Json) -> Iterator[str]:
    """The cause comes last."""
    processes, nan, has_ranks = run["processes"], run["nan"], run["ranks"] > 1
    first = processes[0]
    where = (
        words.count(run["ranks"], "rank") if has_ranks else f"{first['host']}, pid {first['pid']}"
    )
    times = f"from {words.moment(run['started'])} to {words.moment(run['updated'])}"
    yield f"Run {run['id']}: {run['program']} ({where}), {times}"
    for process in [x for x in processes if x["skips"]][:_RANKS_NAMED]:
        heading, *rest = skips.summary(process["skips"])
        yield from (f"On rank {process['rank']}, {heading}" if has_ranks else heading, *rest)
    if nan and not nan["is_cause"]:
        yield from _nan(nan, has_ranks)
    yield from _ranks(run) if has_ranks else [f"It {_sentence(first)}."]
    has_died_of_nan = nan and nan["is_cause"] and run["state"] in ("error", "failed", "exited")
    named = [x for x in processes if x["rank"] in run["suspects"] or not has_ranks]
    for process in () if has_died_of_nan else named[:_RANKS_NAMED]:
        yield from _batches(process["batches"], process["rank"] if has_ranks else None)
    if nan and nan["is_cause"]:
        yield from _nan(nan, has_ranks)
    elif run["cause"]:
        yield from run["cause"]["text"].split("\n")


def listed(run: Json) -> str:
    """One line of the list of other runs."""
    ranks = f", {run['ranks']} ranks" if run["ranks"] > 1 else ""
    size = words.count(run["step"], "step") + ranks
    when = words.moment(run["updated"])
    return f"  {run['id']}  {when}  {run['state']:<11}  {run['program']} ({size})"
