"""The likely cause of a batch's failure, and what to do about it."""

from __future__ import annotations

import re
from typing import Any, Container, NamedTuple

from tritonsafe._reporting.notes import BAD_CLASS_ID

SEE_THE_LOG = "The job's own output, above, shows where it failed."

_ABOUT_MEMORY = re.compile(r"memory|bad_alloc|alloc_failed|signal 9|signal: killed", re.IGNORECASE)

#: A sample with so many times the median's objects or pixels is the odd one of its batch.
_MANY_TIMES = 10


class Explanation(NamedTuple):
    #: The batch's samples that are most to blame, the likeliest first.
    suspects: list[dict[str, Any]]
    advice: str


def name_of(sample: dict[str, Any]) -> str:
    return " ".join(filter(None, (f"[{sample['index']}]", sample["name"])))


def _by(samples: list[dict[str, Any]], field: str, reverse: bool) -> list[dict[str, Any]]:
    known = [x for x in samples if x[field] is not None]
    return sorted(known, key=lambda x: x[field], reverse=reverse) or samples


def _stands_out(samples: list[dict[str, Any]], field: str) -> bool:
    values = sorted(x[field] for x in samples if x[field])
    return len(values) > 1 and values[-1] >= _MANY_TIMES * values[(len(values) - 1) // 2]


def _of_memory(row: dict[str, Any]) -> Explanation:
    kinds, samples = row["kinds"], row["samples"]
    is_crowded = "most crowded" in kinds or _stands_out(samples, "objects")
    is_large = "largest images" in kinds or _stands_out(samples, "pixels")
    if is_large and (not is_crowded or _stands_out(samples, "pixels")):
        samples = _by(samples, "pixels", reverse=True)
        remedy = f"shrink large images such as {name_of(samples[0])}"
    elif is_crowded:
        samples = _by(samples, "objects", reverse=True)
        remedy = f"cut crowded images such as {name_of(samples[0])} into tiles"
    else:
        remedy = "the image size"
    return Explanation(
        samples, f"This batch runs out of memory. Lower the batch size, or {remedy}."
    )


def _of_classes(row: dict[str, Any], is_negative: bool) -> Explanation | None:
    known = [x for x in row["samples"] if x["classes"]]
    if not known:
        return None
    end, sign = (0, 1) if is_negative else (1, -1)
    sample = min(known, key=lambda x: sign * x["classes"][end])
    found = f"{name_of(sample)} has the class id {sample['classes'][end]}"
    return Explanation([sample], f"{found}. Mend its labels, or the model's number of classes.")


def _survived(loader: dict[str, Any]) -> set[str]:
    """The faults that a batch has passed with."""
    passed = (row for row in loader["batches"] if row["outcome"] == "passed")
    return {fault for row in passed for sample in row["samples"] for fault in sample["faults"]}


def _of_faults(row: dict[str, Any], excused: Container[str] = ()) -> Explanation | None:
    found = [(x, fault) for x in row["samples"] for fault in x["faults"] if fault not in excused]
    if not found:
        return None
    sample, fault = found[0]
    advice = (
        f"In {name_of(sample)}, {fault}. Mend or remove it. `tritonsafe scan` lists such faults."
    )
    return Explanation([x for x, _ in found], advice)


def _of_kind(row: dict[str, Any], phase: str) -> Explanation | None:
    kinds, samples = set(row["kinds"]), row["samples"]
    if "last batch" in kinds:
        count = f"{len(samples)} image{'' if len(samples) == 1 else 's'}"
        remedy = "Pass drop_last=True" if phase == "training" else "Let the code take that"
        advice = f"An epoch's last batch has {count}. {remedy}, or change the batch size."
        return Explanation([], advice)
    empties = [x for x in samples if x["objects"] == 0]
    if empties and kinds & {"some empty", "all empty", "one rank empty"}:
        advice = "Leave such images out, or try `tritonsafe run` before the command."
        return Explanation(empties, f"{name_of(empties[0])} has no objects. {advice}")
    if "most crowded" in kinds:
        suspects = _by(samples, "objects", reverse=True)
        return Explanation(suspects, f"{name_of(suspects[0])} has the most objects. {SEE_THE_LOG}")
    for kind, word in (("largest images", "largest"), ("smallest images", "smallest")):
        if kind in kinds:
            suspects = _by(samples, "pixels", reverse=word == "largest")
            return Explanation(
                suspects, f"{name_of(suspects[0])} is the {word} image. {SEE_THE_LOG}"
            )
    if of_classes := [kind for kind in row["kinds"] if kind.endswith("class id")]:
        return _of_classes(row, "negative" in of_classes[0])
    if empties:
        hint = f"{name_of(empties[0])} has no objects, which may be the cause."
        return Explanation(empties, f"{hint} {SEE_THE_LOG}")
    return None


def explain(row: dict[str, Any], loader: dict[str, Any]) -> Explanation:
    """Explain a `row` of `loader`, as in the JSON. Its error counts for more than its kind."""
    error = row["error"] or ""
    is_about_memory = _ABOUT_MEMORY.search(error) and "illegal memory" not in error
    if is_about_memory and row["samples"]:
        return _of_memory(row)
    by_words = _of_classes(row, "Target -" in error) if BAD_CLASS_ID.search(error) else None
    found = (
        by_words
        or _of_faults(row, _survived(loader))
        or _of_kind(row, loader["phase"])
        or _of_faults(row)
    )
    if row["outcome"] == "not finite" and not found:
        return Explanation(row["samples"], "Check this batch's labels, and the learning rate.")
    return found or Explanation(row["samples"], SEE_THE_LOG)
