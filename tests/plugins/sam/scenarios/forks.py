"""Forks of SAM's encoder, and its GPU branch. Like `forks`, this imports tritonsafe."""

import collections
import tempfile
from unittest import mock

import torch
from segment_anything.utils import amg

import tritonsafe
from plugins.common.scenarios.forks import outcome
from plugins.sam.scenarios import encoding as sam_encoding
from plugins.sam.scenarios.encoding import discs
from support import free_memory, mutation, simulated_gpu
from tritonsafe._dispatch import limits
from tritonsafe._patches.pieces.chunking import limited_scratch
from tritonsafe._reporting import log
from tritonsafe_plugins.sam import patches


def case_mutants():
    """Counts each fork's tier, having checked that it got its own result there and in a rescue."""
    masks = discs(8, 130, 140) ^ (torch.rand(8, 130, 140) < 0.001)
    masks[1, 0, 0], masks[2, 0, 0] = True, False
    counts, folder, room = collections.Counter(), tempfile.mkdtemp(dir="."), masks.numel()

    (encoding,) = (x for x in patches.plugin.patches if x.target.startswith(amg.__name__))

    def patched():
        return outcome(lambda: encoding.replacement(amg.mask_to_rle_pytorch, masks))

    sources = list(mutation.forks(amg.mask_to_rle_pytorch))
    with limited_scratch(room // 2), log.muted():
        for number, source in enumerate(sources):
            with mutation.installed(amg, "mask_to_rle_pytorch", source, folder):
                expected = outcome(lambda: amg.mask_to_rle_pytorch(masks))
                with mock.patch.object(
                    tritonsafe, "encode_masks", wraps=tritonsafe.encode_masks
                ) as ours:
                    assert patched() == expected, source
                with free_memory.only(room):
                    assert patched() == expected, f"in a rescue, {source}"
            tier = "fast" if ours.called else "declined"
            counts[tier if number else f"copy, {tier}"] += 1
    return counts


def _on_a_gpu():
    return simulated_gpu.running(kernels=False, holds_inputs=True)


def case_gpu_costs():
    with _on_a_gpu():
        return sam_encoding.case_costs()


def case_gpu_noise():
    with _on_a_gpu():
        return sam_encoding.case_noise()


def case_gpu_limit():
    """The repairs at and just under the limit of a GPU before torch 2.6, scaled down."""
    masks, found = discs(4, 200, 300), []
    tritonsafe.deactivate()
    expected = amg.mask_to_rle_pytorch(masks)
    tritonsafe.activate()
    searched = masks.numel() - len(masks)
    for limit, has_limit in ((searched + 1, True), (searched, False), (searched, True)):
        scaled = mock.patch.multiple(limits, INT_MAX=limit, GPU_SEARCH_HAS_LIMIT=has_limit)
        with scaled, _on_a_gpu():
            assert amg.mask_to_rle_pytorch(masks.cuda()) == expected
        found.append([x["detail"] for x in tritonsafe.repairs() if "limit" in x["detail"]])
    return found
