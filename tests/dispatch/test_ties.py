"""A kernel may break ties only where torch's rule is known, and the device is seen to follow it."""

from unittest import mock

import pytest
import torch

from support import cuda_semantics, simulated_gpu
from tritonsafe._dispatch import ties

pytestmark = pytest.mark.needs("dispatch_modes")


def problem(k, version="2.10.0+cu128", hip=None):
    version = mock.patch.object(torch, "__version__", type(torch.__version__)(version))
    with simulated_gpu.attached(), version, mock.patch.object(torch.version, "hip", hip):
        return ties.unknown_rule.__wrapped__(k) or ties.wrong_rule(simulated_gpu.DEVICE, k)


def test_only_some_ks():
    assert [k for k in (0, 1, 10, 13, 16, 20, 32, 63, 64) if not problem(k)] == [1, 10, 13, 20, 63]


def test_only_the_releases_whose_source_was_read():
    versions = "1.13.1", "2.0.1", "2.1.0", "2.16.0a0+git1", "2.17.0", "3.0.0"
    assert [x for x in versions if not problem(10, version=x)] == ["2.1.0", "2.16.0a0+git1"]
    assert "the topk of torch 2.17.0" in problem(10, version="2.17.0")


def test_only_nvidias_gpus():
    assert "AMD" in problem(10, hip="6.2")


def test_a_device_that_breaks_ties_in_another_way_fails_the_probe():
    with mock.patch.object(cuda_semantics, "_top_k", torch.ops.aten.topk.default):
        assert problem(10) == "torch.topk does not take the lowest of tied indices on cuda:0"
