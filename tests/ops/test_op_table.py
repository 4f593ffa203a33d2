"""What every public op must have. These read the table, so a new op is held to them with no new test."""

import itertools

import pytest
import torch

import tritonsafe
from support import simulated_gpu
from support.compare import assert_same
from support.processes import ROOT
from tritonsafe._dispatch import availability, modes
from tritonsafe._ops.table import OPS
from tritonsafe_bench import cases

PUBLIC = {name: op for name, op in OPS.items() if op.is_public}

pytestmark = pytest.mark.parametrize("op", PUBLIC.values(), ids=list(PUBLIC))

CPU = torch.device("cpu")


def test_it_is_public_documented_and_in_the_bench(op):
    assert op.name in tritonsafe.__all__ and cases.chosen([op.name], CPU, quick=True)
    assert f"`{op.name}`" in (ROOT / "docs" / "ops.md").read_text(encoding="utf-8")


def test_its_torch_path_passes_its_own_cases(op):
    for case in itertools.islice(op.cases(CPU, False), 4):
        assert_same(case.ours(backend="torch"), case.stock(), case.name)


@pytest.mark.needs("dispatch_modes")
def test_a_trace_runs_no_kernel(op, monkeypatch):
    monkeypatch.setattr(availability, "problem", lambda *args: None)
    monkeypatch.setattr(op.others[0], "function", pytest.fail)
    monkeypatch.setattr(modes, "_has_tracer", lambda: True)
    with simulated_gpu.attached():
        case = next(iter(op.cases(simulated_gpu.DEVICE, False)))
        assert_same(case.ours(backend="triton"), case.stock())
