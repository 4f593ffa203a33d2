"""Whether a framework is protected, what is not and why, and the one thing to do about it."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, NamedTuple, Optional, Sequence

from tritonsafe._cli.survey import Survey, package_of
from tritonsafe._patches.expect import NO_PATCH
from tritonsafe._patches.plugins import names_of

PROTECTED, PARTLY, NOT = "protected", "partly protected", "not protected"

DETR_CHECKOUTS = "detr-family"

AVOID_CROWDS = "Keep crowded images out of the run. `tritonsafe scan` lists them."

Need = Sequence[Optional[str]]


class Obstacle(NamedTuple):
    why: str
    action: str


class Verdict(NamedTuple):
    framework: str
    packages: dict[str, str | None]
    verdict: str
    #: What is not protected and why, and then what has lost its fast path.
    reasons: list[str]
    action: str | None


def judge(
    found: Survey,
    needs: Sequence[Need],
    obstacle: Obstacle | None,
    unpatched: Mapping[str, list[str]],
) -> Verdict | None:
    """None unless it is an installed framework.

    Args:
        obstacle: what is in the way of every plugin.
        unpatched: by package, the matchers and assigners that no patch names.
    """
    plugin = found.plugin
    name, patches = plugin["name"], plugin["patches"]
    if name == "torch" or not (found.packages or (plugin["problem"] and not patches)):
        return None
    # Many a checkout has a copy of `reduce_dict`, whose patch covers none of its detection code.
    of_detection = [patch for patch in patches if not patch["target"].endswith(":reduce_dict")]
    if patches and not of_detection:
        return None

    def unprotected(cause: Obstacle) -> Verdict:
        return Verdict(name, found.packages, NOT, [cause.why], cause.action)

    if plugin["problem"]:
        why = f"Its plugin is off, because {plugin['problem']}"
        return unprotected(Obstacle(why, "Report that error to the plugin's authors."))
    gaps = list(_gaps(found, needs))
    is_any_covered = any(
        _works(patch, found) and package_of(patch) in found.packages and _needs_of(patch, needs)
        for patch in of_detection
    )
    if not is_any_covered and (gaps or needs):
        cause = _main_cause(found, gaps)
        is_broken = any(patch["state"] == "broken" for patch in gaps)
        return unprotected(cause if is_broken else obstacle or cause)
    if obstacle:
        return unprotected(obstacle)
    reasons = list(_grouped(found, gaps))
    action = plugin["advice"]
    if classes := [each for package in found.packages for each in unpatched.get(package, ())]:
        reasons.append(no_patch_for(classes))
        action = AVOID_CROWDS
    if gaps:
        action = _main_cause(found, gaps).action
    verdict = PARTLY if reasons else PROTECTED
    return Verdict(name, found.packages, verdict, [*reasons, *_notes(found)], action)


def no_patch_for(classes: list[str]) -> str:
    return f"No protection in {', '.join(dict.fromkeys(classes))}: {NO_PATCH}"


def _needs_of(patch: dict[str, Any], needs: Sequence[Need]) -> list[Need]:
    return [need for need in needs if names_of(patch["target"]).intersection(need)]


def _works(patch: dict[str, Any], found: Survey) -> bool:
    return patch["state"] == "applied" and patch["target"] not in found.why_not_rescued


def _gaps(found: Survey, needs: Sequence[Need]) -> Iterator[dict[str, Any]]:
    patches = found.plugin["patches"]

    def is_excused(patch: dict[str, Any], need: Need) -> bool:
        others = [
            other
            for other in patches
            if other["target"] != patch["target"] and _needs_of(other, [need])
        ]
        if patch["target"] in found.missing:  # any other that is there answers for the need
            return None in need or any(other["target"] not in found.missing for other in others)
        return patch["state"] != "applied" and any(other["state"] == "applied" for other in others)

    for patch in patches:
        if _works(patch, found):
            continue
        if own := _needs_of(patch, needs):
            if not all(is_excused(patch, need) for need in own):
                yield patch
        elif patch["state"] != "skipped" and patch["target"] not in found.missing:
            yield patch


def _cause(found: Survey, patch: dict[str, Any]) -> Obstacle:
    name, target, detail = found.plugin["name"], patch["target"], patch["detail"]
    known = f"Use a release of {name} that its plugin knows, with that code unchanged."
    if target in found.missing:
        return Obstacle("it is not where the plugin expects it", known)
    if patch["state"] == "disabled":
        return Obstacle("TRITONSAFE_DISABLE switches it off", "Take it out of TRITONSAFE_DISABLE.")
    if patch["state"] == "broken":
        mend = f"Mend the installation, until `import {target.partition(':')[0]}` works."
        return Obstacle(detail, found.plugin["advice"] or mend)
    if target in found.why_not_rescued:
        # A checkout that was found by its structure has no known release to go back to.
        is_own_code = name == DETR_CHECKOUTS
        return Obstacle(found.why_not_rescued[target], AVOID_CROWDS if is_own_code else known)
    if detail == NO_PATCH:
        return Obstacle(detail, AVOID_CROWDS)
    if detail.endswith("has already patched it"):
        return Obstacle(detail, "Uninstall one of the two plugins.")
    return Obstacle(f"the patch does not suit this code: {detail}", known)


def _main_cause(found: Survey, gaps: list[dict[str, Any]]) -> Obstacle:
    """A broken installation is mended first, and changed code says more than missing code."""
    there = [patch for patch in gaps if patch["target"] not in found.missing]
    if not there:
        action = _cause(found, (gaps or found.plugin["patches"])[0]).action
        return Obstacle("The code that its plugin knows is not in this release", action)
    patch = min(there, key=lambda patch: patch["state"] != "broken")
    why, action = _cause(found, patch)
    if patch["state"] in ("broken", "disabled"):
        return Obstacle(why.replace("its module", "It", 1), action)
    alike = (_label(x["target"]) for x in there if _cause(found, x).why == why)
    return Obstacle(f"{', '.join(dict.fromkeys(alike))}: {why}", action)


def _label(target: str) -> str:
    module, _, qualname = target.partition(":")
    return module if qualname == "*" else qualname


def _grouped(found: Survey, gaps: list[dict[str, Any]]) -> Iterator[str]:
    labels: dict[str, list[str]] = {}
    for patch in gaps:
        labels.setdefault(_cause(found, patch).why, []).append(_label(patch["target"]))
    for why, names in labels.items():
        yield f"No protection in {', '.join(dict.fromkeys(names))}: {why}"


def _notes(found: Survey) -> Iterator[str]:
    patches = found.plugin["patches"]
    for target, why in found.why_not_fast.items():
        if target not in found.why_not_rescued:
            yield f"{_label(target)} is still rescued, but has no fast path, because {why}"
    if all(patch["state"] in ("skipped", "absent") for patch in patches):
        yield f"No patch is needed: {patches[0]['detail']}"
