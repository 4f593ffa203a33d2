import collections
import importlib.metadata
import importlib.util
import json
import sys

import pytest

from support import processes
from support.compare import assert_same, assert_unchanged
from tritonsafe_plugins.mmdet.environment import diagnose

pytestmark = pytest.mark.needs("mmdet")

FUSED = [
    "faster_rcnn",
    "retinanet",
    "reppoints",
    "point_rend",
    "options",
    "hard_input",
    "kinds_of_boxes",
    "gradient",
]
EMPTY = ["multiclass_nms", "fast_nms", "bucketing_coder", "double_head", "sabl_head"]
OTHERS = [
    "symbolic_trace",
    "customised",
    "lazy_labels",
    "points_on_the_cpu",
    "points_on_another_device",
    "point_rend_of_nothing",
]


@pytest.fixture(scope="module")
def runs():
    return processes.stock_and_patched("mmdet.models", *FUSED, *EMPTY, *OTHERS)


def test_every_patch_for_this_version_applies(runs):
    """The rest are for the other major version."""
    is_v3 = importlib.util.find_spec("mmengine") is not None
    states = [p["state"] for p in runs[1]["patches"] if p["target"].startswith("mmdet")]
    assert collections.Counter(states) == {
        "applied": 40 if is_v3 else 22,
        "waiting": 15 if is_v3 else 25,
        "skipped": 3 if is_v3 else 11,
    }


@pytest.mark.parametrize("case", FUSED)
def test_fused_assignment_gives_stocks_bits(runs, case):
    stock, patched = (run[case] for run in runs)
    assert_unchanged(stock, patched)
    assert patched.ran["match_boxes/tiled"]


def test_subclasses_and_custom_calculators_keep_the_stock_code(runs):
    stock, patched = (run["customised"] for run in runs)
    assert_unchanged(stock, patched)
    assert not patched.ran["match_boxes/tiled"]


def test_fx_traces_the_stock_code(runs):
    assert_unchanged(*(run["symbolic_trace"] for run in runs))


def test_verify_passes(runs):
    run = processes.run_scenario("mmdet.models", "kinds_of_boxes", TRITONSAFE_VERIFY=1)
    assert_unchanged(runs[0]["kinds_of_boxes"], run["kinds_of_boxes"])


def test_point_assigner_on_another_device(runs):
    stock, patched = runs
    outcome = patched["points_on_another_device"]
    reported = "indices should be either on cpu or on the same device as the indexed tensor"
    assert reported in stock["points_on_another_device"].error
    assert outcome.error is None, outcome.trace
    assert_same(outcome.value, stock["points_on_the_cpu"].value)
    assert "repaired index at" in patched.log and "point_assigner.py:" in patched.log


@pytest.mark.parametrize("case", EMPTY)
def test_no_rows(runs, case):
    stock, patched = (run[case] for run in runs)
    assert "cannot reshape tensor of 0 elements" in stock.error
    assert patched.error is None, patched.trace
    for_none, for_two = patched.value
    assert for_none == [(0, *shape[1:]) for shape in for_two]


def test_counting_labels_neither_loads_nor_uses_up_any(runs):
    assert [run["lazy_labels"].value for run in runs] == [(0, 3)] * 2


def test_point_rend_on_an_empty_batch(runs):
    stock, patched = (run["point_rend_of_nothing"] for run in runs)
    assert "RoI is a empty tensor" in stock.error or "non-empty list of Tensors" in stock.error
    assert patched.error is None, patched.trace
    assert patched.value[0] == 0
    assert "no points in (0, 80, 196); loss_point is zero" in runs[1].log


@pytest.mark.readme_release
def test_status_says_how_to_get_mmcvs_ops(tmp_path):
    shown = processes.python("-m", "tritonsafe", "status").stdout
    assert f"mmdet {importlib.metadata.version('mmdet')}: protected\n" in shown
    assert "\n  " not in shown  # nothing is said against any framework here
    processes.write(
        tmp_path, {"mmcv/__init__.py": "__version__ = '2.1.0'  # as mmcv-lite: no _ext"}
    )
    quick = {"TRITONSAFE_DISABLE": "detectron2,torchvision"}
    shown = processes.python("-m", "tritonsafe", "status", PYTHONPATH=tmp_path, **quick).stdout
    assert ": not protected\n  It cannot be imported: " in shown
    assert "To do: mmdet needs mmcv's compiled ops, and this mmcv has none" in shown
    assert "-c conda-forge mmcv=2.1 " in shown


@pytest.mark.parametrize(
    ("hidden", "advice"),
    [
        ("mmcv", "mmcv is missing"),
        ("cv2", 'pip install opencv-python-headless "numpy<2"'),
        ("mmengine", "pip install mmengine-lite"),
        ("pkg_resources", 'pip install "setuptools<80"'),
    ],
)
@pytest.mark.readme_release
def test_status_says_what_mmdet_lacks(hidden, advice, monkeypatch):
    monkeypatch.setitem(sys.modules, hidden, None)
    assert advice in diagnose()


@pytest.mark.readme_release
def test_status_says_which_versions_do_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("numpy.__version__", "2.2.6")
    assert diagnose() == 'This torch cannot use NumPy 2: `pip install "numpy<2"`.'
    files = {"__init__.py": "", "_ext.so": "", "version.py": "__version__ = '2.2.0'"}
    processes.write(tmp_path / "mmcv", files)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mmcv", raising=False)
    assert "an mmcv from 2.0.0rc4 and under 2.2.0, not 2.2.0" in diagnose()


def test_the_extra_changes_no_installed_package():
    is_the_fork = importlib.metadata.packages_distributions()["mmdet"][0] != "mmdet"
    extra = "" if is_the_fork else "[mmdet]"
    command = [
        "-m",
        "pip",
        "install",
        "--dry-run",
        "--quiet",
        "--report",
        "-",
        f"{processes.ROOT}{extra}",
    ]
    shown = processes.python(*command).stdout
    installed = {d.metadata["Name"].lower() for d in importlib.metadata.distributions()}
    wanted = {
        item["metadata"]["name"].lower()
        for item in json.loads(shown[shown.index("{") :])["install"]
    }
    assert wanted & installed == {"tritonsafe"}
    assert wanted == {"tritonsafe"}
