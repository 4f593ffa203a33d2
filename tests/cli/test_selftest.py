"""`tritonsafe selftest`, on this machine's device and on a simulated GPU."""

import json
import os
import re

import pytest
import torch

from support import cuda_semantics, features, processes, simulated_gpu
from tritonsafe._cli.main import main
from tritonsafe._dispatch import availability, memory, ties
from tritonsafe._ops import index
from tritonsafe._ops.table import OPS

on_a_gpu = pytest.mark.needs("dispatch_modes")

#: So that a busy machine skips nothing.
NO_HURRY = "--seconds", "800"


def selftest(*options, **variables):
    return processes.python("-m", "tritonsafe", "selftest", *NO_HURRY, *options, **variables)


def outcomes(done):
    return {x["subject"]: (x["outcome"], x["detail"]) for x in json.loads(done.stdout)["checks"]}


#: The interpreter takes over a minute for them all, which `TEST_FULL_SIZE=1` asks for.
SOME_OPS = list(OPS) if os.environ.get("TEST_FULL_SIZE") else ["fcos", "top_pairs", "reshape"]


@pytest.mark.slow
def test_it_passes(tmp_path):
    program = f"""
        from tritonsafe._cli.main import main
        from tritonsafe._cli.selftest import checks

        checks.OPS = {{name: checks.OPS[name] for name in {SOME_OPS}}}
        raise SystemExit(main(["selftest", "--only", "kernels", *{NO_HURRY}]))
    """
    done = processes.script(tmp_path, program)
    assert done.stdout.endswith("All passed.\n") and "RuntimeWarning" not in done.stderr
    assert done.stdout.count(" passed ") == len(SOME_OPS) * (1 + features.has("triton"))


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(availability, "problem", lambda *args: "left out, to be quick")


def test_a_wrong_op_fails(no_kernels, monkeypatch, capsys):
    stock = index.index_select
    monkeypatch.setattr(index, "index_select", lambda *x, **y: stock(*x, **y).flip(0))
    assert main(["selftest", "--device", "cpu"]) == 1
    shown = capsys.readouterr().out
    assert "torch.float32, contiguous: " in shown and "8 checks FAILED" in shown


def test_what_runs_out_of_memory_is_skipped(no_kernels, monkeypatch, capsys):
    monkeypatch.setattr(index, "gather", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert main(["selftest", "--device", "cpu"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"gather/torch +8 skipped ", shown) and "All passed" not in shown


def test_with_no_time_nothing_passes(no_kernels, capsys):
    assert main(["selftest", "--device", "cpu", "--seconds", "1e-9"]) == 1
    shown = capsys.readouterr().out
    assert shown.count("out of time") == len(OPS) and shown.endswith("Nothing could be checked.\n")


@pytest.mark.slow
@pytest.mark.needs("dispatch_modes", "every_kernel", "gcc")
def test_on_a_gpu_every_kernel_passes_and_is_compiled_by_the_worker_alone(tmp_path):
    options = "--json", "--quick", "--only", "ties", "rescue", "kernels"
    done = selftest(*options, TEST_GPU="sm_90", TRITON_CACHE_DIR=tmp_path)
    result = json.loads(done.stdout)
    assert (result["version"], result["passed"], result["notes"]) == (1, True, [])
    assert result["versions"]["torch"] == torch.__version__
    assert result["hardware"]["gpu"]["capability"] == "9.0"
    kernels = [f"{op}/{backend}" for op in OPS for backend in ("torch", "triton")]
    subjects = ["torch's ties", "rescue from out of memory", *kernels]
    assert outcomes(done) == dict.fromkeys(subjects, ("passed", ""))
    assert done.stderr.endswith("All passed.\n")
    # A launch that differed from what the worker had tried would have added a kernel of its own.
    assert 50 < len([*tmp_path.glob("*/*.cubin")]) <= len([*tmp_path.glob("*/tritonsafe-compiled")])


@pytest.mark.slow
@pytest.mark.needs("dispatch_modes", "match_kernel", "gcc")
def test_a_gpu_that_triton_cannot_compile_for_fails_once():
    done = selftest("--json", "--quick", "--only", "kernels", TEST_GPU="sm_990", check=False)
    (failed,) = (x for x in json.loads(done.stdout)["checks"] if x["outcome"] != "passed")
    assert done.returncode == 1 and re.match("no kernel runs here, .* sm_990", failed["detail"])


@on_a_gpu
@pytest.mark.parametrize(
    ("module", "name", "value", "reason"),
    [
        (cuda_semantics, "_top_k", torch.ops.aten.topk, "does not take the lowest of tied indices"),
        (ties, "_NEWEST", (2, 0), "it is not known how the topk of torch"),
    ],
)
def test_ties_that_switch_the_fused_assigners_off_fail(module, name, value, reason, capsys):
    with simulated_gpu.running(kernels=False), pytest.MonkeyPatch.context() as patch:
        patch.setattr(ties, "unknown_rule", ties.unknown_rule.__wrapped__)
        patch.setattr(module, name, value)
        assert main(["selftest", "--only", "ties"]) == 1
    assert reason in capsys.readouterr().out


@on_a_gpu
def test_the_rescue_follows_the_allocators_error_and_leaves_no_cap(capsys):
    with simulated_gpu.running(kernels=False, count=2) as machine:
        torch.cuda.set_per_process_memory_fraction(0.5, 1)
        assert main(["selftest", "--only", "rescue", "--device", "cuda:1"]) == 0
        assert machine.memory.usage(1).share == 0.5
    assert capsys.readouterr().out.endswith("All passed.\n")


@on_a_gpu
@pytest.mark.parametrize(
    ("target", "value", "reason"),
    [
        ("tritonsafe._patches.fallback._is_too_large", lambda _: False, "CUDA out of memory"),
        (f"{memory.__name__}.fits", lambda *_: True, "is taken to be free"),
    ],
)
def test_a_rescue_that_does_not_work_fails(target, value, reason, monkeypatch, capsys):
    monkeypatch.setattr(target, value)
    with simulated_gpu.running(kernels=False):
        assert main(["selftest", "--only", "rescue"]) == 1
    assert reason in capsys.readouterr().out
