"""Temporary memory stays within `TRITONSAFE_SCRATCH_MB`, plus what is linear in the input."""

import pytest

from support import processes

pytestmark = [pytest.mark.slow, pytest.mark.needs("linux")]


def test_peak_memory(tmp_path):
    processes.script(
        tmp_path,
        """
        import torch, tritonsafe
        from support import matching, memory

        SCRATCH = 16 * 2**20
        anchors = matching.grid_anchors(400, 400)
        everywhere = matching.random_boxes(6000, 400, least=300, most=390)  # no tile can be skipped
        strided = torch.zeros(8192, 8192).t()
        strided[::50, ::50] = 1
        mask = strided > 0
        objects = torch.zeros(64, 1024, 1024, dtype=torch.bool)
        objects[:, 9:-9, 9:-9] = True  # every tile meets them all
        calls = {
            "mask_iou": lambda: tritonsafe.mask_iou(objects, objects[:20]),
            "encode_masks": lambda: tritonsafe.encode_masks(objects),
            "tiled": lambda: tritonsafe.match_boxes(everywhere, anchors, low_quality="ties"),
            "dense": lambda: tritonsafe.match_boxes(everywhere.double(), anchors, rules="mmdet", low_quality="ties"),
            "nonzero": lambda: tritonsafe.nonzero(strided),
            "masked_select": lambda: tritonsafe.masked_select(strided, mask),
        }
        for name, call in calls.items():
            call()
            with memory.peak() as used:
                call()
            assert used.bytes < SCRATCH + 2 * 2**20, (name, used.bytes)

        clustered = torch.zeros(32, 1024, 1024, dtype=torch.bool)
        clustered[:8] = True  # most blocks are empty, and yet there are many hits
        values = torch.rand(clustered.shape)
        for op, args in (("nonzero", [clustered]), ("masked_select", [values, clustered])):
            with memory.peak() as used:
                result = getattr(tritonsafe, op)(*args)
            assert used.bytes - result.numel() * result.element_size() < SCRATCH + 2 * 2**20, (op, used.bytes)
            assert torch.equal(result, getattr(torch, op)(*args))
            assert {c["name"]: c["calls"] for c in tritonsafe.status()["ops"][op]}["sparse"]
            del result
        """,
        TRITONSAFE_SCRATCH_MB=16,
        MALLOC_MMAP_THRESHOLD_=65536,  # so that what is resident is what is in use
    )
