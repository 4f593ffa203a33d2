"""Running a program's cases in forked processes, since importing torch takes longer than a case."""

import atexit
import datetime
import gc
import os
from pathlib import Path

import torch
import torch.distributed as dist


def _redirect(name):
    for number, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{name}.{suffix}", os.O_WRONLY | os.O_CREAT), number)


def in_a_child(names):
    """Returns a name in the child that is to run it, and None in this process when all have run.

    Each has a folder of that name, in which its output and its exit status are left.
    """
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1)], 1)  # its imports are slow, so they are made once
    gc.freeze()  # or each child's exit would spend most of a second on torch's objects
    for name in names:
        os.mkdir(name)
        if not (child := os.fork()):
            os.chdir(name)
            _redirect("rank0")
            torch.set_num_threads(1)  # or autograd's threads race to make the pool again
            return name
        Path(name, "status").write_text(str(os.waitpid(child, 0)[1]))
    return None


def start_two_ranks():
    """Returns the rank, in both. As it ends, rank 0 waits for rank 1 and prints its status."""
    child = os.fork()
    rank = int(not child)
    torch.set_num_threads(1)
    if rank:
        _redirect("rank1")
    else:
        atexit.register(lambda: print(os.waitpid(child, 0)[1]))
    wait = datetime.timedelta(seconds=20)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/.store", wait, 2, rank)
    torch.manual_seed(rank)
    return rank
