import math
import os

import pytest

from support import processes
from support.compare import assert_same, assert_unchanged

STAND_IN = processes.TESTS / "plugins" / "monoflex" / "stand_in"


@pytest.fixture(
    scope="module", params=["stand-in", pytest.param("real", marks=pytest.mark.needs("monoflex"))]
)
def runs(request):
    path = STAND_IN if request.param == "stand-in" else os.environ["MONOFLEX_CHECKOUT"]
    return processes.stock_and_patched("monoflex.loss", PYTHONPATH=path)


@pytest.mark.parametrize("case", ["normal", "one_empty_image", "normal_with_fewer_losses"])
def test_normal_batches_keep_their_bits(runs, case):
    assert_unchanged(*(run[case] for run in runs))


@pytest.mark.parametrize(
    ("case", "like", "crash", "zero"),
    [
        ("empty", "normal", "cannot reshape tensor of 0 elements", "dims_loss"),
        ("empty_with_fewer_losses", "normal_with_fewer_losses", "cannot reshape", "dims_loss"),
        ("truncated", "normal", "opened the debugger", "offset_loss"),
        ("degenerate", "normal", "UnboundLocalError", "bbox_loss"),
    ],
)
def test_unusual_batches(runs, case, like, crash, zero):
    stock, patched = runs
    assert crash in stock[case].error
    assert patched[case].error is None, patched[case].trace
    found, usual = patched[case].value, stock[like].value
    assert list(found["losses"]) == found["attached"] == list(usual["losses"])
    assert list(found["log"]) == list(usual["log"])
    assert all(map(math.isfinite, [*found["losses"].values(), *found["log"].values()]))
    assert all(gradient.isfinite().all() for gradient in found["gradients"])
    assert found["losses"][zero] == 0 and found["gradients"][0].any()
    assert sum(count for name, count in patched[case].ran.items() if "repaired" in name) == 1


def test_an_empty_batch_keeps_the_real_heatmap_loss_and_no_other(runs):
    found = runs[1]["empty"].value
    assert_same(found["losses"]["hm_loss"], found["heatmap"])
    assert sum(found["losses"].values()) == found["heatmap"] and not found["gradients"][1].any()


@pytest.mark.needs("second_device")
def test_the_cross_device_index(runs):
    stock, patched = runs
    assert "indices should be either on cpu" in stock["on_another_device"].error
    assert patched["on_another_device"].error is None, patched["on_another_device"].trace
    assert_same(patched["on_another_device"].value, stock["on_the_cpu"].value)


def test_an_unrelated_model_package_is_untouched(tmp_path):
    source = """
        import torch
        class Loss_Computation:
            def prepare_predictions(self, targets_variables, predictions): return predictions[0]
            def __call__(self, predictions, targets): return "mine"
        CODE = [Loss_Computation.__call__.__code__, Loss_Computation.prepare_predictions.__code__]
    """
    processes.write(tmp_path, {"model/head/detector_loss.py": source})
    done = processes.script(
        tmp_path,
        """
        from model.head.detector_loss import CODE, Loss_Computation as Loss
        import tritonsafe
        assert Loss.__call__.__code__ is CODE[0] and Loss.prepare_predictions.__code__ is CODE[1]
        (plugin,) = (p for p in tritonsafe.status()["plugins"] if p["name"] == "monoflex")
        print({patch["state"] for patch in plugin["patches"]})
        """,
    )
    assert (done.stdout, done.stderr) == ("{'skipped'}\n", "")
