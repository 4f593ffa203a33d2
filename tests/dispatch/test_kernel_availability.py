"""When kernels are refused or switched off, and what the user is told."""

import sys
import sysconfig
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tritonsafe
from support import features, gpu_costs, matching, processes, simulated_gpu
from support.compare import assert_same, text_of
from tritonsafe._cli import status
from tritonsafe._dispatch import availability, modes
from tritonsafe._ops.table import OPS
from tritonsafe.plugin import has_kernel
from tritonsafe_kernels import launching

on_a_gpu = pytest.mark.needs("dispatch_modes")

ON_A_GPU = """
    import torch, tritonsafe
    from support import matching, simulated_gpu

    boxes, anchors = matching.random_boxes(5, 64), matching.grid_anchors(64, 64)
    expected = matching.matrix(boxes, anchors, "detectron2").amax(0)
    with simulated_gpu.attached():
        for _ in range(2):
            found = tritonsafe.match_boxes(boxes.cuda(), anchors.cuda())
            assert torch.equal(found.iou.cpu(), expected)
        print(tritonsafe._ops.match.MATCH.others[0].problem(simulated_gpu.DEVICE))
"""


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ModuleNotFoundError('triton', name='triton')", "Triton is not installed"),
        ("raise OSError('libcuda.so.1')", "Triton is broken (OSError: libcuda.so.1)"),
        ("__version__ = '2.0.0'", "Triton 2.0.0 is older than 2.1"),
    ],
)
@on_a_gpu
def test_a_triton_that_is_absent_broken_or_old(source, reason, tmp_path):
    processes.write(tmp_path, {"triton.py": source})
    assert processes.script(tmp_path, ON_A_GPU).stdout.startswith(reason)


@pytest.mark.needs("old_triton")
def test_a_real_triton_that_is_too_old(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "is older than 2.1" in OPS["match_boxes"].others[0].problem(simulated_gpu.DEVICE)


@pytest.mark.parametrize(
    ("version", "matching_says", "the_rest_say"),
    [
        ("2.0.0", "older than 2.1", "older than 3.1"),
        ("2.1.0", None, "older than 3.1"),
        ("2.1.0+e6216047b8", "not one of the tested releases", "older than 3.1"),
        ("2.3.1", None, "older than 3.1"),
        ("3.0.0", None, "older than 3.1"),
        ("3.1.0", None, None),
    ],
)
@on_a_gpu
def test_status_says_for_each_op_why_it_has_no_kernel(
    version, matching_says, the_rest_say, monkeypatch
):
    monkeypatch.setattr(availability, "installed_version", lambda: version)
    monkeypatch.setattr(
        availability, "import_problem", lambda oldest: availability.version_problem(version, oldest)
    )
    monkeypatch.setattr(availability, "_toolchain_problem", lambda: None)
    monkeypatch.setattr("tritonsafe._status.default_device", lambda: simulated_gpu.DEVICE)
    with simulated_gpu.attached():
        for op, candidates in tritonsafe.status()["ops"].items():
            is_public, problem = OPS[op].is_public, candidates[0]["problem"]
            expected = matching_says if op == "match_boxes" or not is_public else the_rest_say
            assert expected in problem if expected else problem is None
            assert not is_public or has_kernel(op, simulated_gpu.DEVICE) == (problem is None)


@pytest.mark.needs("match_kernel")
def test_the_command_names_each_ops_reason_even_with_no_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("tritonsafe._status.default_device", lambda: torch.device("cpu"))
    shown, ops = "\n".join(status._details(tritonsafe.status())), tritonsafe.status()["ops"]
    assert shown.count(" no kernel [") == len(OPS)
    assert all(f"] {candidates[0]['problem']}\n" in shown for candidates in ops.values())
    assert ("older than 3.1" in ops["nonzero"][0]["problem"]) != features.has("every_kernel")
    assert "older" not in ops["match_boxes"][0]["problem"]


@pytest.mark.parametrize(
    ("build", "gpu", "advice"),
    [
        ({"cuda": None, "hip": None}, None, "is not worth installing: its kernels need a GPU"),
        ({"cuda": "12.8", "hip": None}, "sm_90", 'pip install ".[triton]"'),
        ({"cuda": "12.8", "hip": None}, None, 'pip install ".[triton]"'),  # on a login node
        ({"cuda": "12.8", "hip": None}, "sm_61", "not worth installing: Triton needs compute"),
        ({"cuda": None, "hip": "6.4"}, "sm_94", "Reinstall torch from its ROCm index"),
    ],
)
@pytest.mark.needs("linux")
@on_a_gpu
def test_status_says_whether_triton_is_worth_installing(build, gpu, advice, monkeypatch):
    device = simulated_gpu.DEVICE if gpu else torch.device("cpu")
    monkeypatch.setattr("tritonsafe._status.default_device", lambda: device)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    for name, value in build.items():
        monkeypatch.setattr(torch.version, name, value)
    with simulated_gpu.running(gpu or "sm_90", kernels=False):
        monkeypatch.setattr(availability, "importable_version", lambda: "3.6.0")
        assert tritonsafe.status()["advice"] is None
        monkeypatch.setattr(availability, "importable_version", lambda: None)
        assert advice in "\n".join(status._details(tritonsafe.status()))


def test_a_triton_under_another_name_counts_as_installed(monkeypatch, tmp_path):
    folder = "pytorch_triton_rocm-3.1.0.dist-info"
    metadata = "Name: pytorch-triton-rocm\nVersion: 3.1.0+cf34004b8a\n"
    files = {"triton.py": "", f"{folder}/METADATA": metadata, f"{folder}/top_level.txt": "triton\n"}
    monkeypatch.syspath_prepend(str(processes.write(tmp_path, files)))
    monkeypatch.setattr(availability, "installed_version", lambda: None)
    assert availability.importable_version() == "3.1.0+cf34004b8a"


def test_ci_runs_the_ptx_of_every_triton_2_that_is_enabled():
    script = (processes.ROOT / ".ci" / "environments").read_text()
    assert [version for version in availability.TESTED_TRITON_2 if version not in script] == []


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("gpu", "Triton needs compute capability 7.0, and cuda:0 has 6.1"),
        ("compiler", "Triton needs a C compiler, and 'gcc' or 'clang' was not found"),
        ("CC", "Triton needs a C compiler, and 'no-such-cc' was not found"),
        ("headers", "Triton needs Python.h"),
    ],
)
@on_a_gpu
def test_what_triton_needs_is_checked_before_it_is_tried(fault, reason, monkeypatch, tmp_path):
    monkeypatch.setattr(availability, "import_problem", lambda oldest: None)
    monkeypatch.setattr(
        availability, "_toolchain_problem", availability._toolchain_problem.__wrapped__
    )
    monkeypatch.setattr("tritonsafe._status.default_device", lambda: simulated_gpu.DEVICE)
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    if fault == "compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif fault != "gpu":
        monkeypatch.setenv("CC", "no-such-cc" if fault == "CC" else "sh")
        monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
        monkeypatch.setattr(sysconfig, "get_config_var", lambda name: None)
    with simulated_gpu.attached("sm_61" if fault == "gpu" else "sm_70"):
        boxes = matching.random_boxes(5, 64).cuda()
        assert all(reason in found[0]["problem"] for found in tritonsafe.status()["ops"].values())
        assert tritonsafe.match_boxes(boxes, boxes).box.tolist() == list(range(5))
        with pytest.raises(RuntimeError, match=reason):
            tritonsafe.match_boxes(boxes, boxes, backend="triton")


