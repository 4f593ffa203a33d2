"""The hook on `torch.autograd.backward` that the guard, DDP's repair and the drill share."""

from support import processes

PROGRAM = """
import torch, tritonsafe
from tritonsafe._dispatch import backward

def printing(name):
    return lambda stock: lambda *args, **options: print(name, end=" ") or stock(*args, **options)

def step():
    x = torch.ones((), requires_grad=True)
    (2 * x).backward()
    print(x.grad.item())

backward.wrap(printing("drill"), outlasts_deactivate=True)
backward.watch_engine(lambda roots: print("ddp", end=" ") or roots, lambda result: result)
backward.wrap(printing("guard"))
step()
tritonsafe.deactivate()
step()
"""


def test_all_hooks_run_and_only_the_drills_outlasts_deactivate():
    lines = processes.python("-c", PROGRAM).stdout.splitlines()
    assert lines == ["guard drill ddp 2.0", "drill 2.0"]
