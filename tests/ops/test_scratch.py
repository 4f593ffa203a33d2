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
        calls = {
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
        """,
        TRITONSAFE_SCRATCH_MB=16,
        MALLOC_MMAP_THRESHOLD_=65536,  # so that what is resident is what is in use
    )