@pytest.mark.needs("interpreter", "gcc")
@pytest.mark.parametrize(
    ("fault", "reason"), [("no driver", "libcuda"), ("cache", "NotADirectoryError")]
)
@on_a_gpu
def test_a_triton_that_cannot_build_its_kernels(fault, reason, tmp_path):
    """Triton's own failures. A file stands in for a read-only cache, which root could write to."""
    setup = {
        "no driver": "pass",
        "cache": "from support.compiler import compiled_kernels; held = compiled_kernels('sm_90'); held.__enter__()",
    }[fault]
    cache = tmp_path / ("script.py/cache" if fault == "cache" else "cache")
    done = processes.script(tmp_path, f"\n    {setup}{ON_A_GPU}", TRITON_CACHE_DIR=cache)
    assert done.stdout.startswith("disabled because") and reason in done.stdout
    assert done.stderr.count("match_boxes/triton is disabled") == 1


X = torch.arange(2**22) % 999_983 == 0
ILLEGAL = "CUDA error: an illegal memory access was encountered"


class StandInKernel:
    """Takes the place of nonzero's kernel, with a variant for each dtype."""

    def __init__(self):
        self.fn, self.runs, self.is_lost = torch.nonzero, [], False
        self.after = lambda result: result

    def __getitem__(self, grid):
        return lambda x, **options: self.runs.append(x.dtype)

    def launcher(self, x):
        launching.launch(self, 1, x.device, x)
        return self.after(torch.nonzero(x))

    def reference(self, x):
        if self.is_lost:
            raise RuntimeError(ILLEGAL)
        return torch.nonzero(x)

    def fault(self, result):
        self.is_lost = True
        raise RuntimeError(ILLEGAL)


