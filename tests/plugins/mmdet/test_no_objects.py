"""Batches with no objects. docs/codebases.md lists the failures that the sweeps expect."""

import importlib.util

import pytest

from plugins.common import no_objects
from plugins.mmdet.scenarios import configs
from support import processes, releases

pytestmark = [
    pytest.mark.needs("mmdet"),
    pytest.mark.skipif(
        releases.installed("mmdet")[:1] == (2,), reason="these are mmdet 3's configs"
    ),
]

IS_ONEDL = releases.installed("mmdet") >= (3, 4)

#: The sweep's configs are shared among this many processes, to stay within each one's time limit.
PARTS = 4


@pytest.fixture(scope="module")
def runs():
    cases = "carafe", "sabl", "cascade_sabl", "ssd", "htc", "scnet", "dynamic"
    return processes.stock_and_patched("mmdet.no_objects", *cases)


def test_carafes_mask_head(runs):
    error = "cannot reshape tensor of 0 elements"
    losses = no_objects.assert_mended(runs, "carafe", ["none"], error, {"reshape": 1})["none"][
        "losses"
    ]
    assert losses["loss_mask"] == 0 < losses["loss_cls"]


@pytest.mark.parametrize(("case", "heads"), [("sabl", 1), ("cascade_sabl", 3)])
def test_sabl_with_no_proposals(runs, case, heads):
    error = "no attribute 'predict_box_type'"
    found = no_objects.assert_mended(runs, case, ["no proposals"], error, {"attribute": heads})
    assert found["no proposals"] == [{"bboxes": 0, "labels": 0, "scores": 0}] * 2


@pytest.mark.parametrize(
    ("case", "error", "repairs"),
    [
        ("htc", "'NoneType' object is not subscriptable", {"refine_bboxes": 3}),
        ("scnet", "'NoneType' object is not subscriptable", {"refine_bboxes": 2}),
        ("dynamic", "index -1 is out of bounds", {"topk": 2}),
    ],
)
def test_with_no_proposals_the_regions_have_no_loss(runs, case, error, repairs):
    found = no_objects.assert_mended(runs, case, ["nothing proposed"], error, repairs)
    positive = {name for name, loss in found["nothing proposed"]["losses"].items() if loss}
    assert positive - {"loss_glbctx"} == {"loss_rpn_cls"}


def test_ssd_can_be_evaluated(runs):
    batches = list(runs[0]["ssd"].value)
    error = "no attribute 'loss_cls'"
    found = no_objects.assert_mended(runs, "ssd", batches, error, {"attribute": 1})
    assert [image["bboxes"] for image in found["detections"]] == [12, 12]
    assert [image["bboxes"] for image in found["no detections"]] == [0, 0]


@pytest.mark.extra
@pytest.mark.parametrize("part", range(PARTS))
def test_every_family(part):
    names = configs.PLAIN[part::PARTS]
    failed = no_objects.sweep("mmdet.no_objects", *names)
    assert list(failed) == [x for x in names if IS_ONEDL and x.startswith("nas_fcos")]
    assert all("batch_norm eps" in batches["objects"] for batches in failed.values())


@pytest.mark.extra
@pytest.mark.parametrize("package", configs.NEEDING)
def test_families_that_need_another_package(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    if package == "transformers" and releases.installed(package) >= (5,):
        pytest.skip("mmdet needs transformers 4")
    failed = no_objects.sweep("mmdet.no_objects", *configs.NEEDING[package])
    assert list(failed) == [x for x in configs.NEEDING[package] if IS_ONEDL and "grounding" in x]
    assert all("objects" in batches for batches in failed.values())
