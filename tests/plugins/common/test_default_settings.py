"""Each framework as its users get it on a GPU: with mixed precision, and `TRITONSAFE_FAST=auto`.

The GPU is simulated. `yolo train` and an RTMDet config are in test_trials.py.
"""

import json

import pytest

from support import processes
from support.compare import assert_unchanged

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("linux", "dispatch_modes", "match_kernel", "gcc"),
]

#: For each job: its scenario, and the op whose kernel its trials run. The "ordinary" ones and "job"
#: go from files to metrics. Of those, detectron2's and mmdet's are in float32, since the torch that
#: they run on scales gradients only on a real GPU.
MODELS = {
    "detectron2": {
        "faster_rcnn": ("detectron2.models", "match_boxes"),
        "ordinary_detectron2": ("common.whole_mask_rcnn", "match_boxes"),
    },
    "mmdet": {"ordinary_mmdet": ("common.whole_mask_rcnn", "match_boxes")},
    "torchvision": {
        "ordinary_torchvision": ("common.whole_mask_rcnn", "match_boxes"),
        "model": ("torchvision.assigners", "fcos"),
    },
    "super_gradients": {"model": ("super_gradients.assigners", "task_aligned")},
    "yolox": {"model": ("yolox.assigners", "dynamic_k")},
    "transformers": {"job": ("detr.trainer", "block_cost")},
    "rfdetr": {"training": ("detr.of_rfdetr", "block_cost")},
}


ALSO_NEEDS = {"common.whole_mask_rcnn": ["pycocotools"], "detr.trainer": ["timm", "accelerate"]}
JOBS = [
    pytest.param(framework, name, marks=pytest.mark.needs(framework, *ALSO_NEEDS.get(scenario, ())))
    for framework, jobs in MODELS.items()
    for name, (scenario, _) in jobs.items()
]


@pytest.mark.parametrize(("framework", "name"), JOBS)
def test_training_has_trials_on_the_kernels_and_gives_stocks_bits(framework, name):
    scenario, op = MODELS[framework][name]
    variables = {"TEST_GPU": "sm_80", "TEST_AMP": 1, "TRITONSAFE_FAST": "auto"}
    stock, patched = processes.stock_and_patched(scenario, name, **variables)
    assert_unchanged(stock[name], patched[name])
    assert patched[name].ran[f"{op}/triton"] >= 2
    assert {trial["device"] for trial in patched["trials"]} == {"cuda:0"}
    assert not [
        x for x in patched["trials"] if x["outcome"] == "different" or "raised" in x["detail"]
    ]
    assert not [patch for patch in patched["patches"] if patch["state"] == "failed"]


ASSIGNERS = {
    "ultralytics": ["YOLO"],
    "mmdet": ["RTMDet", "YOLOX"],
    "yolox": ["SimOTA"],
    "super_gradients": ["YOLO-NAS"],
    "torchvision": ["FCOS"],
}

SELFTEST = """
    import sys
    from tritonsafe._cli.main import main
    from tritonsafe._cli.selftest import assigners

    assigners._FRAMEWORKS = [{!r}]
    sys.exit(main(["selftest", "--json", "--only", "assigners", "--seconds", "800"]))
"""


def selftest(framework, folder, **variables):
    done = processes.script(folder, SELFTEST.format(framework), check=False, **variables)
    result = json.loads(done.stdout)
    assert result["versions"][framework][0].isdigit() or framework == "yolox"  # here a bare folder
    assert done.returncode == (not result["passed"])
    return {x["subject"]: (x["outcome"], x["detail"]) for x in result["checks"]}


@pytest.mark.parametrize(
    "framework", [pytest.param(x, marks=pytest.mark.needs(x)) for x in ASSIGNERS]
)
def test_selftest_sees_the_fused_assigners_engage(framework, tmp_path):
    expected = {f"{framework} {name}": ("passed", "") for name in ASSIGNERS[framework]}
    assert selftest(framework, tmp_path, TEST_GPU="sm_80", TRITONSAFE_FAST="never") == expected


@pytest.mark.needs("ultralytics")
def test_selftest_says_why_one_does_not_engage(tmp_path):
    """On a torch whose ties are not known."""
    source = """
        import tritonsafe._dispatch.ties as ties
        ties._NEWEST = (2, 0)
        plugin = __import__("tritonsafe").Plugin("later_torch", [])
    """
    processes.install_plugin(tmp_path, "later_torch", source)
    found = selftest("ultralytics", tmp_path, TEST_GPU="sm_80", PYTHONPATH=tmp_path)
    ((outcome, detail),) = found.values()
    assert outcome == "failed" and "not fused, because it is not known how the topk of" in detail
