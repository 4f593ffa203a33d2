"""Runs a framework's own trainer, and checks that its log names the images at fault."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

from support import processes

CROWD, FAULTY = "/crowd für 100%s.png (", "/faulty.png (10,000 boxes)"


def trained(scenario, *cases, **variables):
    with tempfile.TemporaryDirectory() as folder:
        output, reports = Path(folder, "output"), Path(folder, "reports")
        output.mkdir()
        run = processes.run_scenario(
            scenario,
            *cases,
            TEST_OUTPUT=output,
            TRITONSAFE_REPORT=reports,
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS=1,  # each thread takes address space
            **variables,
        )
        files = [*output.rglob("*.log"), *output.rglob("*.txt*")]
        logs = {path.name: path.read_text(encoding="utf-8") for path in files}
        texts = [path.read_text() for path in reports.glob("*.jsonl")]
        lines = [json.loads(x) for text in texts for x in text.splitlines()]
    return SimpleNamespace(run=run, logs=logs, report=lines)


def assert_told(found, framework, op):
    """The terminal and the log file each name both images once, and no calm one."""
    for outcome in (
        x for name, x in found.run.outcomes.items() if name not in ("patches", "trials")
    ):
        assert outcome.error is None, outcome.trace
    for text in (found.run.log, "".join(found.logs.values())):
        assert text.count(f"is protecting {framework} (") == 1
        assert text.count(CROWD) == text.count(FAULTY) == 1
        assert f"repaired {op} at" in next(x for x in text.splitlines() if CROWD in x)
        assert "repairs in this process" in text
        assert not [x for x in text.splitlines() if "tritonsafe:" in x and "calm" in x]
    assert "Logging error" not in found.run.log
    named = {(x["kind"], Path(image["name"]).stem) for x in found.report for image in x["images"]}
    assert {("rescue", "crowd für 100%s"), ("warning", "faulty")} <= named
    assert not [name for _, name in named if "calm" in name]
