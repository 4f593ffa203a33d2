"""A kernel may break ties only where torch's rule is known, and the device is seen to follow it."""

import contextlib
from unittest import mock

import pytest
import torch

from support import cuda_semantics, pretend_gpu
from tritonsafe._dispatch import ties

pytestmark = pytest.mark.needs("dispatch_modes")


def known(k, device=pretend_gpu.DEVICE, version="2.10.0+cu128", hip=None, has_cudas_ties=True):
    with contextlib.ExitStack() as stack:
        stack.callback(ties._holds_on.cache_clear)
        ties._holds_on.cache_clear()
        if has_cudas_ties:
            stack.enter_context(cuda_semantics.as_on_cuda())
        stack.enter_context(
            mock.patch.object(torch, "__version__", type(torch.__version__)(version))
        )
        stack.enter_context(mock.patch.object(torch.version, "hip", hip))
        return ties.are_lowest_first(device, k)


def test_only_some_ks():
    assert [k for k in (0, 1, 10, 13, 16, 20, 32, 63, 64) if known(k)] == [1, 10, 13, 20, 63]


def test_only_the_releases_whose_source_was_read():
    versions = "1.13.1", "2.0.1", "2.1.0", "2.16.0a0+git1", "2.17.0", "3.0.0"
    assert [x for x in versions if known(10, version=x)] == ["2.1.0", "2.16.0a0+git1"]


def test_only_nvidias_gpus():
    assert not known(10, hip="6.2") and not known(10, torch.device("cpu"))


def test_a_device_that_breaks_ties_in_another_way_fails_the_probe():
    assert not known(10, has_cudas_ties=False)
