"""No boxes for ultralytics' SAM, and fewer anchors than a head keeps."""

import pytest

from support import memory, processes


@pytest.mark.needs("ultralytics", "linux")
@pytest.mark.slow
def test_sam():
    stock, patched = processes.stock_and_patched(
        "ultralytics.empty", "sam", "sam2", "sam_on_a_large_image", **memory.STRICT
    )
    for case in ("sam", "sam2"):
        *errors, one = stock[case].value
        assert errors == ["error"] * 3
        assert patched[case].value == [0, 0, 0, one] and patched[case].ran["repaired view"] == 3
    large = patched["sam_on_a_large_image"]
    failure, expected = stock["sam_on_a_large_image"].value
    assert failure == "out of memory" and large.value == [expected] * 2
    assert large.ran["repaired upsample_masks"] == 1


@pytest.mark.needs("ultralytics")
def test_a_thin_image():
    """ultralytics has since mended both heads."""
    from ultralytics import __version__

    release = [int(x) for x in __version__.split(".")]
    stock, patched = processes.stock_and_patched("ultralytics.empty", "yolov10", "rtdetr")
    for case, mended in (("yolov10", [8, 2, 85]), ("rtdetr", [8, 4, 146])):
        assert patched[case].value == (1, 210), patched[case].trace
        assert ("k out of range" in (stock[case].error or "")) == (release < mended)
        assert patched[case].ran["repaired topk"] == (release < mended)


@pytest.mark.needs("doclayout_yolo")
def test_doclayout_keeps_all_of_a_thin_image():
    stock, patched = (
        x["doclayout"] for x in processes.stock_and_patched("ultralytics.empty", "doclayout")
    )
    assert "k out of range" in stock.error
    assert patched.value is True and patched.ran["repaired topk"] == 1
