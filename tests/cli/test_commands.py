import json
import os
import subprocess
import sys

import pytest

from support import features, processes
from tritonsafe._cli.main import main


def tritonsafe(*args, **options):
    return processes.python("-m", "tritonsafe", *args, **options)


def test_help_and_unknown_commands():
    shown = tritonsafe("--help").stdout
    assert all(name in shown for name in ("status", "demo", "run", "selftest", "bench"))
    done = tritonsafe("stats", check=False)
    assert done.returncode == 2 and "invalid choice: 'stats'" in done.stderr


def test_status_as_json_leaves_no_patch_waiting():
    found = json.loads(tritonsafe("status", "--json").stdout)
    assert (found["version"], found["active"], found["problems"]) == (1, True, [])
    states = {
        plugin["name"]: {patch["state"] for patch in plugin["patches"]}
        for plugin in found["plugins"]
    }
    assert (states["torch"], states["monoflex"]) == ({"applied"}, {"absent"})
    expected = {"applied" if features.has("torchvision") else "absent"}
    assert states["torchvision"] - {"skipped"} == expected  # a newer release needs fewer patches
    verdicts = {x["framework"]: (x["verdict"], x["reasons"]) for x in found["verdicts"]}
    assert verdicts.get("torchvision") == (
        ("protected", []) if features.has("torchvision") else None
    )


@pytest.mark.slow
def test_the_demo_runs_stock_beside_safe():
    shown = tritonsafe("demo").stdout
    assert shown.count("  stock ") == shown.count("  safe ") == 7
    top_k = next(scene for scene in shown.split("\n\n") if scene.startswith("A top-k assigner"))
    stock, safe = (line.split()[0] for line in top_k.splitlines() if "anchors have a box" in line)
    assert stock == safe != "0" and top_k.endswith("The results are identical.")
    assert "CRASH: RuntimeError: cannot reshape tensor of 0 elements" in shown
    assert "CRASH: RuntimeError: stack expects" in shown and "shape (0, 2048)" in shown
    assert features.has("cuda") or shown.count("This machine cannot show the crash") == 2


@pytest.mark.needs("linux")
@pytest.mark.parametrize("command", ["demo", "--help"])
def test_a_reader_that_has_left_ends_a_command_quietly(command):
    read, write = os.pipe()
    os.close(read)
    with open(write) as closed:
        done = subprocess.run(
            [sys.executable, "-m", "tritonsafe", command],
            env=processes.environment(PYTHONUNBUFFERED=""),
            stdout=closed,
            stderr=subprocess.PIPE,
        )
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("command", ["selftest", "bench"])
def test_a_device_that_is_not_there(command, capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(SystemExit):
        main([command, "--device", "cuda:99"])
    assert "--device cuda:99 cannot be used" in capsys.readouterr().err
