"""What tritonsafe is doing in this process, and why."""

from __future__ import annotations

import os
import platform
from typing import Any

import numpy
import torch

from tritonsafe import _boot, _settings
from tritonsafe._dispatch import availability
from tritonsafe._dispatch.implementations import Implementation
from tritonsafe._dispatch.registry import Op
from tritonsafe._errors import summary
from tritonsafe._guard import modules
from tritonsafe._ops.table import OPS
from tritonsafe._patches import activation
from tritonsafe._patches.lifecycle import LivePatch, LivePlugin
from tritonsafe._patches.runner import trials
from tritonsafe_kernels.errors import reraise_interruption

VERSION = 1


def default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def versions() -> dict[str, str | None]:
    return {
        "tritonsafe": _boot.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": availability.importable_version(),
        "numpy": numpy.__version__,
    }


def status() -> dict[str, Any]:
    """Versions, settings, each op's implementations, each patch and each trial, as plain data.

    It imports no framework: a patch whose module has not been imported is `"waiting"`.
    """
    device = default_device()
    return {
        "version": VERSION,
        "versions": versions(),
        "active": activation.plugins is not None,
        "device": str(device),
        "settings": _settings.current._asdict(),
        "problems": _settings.parse(os.environ)[1] + activation.unknown_disabled_names(),
        "advice": availability.advice(device),
        "ops": {name: _op(op, device) for name, op in OPS.items()},
        "plugins": [plugin_status(plugin) for plugin in activation.load_all()],
        "trials": trials.rows(),
        "guarded_modules": sorted(modules.guarded),
    }


def _op(op: Op, device: torch.device) -> list[dict[str, Any]]:
    return [
        {
            "name": candidate.name,
            "backend": candidate.backend,
            "problem": _problem(candidate, device),
            "calls": candidate.calls,
        }
        for candidate in (*op.others, op.reference)
    ]


def _problem(candidate: Implementation, device: torch.device) -> str | None:
    """Where there is no GPU, as on a cluster's login node, it also says what one would not mend."""
    problem = next(filter(None, candidate.faults.values()), candidate.problem(device))
    version = availability.installed_version() if candidate.backend == "triton" else None
    if version and device.type == "cpu" and not availability.is_interpreted():
        problems = problem, availability.version_problem(version, candidate.oldest_triton)
        return "; also, ".join(filter(None, problems))
    return problem


def plugin_status(live: LivePlugin) -> dict[str, Any]:
    try:
        advice = live.plugin.diagnose() if live.plugin and live.plugin.diagnose else None
    except Exception as error:
        reraise_interruption(error)
        advice = f"its diagnosis raised {summary(error)}"
    patches = [_patch(patch) for patch in live.patches]
    return {"name": live.name, "problem": live.fault, "advice": advice, "patches": patches}


def _patch(live: LivePatch) -> dict[str, Any]:
    return {
        "target": live.patch.target,
        "kind": type(live.patch).__name__,
        "reason": live.patch.reason,
        "state": "failed" if live.usage.fault else live.state,
        "detail": live.usage.fault or live.usage.mismatch or live.detail,
        "calls": live.usage.calls,
        "tier": live.usage.tier,
    }
