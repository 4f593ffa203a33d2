"""Fixtures, and skipping what this environment cannot run."""

import contextlib
import gc
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import tritonsafe
from support import features, releases, simulated_gpu, workers

pytest.register_assert_rewrite("plugins.common")  # it has the tests that frameworks share

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TEST_EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
settings.register_profile("no-shrinking", settings.default, phases=[Phase.generate])


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        default="",
        help="comma list of features whose tests must run here, and fail instead of skipping",
    )
    parser.addoption(
        "--release",
        action="append",
        default=[],
        type=releases.parse,
        metavar="PACKAGE==VERSION",
        help="fail the tests of this package that import another release; the last one counts",
    )
    parser.addoption(
        "--only-required", action="store_true", help="run only the tests that need one of those"
    )
    parser.addoption(
        "--compiled",
        action="store_true",
        help="run on a simulated GPU, whose kernels are PTX on the CPU, and collect tests/compiled",
    )
    parser.addoption("--target", default="sm_90", help="the GPU that --compiled compiles for")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The whole suite is shared among cores, a file at a time, since a file's tests share runs."""
    option = config.option
    if not config.pluginmanager.hasplugin("xdist") or hasattr(config, "workerinput"):
        return
    is_plain = not (option.file_or_dir or option.usepdb or option.capture == "no")
    if option.numprocesses is None and is_plain and not torch.cuda.is_available():
        option.numprocesses = workers.count()
    if option.numprocesses:
        if option.dist == "no":  # in order: by their numbers of tests, the slowest would come last
            option.dist, option.loadscopereorder = "loadfile", False
        os.environ.setdefault("OMP_NUM_THREADS", str(workers.threads(option.numprocesses)))


def pytest_configure(config):
    if not (config.option.file_or_dir or config.option.markexpr or config.option.keyword):
        config.option.markexpr = "not extra"
    for name in features.KNOWN:
        config.addinivalue_line("markers", f"{name}: given to each test that needs it")
    # For the processes that start from here on. Huge pages spare most page faults of large tensors,
    # and a thread that spins while it waits takes a core from another test.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    gc.set_threshold(100_000)  # as in support/site/sitecustomize.py
    cache = (
        tempfile.TemporaryDirectory()
    )  # for guarded code and records, in place of the user's own
    config.add_cleanup(cache.cleanup)
    os.environ["TRITONSAFE_CACHE"] = cache.name
    tritonsafe.activate()
    has_real_gpu = features.has("cuda")  # which is remembered, before one is simulated
    if config.getoption("--compiled"):
        os.environ.pop("TRITON_INTERPRET", None)
    elif not has_real_gpu:
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "compiled" and not config.getoption("--compiled")) or None


def _needs(item):
    return {name for mark in item.iter_markers("needs") for name in mark.args}


def _required(config):
    return set(filter(None, config.getoption("--require").split(",")))


def pytest_itemcollected(item):
    """So `-m "mmdet or yolox"` selects the tests that need those."""
    for name in _needs(item):
        item.add_marker(name)


def pytest_collection_modifyitems(config, items):
    if unknown := _required(config) - features.KNOWN.keys():
        raise pytest.UsageError(f"--require names {unknown}; expected some of {[*features.KNOWN]}")
    if config.getoption("--only-required"):
        items[:] = [item for item in items if _needs(item) & _required(config)]


def pytest_runtest_setup(item):
    releases.expected.clear()
    missing = {name for name in _needs(item) if not features.has(name)}
    if item.config.getoption("--compiled"):
        missing.discard("gpu")
        missing |= _needs(item) & {"dynamo", "custom_ops"}  # torch.compile cannot see that GPU
    if missing & _required(item.config):
        pytest.fail(f"required but missing: {', '.join(sorted(missing))}", pytrace=False)
    if missing:
        pytest.skip(f"needs {', '.join(sorted(missing))}")
    releases.expect(_needs(item), dict(item.config.getoption("--release")))


@pytest.hookimpl(trylast=True)
def pytest_runtest_call():
    """Runs once the test itself has passed."""
    releases.check_this_process()


@pytest.fixture(autouse=True)
def machine(pytestconfig):
    """Under `--compiled`, each test finds two simulated GPUs, and does what it would on real ones."""
    if not pytestconfig.getoption("--compiled"):
        yield None
        return
    with simulated_gpu.running(pytestconfig.getoption("--target"), count=2) as machine:
        yield machine


@pytest.fixture
def device(machine):
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def gpu(machine):
    """Under `--compiled`: the test's tensors are on the GPU, and this runs the kernels' PTX."""
    machine.holds_inputs = True
    return machine.ptx


@pytest.fixture
def gpus():
    """Two simulated GPUs, with no Triton."""
    if not features.has("dispatch_modes"):
        pytest.skip("needs dispatch_modes")
    with simulated_gpu.running(kernels=False, count=2) as machine:
        yield machine


@pytest.fixture(
    params=[
        "torch",
        pytest.param("triton", marks=[pytest.mark.needs("triton"), pytest.mark.kernels]),
    ]
)
def backend(request):
    """Each backend. Without a GPU, kernels run with every address checked."""
    with contextlib.ExitStack() as stack:
        if request.param == "triton" and features.has("interpreter"):
            from support.interpreter import checked

            stack.enter_context(checked())
        yield request.param


@pytest.fixture
def configure(monkeypatch):
    """Sets `TRITONSAFE_*` variables for one test."""

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"TRITONSAFE_{name.upper()}", str(value))
        tritonsafe.activate()

    yield set_variables
    monkeypatch.undo()
    tritonsafe.activate()


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch):
    """No test sees another's repairs, warnings or disabled kernels."""
    from tritonsafe._guard.empty_step import watch
    from tritonsafe._nan import hooks as nan
    from tritonsafe._ops.table import OPS
    from tritonsafe._patches.runner import trials
    from tritonsafe._reporting import deaths, images, labels, log, repairs

    rows = {op: (list(op.others), op.is_extended) for op in OPS.values()}
    yield
    watch.end()
    nan._watches.clear()
    deaths._forget()
    repairs.forget()
    trials._histories.clear()
    log._already_warned.clear()
    labels._empty_runs.clear()
    images._named.clear()
    for op, (op.others, op.is_extended) in rows.items():
        for other in op.others:
            other.faults = {device: None for device, fault in other.faults.items() if not fault}
