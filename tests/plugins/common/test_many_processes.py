import json
import os
import socket

import pytest

from support import processes

pytestmark = [pytest.mark.slow, pytest.mark.needs("linux")]

SCRIPT = processes.TESTS / "plugins" / "common" / "scenarios" / "two_ranks.py"
STAND_IN = processes.TESTS / "plugins" / "monoflex" / "stand_in"
FLATTEN = """
    import torch

    class Rows:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return torch.rand(3, 8, 8) + torch.zeros(0, 2, 2).view(0, -1).sum()
"""


def torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    return ["-m", "torch.distributed.run", *options]


def launch(launcher, folder, **options):
    processes.write(folder, {"flatten.py": FLATTEN})
    codebase = os.environ.get("MONOFLEX_CHECKOUT", STAND_IN)
    return processes.python(
        *torchrun() * (launcher == "torchrun"),
        SCRIPT,
        timeout=180,
        LAUNCHER=launcher,
        GLOO_SOCKET_IFNAME="lo",
        PYTHONPATH=os.pathsep.join([str(folder), str(codebase)]),
        TRITONSAFE_GUARD="flatten",
        **options,
    )


def weights(done):
    return [line for line in done.stdout.splitlines() if line.startswith("weights")]


@pytest.mark.parametrize(
    "launcher",
    ["torchrun", "spawn", pytest.param("detectron2", marks=pytest.mark.needs("detectron2"))],
)
def test_an_empty_batch_on_one_rank(launcher, tmp_path):
    done = launch(launcher, tmp_path, TRITONSAFE_REPORT=tmp_path / "reports")
    first, second = weights(done)
    assert first == second

    found = {}
    for path in (tmp_path / "reports").glob("*.jsonl"):
        (line,) = map(json.loads, path.read_text().splitlines())
        assert f"rank{line['rank']}-{line['pid']}" in path.name
        found[line["rank"], os.path.basename(line["file"])] = line["count"]
        assert (
            f"tritonsafe [rank {line['rank']}]: repaired {line['op']} at {line['file']}"
            in done.stderr
        )
    assert found == {(1, "detector_loss.py"): 3, (0, "flatten.py"): 6, (1, "flatten.py"): 6}


def test_an_unwritable_report_folder_does_not_stop_training(tmp_path):
    done = launch("spawn", tmp_path, TRITONSAFE_REPORT=tmp_path / "flatten.py" / "reports")
    assert len(weights(done)) == 2
    assert "[rank 1]: cannot write to TRITONSAFE_REPORT, carrying on" in done.stderr


def test_without_the_plugin_the_run_dies(tmp_path):
    done = launch("spawn", tmp_path, TRITONSAFE_DISABLE="monoflex", check=False)
    assert done.returncode and "cannot reshape tensor of 0 elements" in done.stderr


def test_the_run_command_guards_each_rank(tmp_path):
    processes.write(tmp_path, {"train.py": "import torch\ntorch.zeros(0, 3).view(0, -1)"})
    done = processes.python(*torchrun(), "-m", "tritonsafe", "run", "train.py", cwd=tmp_path)
    assert all(f"[rank {rank}]: repaired view" in done.stderr for rank in (0, 1))