@pytest.fixture
def kernel(monkeypatch):
    stand_in, op = StandInKernel(), OPS["nonzero"]
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.1.0"))
    compiler = SimpleNamespace(precompile=lambda *args: None)
    monkeypatch.setitem(sys.modules, "tritonsafe_kernels.precompile", compiler)
    monkeypatch.setattr(op, "others", op.others[:1])
    monkeypatch.setattr(op.others[0], "function", stand_in.launcher)
    monkeypatch.setattr(op.others[0], "checked", {})
    monkeypatch.setattr(op.others[0], "calls", 0)
    monkeypatch.setattr(op.reference, "function", stand_in.reference)
    monkeypatch.setattr(availability, "problem", lambda *args: None)
    with simulated_gpu.attached():
        yield stand_in


@on_a_gpu
def test_a_variant_is_checked_when_it_is_first_needed(kernel, capsys):
    for _ in range(3):
        assert_same(tritonsafe.nonzero(X.cuda()), X.nonzero().cuda())
    assert kernel.runs == [torch.bool] * 4
    kernel.after = lambda result: result + 1
    assert_same(tritonsafe.nonzero(X.half().cuda()), X.nonzero().cuda())
    assert "nonzero/triton is disabled on cuda:0 because it disagrees" in capsys.readouterr().err


@on_a_gpu
def test_an_illegal_access_in_the_check_names_the_kernel(kernel, capsys):
    kernel.after = kernel.fault
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tritonsafe.nonzero(X.cuda())
    assert (
        f"nonzero/triton is disabled on cuda:0 because it failed with RuntimeError: {ILLEGAL}"
        in capsys.readouterr().err
    )


@on_a_gpu
def test_an_illegal_access_later_names_the_kernel(kernel):
    tritonsafe.nonzero(X.cuda())
    kernel.after = kernel.fault
    with pytest.raises(RuntimeError, match="illegal memory access") as caught:
        tritonsafe.nonzero(X.cuda())
    assert "while nonzero/triton was running" in text_of(caught.value)


@on_a_gpu
def test_a_gpu_that_was_lost_before_the_check_is_not_blamed_on_the_kernel(kernel, capsys):
    kernel.is_lost = True
    with pytest.raises(RuntimeError, match="illegal memory access") as caught:
        tritonsafe.nonzero(X.cuda())
    assert not kernel.runs and capsys.readouterr().err == ""
    assert "nonzero/triton" not in text_of(caught.value)


@on_a_gpu
def test_a_registered_implementation_counts_as_a_kernel(configure):
    with simulated_gpu.running(kernels=False):
        assert not has_kernel("nonzero", simulated_gpu.DEVICE)
        tritonsafe.register("nonzero", torch.nonzero, name="mine", backend="torch", priority=1)
        assert has_kernel("nonzero", simulated_gpu.DEVICE)
    with pytest.raises(ValueError, match="op must be one of"):
        has_kernel("nms", torch.device("cpu"))


RECORDED = {
    "match_boxes": lambda x, rows, **backend: tuple(
        tritonsafe.match_boxes(x, x, low_quality="ties", **backend)
    ),
    "stack": lambda x, rows, **backend: tritonsafe.stack([x[:n] for n in range(9)], **backend).data,
    "pack": lambda x, rows, **backend: (
        tritonsafe.pack([x[:n, 1:] for n in range(9)], **backend).data
    ),
    "reshape": lambda x, rows, **backend: tritonsafe.reshape(x.t(), (-1,), **backend),
    "index": tritonsafe.index,
    "index_put_": lambda x, rows, **backend: tritonsafe.index_put_(
        x.clone(), rows, x[:2], **backend
    ),
    "gather": lambda x, rows, **backend: tritonsafe.gather(x, 0, rows[None], **backend),
    "index_select": lambda x, rows, **backend: tritonsafe.index_select(x, 0, rows, **backend),
}


@pytest.mark.parametrize("op", RECORDED)
@on_a_gpu
def test_a_cuda_graph_records_no_kernel_no_check_and_no_sync(op, monkeypatch, configure):
    configure(scratch_mb=1)
    inputs = matching.random_boxes(400, 64), torch.tensor([2, 0])
    expected = RECORDED[op](*inputs)
    monkeypatch.setattr(availability, "problem", lambda *args: None)
    monkeypatch.setattr(OPS[op].others[0], "function", pytest.fail)
    with simulated_gpu.attached(), mock.patch.object(modes, "_is_stream_capturing", lambda: True):
        inputs = [x.cuda() for x in inputs]
        # Matching stays within the scratch bound: its whole matrix would take 640 kB.
        with gpu_costs.counting(largest=2**18) as counts:
            found = RECORDED[op](*inputs, backend="triton")
    assert_same(found, expected)
    assert counts.syncs == 0


@pytest.mark.parametrize(("platform", "is_refused"), [("linux", True), ("win32", False)])
def test_triton_for_windows_needs_no_gcc(platform, is_refused, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(availability, "sys", SimpleNamespace(platform=platform))
    assert bool(availability._toolchain_problem.__wrapped__()) == is_refused
