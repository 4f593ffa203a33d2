"""Runs that end badly, each in a forked process and a folder, and what `tritonsafe why` says.

Importing torch or a framework takes longer than such a run, so one program forks them all.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from support import processes

_LONGEST = 240


def why(*arguments, **variables):
    return processes.python("-m", "tritonsafe", "why", *arguments, check=False, **variables)


def hang():
    Path("stuck").touch()
    time.sleep(_LONGEST)


def start_two_ranks():
    """Returns the rank, in both. Each has the variables that `torchrun` gives."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    rank = int(not os.fork())
    _redirect(f"rank{rank}.log" if rank else "log")
    place = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2")
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(**place, **sizes, **meeting, GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
    return rank


def ultralytics_as_two_ranks(trainer):
    """ultralytics reads its rank as it is imported, and has ranks only on GPUs."""
    import torch
    import torch.distributed as dist

    rank = int(os.environ["RANK"])
    for module in [x for name, x in sys.modules.items() if name.startswith("ultralytics.")]:
        vars(module).update({x: rank for x in ("RANK", "LOCAL_RANK") if x in vars(module)})
    stock_train, stock_ddp = trainer._do_train, torch.nn.parallel.DistributedDataParallel.__init__
    trainer._setup_ddp = lambda _: dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    trainer._do_train = lambda self: setattr(self, "world_size", 2) or stock_train(self)
    torch.nn.parallel.DistributedDataParallel.__init__ = lambda *x, device_ids, **y: stock_ddp(
        *x, **y
    )


def _redirect(file):
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1), os.dup2(descriptor, 2)


def _ask(name, *options):
    command = [sys.executable, "-m", "tritonsafe", "why", f"{name}/report", *options]
    return subprocess.run(command, capture_output=True, text=True).stdout


def _states(name):
    run = json.loads(_ask(name, "--json") or "{}").get("run")
    return {x["state"] for x in run["processes"]} if run else set()


def _finish(name, child):
    """Wait until it has ended or has stalled, and save the explanation."""
    deadline, status = time.monotonic() + _LONGEST, None
    while status is None and time.monotonic() < deadline:
        if Path(name, "stuck").exists() and _states(name) == {"stalled"}:
            break
        ended, code = os.waitpid(child, os.WNOHANG)
        status = code if ended else time.sleep(0.2)
    while status is not None and Path(name, "rank1.log").exists() and "running" in _states(name):
        time.sleep(0.2)
    Path(name, "why.json").write_text(_ask(name, "--json"))
    Path(name, "why.txt").write_text(_ask(name))
    Path(name, "status").write_text(json.dumps(status))
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)


def _wait_until_quiet(name, child):
    while not (Path(name, "stuck").exists() or os.waitid(os.P_PID, child, _HAS_ENDED)):
        time.sleep(0.05)


_HAS_ENDED = getattr(os, "WEXITED", 0) | os.WNOHANG | getattr(os, "WNOWAIT", 0)


def fork_each(names):
    """Returns a name in the child that is to run it, and None in this process when all are over."""
    import torch

    import tritonsafe

    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1)], 1)  # its imports are slow, so they are made once
    gc.freeze()  # or each child's exit would spend most of a second on torch's objects
    children = {}
    for name in names:
        os.mkdir(name)
        if not (child := os.fork()):
            os.setsid(), os.chdir(name), _redirect("log")
            os.environ["TRITONSAFE_REPORT"] = "report"
            tritonsafe.activate()
            return name
        children[name] = child
        _wait_until_quiet(name, child)
    for name, child in children.items():
        _finish(name, child)
    return None


class Ending(NamedTuple):
    folder: Path
    #: As `os.waitpid` gives it, or None if it stalled.
    status: object
    log: str
    run: dict
    text: str

    def names(self, rank=0):
        """Those of the samples that `why` gives for that rank."""
        batches = self.run["processes"][rank]["batches"]
        return [os.path.basename(x["name"]) for batch in batches for x in batch["samples"]]

    @property
    def culprit(self):
        return os.path.basename(self.run["cause"]["sample"]["name"])

    @property
    def last_line(self):
        return self.text.splitlines()[-1]


def endings(program, folder, *arguments, **variables):
    """Runs a program that calls `fork_each`, and returns a function from a name to its `Ending`."""
    processes.python(program, *arguments, cwd=folder, **variables)

    def read(name):
        files = "status", "log", "why.json", "why.txt"
        status, log, found, text = (Path(folder, name, x).read_text() for x in files)
        print(log[-4000:], text)  # pytest shows it if the test fails
        return Ending(
            folder / name, json.loads(status), log, json.loads(found or "{}").get("run"), text
        )

    return read
