import pytest
import torch

from support import features, gpu_costs, matching, processes, simulated_gpu
from support.compare import assert_same, assert_unchanged

pytestmark = pytest.mark.needs("torchvision")

RPN = "RegionProposalNetwork.assign_targets_to_anchors"
ROI = "RoIHeads.assign_targets_to_proposals"
FUSED = {
    "faster_rcnn": [RPN, ROI],
    "mask_rcnn": [RPN, ROI],
    "keypoint_rcnn": [RPN, ROI],
    "retinanet": ["RetinaNet.compute_loss"],
    "ssd": ["SSD.forward"],
    "hard_input": [RPN],
    "dtypes": [RPN],
    "labelled_tensors": [RPN],
}
LEFT_TO_STOCK = ["failing_matcher", "copy_with_another_comparison", "subclassed_matcher"]
LEFT_TO_STOCK += ["ready_matrix"]
LEFT_TO_STOCK += ["script", "trace"] * features.has("torchscript")


@pytest.fixture(scope="module")
def runs():
    return processes.stock_and_patched("torchvision.models", *FUSED, *LEFT_TO_STOCK)


def test_every_patch_applies(runs):
    own = [p for p in runs[1]["patches"] if p["target"].startswith("torchvision")]
    absent = [p["target"] for p in own if p["state"] != "applied"]
    fcos = [f"torchvision.models.detection.fcos:FCOS.{x}" for x in ("compute_loss", "forward")]
    assert absent == fcos * (features.TORCH < (1, 11))


@pytest.mark.parametrize("case", FUSED)
def test_fused_matching_gives_stocks_bits(runs, case):
    stock, patched = (run[case] for run in runs)
    assert_unchanged(stock, patched)
    assert all(patched.ran[name] for name in [*FUSED[case], "match_boxes/tiled"])
    assert not stock.ran


@pytest.mark.parametrize("case", LEFT_TO_STOCK)
def test_what_must_run_the_stock_code(runs, case):
    stock, patched = (run[case] for run in runs)
    assert_unchanged(stock, patched)
    assert not patched.ran.starting_with("match_boxes")


def test_status_says_why_a_subclass_was_left_alone(runs):
    (patch,) = (patch for patch in runs[1]["patches"] if patch["target"].endswith(RPN))
    assert "Strict.set_low_quality_matches_ (fingerprint" in patch["detail"]
    assert runs[1].log.count("the stock code runs while it fits") == 3


@pytest.mark.slow
@pytest.mark.needs("linux")
def test_a_fork_with_another_comparison_keeps_its_labels_and_is_still_rescued():
    cases = "crowded", "fork", "fork_short_of_memory"
    stock, patched = processes.stock_and_patched("torchvision.models", *cases)
    assert stock["fork"].value != stock["crowded"].value
    assert_unchanged(stock["fork"], patched["fork"])
    assert "allocate" in stock["fork_short_of_memory"].error
    rescued = patched["fork_short_of_memory"]
    assert rescued.value == stock["fork"].value, rescued.trace
    assert "more than is free; ran the stock code in pieces" in patched.log


def test_verify_passes_and_a_backend_that_cannot_run_gives_way(runs):
    settings = {"TRITONSAFE_VERIFY": 1, "TRITONSAFE_BACKEND": "triton"}
    run = processes.run_scenario("torchvision.models", "hard_input", **settings)
    assert_unchanged(runs[0]["hard_input"], run["hard_input"])
    assert run.log.count("match_boxes cannot run on the triton backend") == 1


@pytest.mark.needs("dispatch_modes")
def test_on_a_gpu_a_ready_matrix_goes_in_the_largest_pieces_that_fit(monkeypatch):
    """The limit is scaled down from 2^30 elements."""
    from torchvision.models.detection._utils import Matcher

    from tritonsafe._dispatch import limits
    from tritonsafe._patches.pieces.chunking import limited_scratch
    from tritonsafe_plugins.common.matching import _BYTES_PER_HIT

    anchors = matching.grid_anchors(64, 64)
    matrix = matching.matrix(matching.random_boxes(30, 64), anchors, "torchvision")
    expected = Matcher(0.7, 0.3, True)(matrix)
    monkeypatch.setattr(limits, "LARGE_MASK", 10 * len(anchors))
    two_rows = 2 * len(anchors) * _BYTES_PER_HIT
    everything = matrix.argmax(0)
    for room, pieces in ((None, 3), (9 * len(anchors), 15)):
        found = torch.where(matrix.amax(0) >= 0.7, everything, -1 - (matrix.amax(0) >= 0.3).long())
        with simulated_gpu.running(kernels=False):
            found, *others = (x.cuda() for x in (found, everything, matrix))
            with gpu_costs.counting(largest=room) as counts, limited_scratch(two_rows):
                Matcher(0.7, 0.3, True).set_low_quality_matches_(found, *others)
        assert_same(found, expected)
        assert counts.syncs == pieces


@pytest.mark.needs("onnx")
def test_onnx_export():
    assert_unchanged(
        *(run["onnx"] for run in processes.stock_and_patched("torchvision.models", "onnx"))
    )


@pytest.mark.slow
@pytest.mark.needs("dynamo")
def test_torch_compile():
    cases = ["compile", "compile_whole_graph", "compiled_subclass"]
    stock, patched = processes.stock_and_patched("torchvision.models", *cases)
    for case in cases:
        assert_unchanged(stock[case], patched[case])
    assert patched["compile"].ran["match_boxes/tiled"] and not patched["compiled_subclass"].ran
    assert "is not protected" in patched.log
    is_protected = bool(patched["compile_whole_graph"].ran.starting_with("match_boxes"))
    assert is_protected == features.has("custom_ops")
    assert is_protected or f"{RPN} is not protected here" in patched.log


@pytest.mark.slow
@pytest.mark.needs("custom_ops", "linux")
def test_one_dynamic_graph_under_inductor_has_stocks_bits_and_no_matrix():
    stock = processes.run_scenario("torchvision.models", "uncompiled", TRITONSAFE_DISABLE=1)
    patched = processes.run_scenario("torchvision.models", "compiled_whole")["compiled_whole"]
    assert patched.error is None, patched.trace
    assert_same(patched.value[0], stock["uncompiled"].value[0])
    assert patched.value[1] < 300 * 10**6 and patched.ran["match_boxes/tiled"] == 3
