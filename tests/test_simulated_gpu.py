"""The simulated GPU refuses what a real one would, or the tests that run on it would prove little."""

import copy

import pytest
import torch

from support import processes, simulated_gpu


@pytest.mark.parametrize(
    "mixed",
    [
        lambda gpu, host: gpu + host,
        lambda gpu, host: torch.where(gpu > 0, gpu, host),
        lambda gpu, host: torch.stack([gpu[0], host[0]]),
        lambda gpu, host: host[gpu > 0],
        lambda gpu, host: gpu.index_put_([gpu.long()], host),
        lambda gpu, host: gpu * gpu.to("cuda:1"),
        lambda gpu, host: (gpu.view(3, 1) * 2).numpy(),
        lambda gpu, host: torch.nn.Linear(3, 1)(gpu),
        lambda gpu, host: copy.deepcopy(gpu) + gpu.cpu(),
    ],
)
def test_what_a_gpu_refuses(mixed, gpus):
    with pytest.raises((RuntimeError, TypeError), match=r"same device|cuda:0 device type"):
        mixed(torch.ones(3, device="cuda"), torch.ones(3))


def test_what_a_gpu_allows_and_where_the_result_is(gpus):
    gpu, host = torch.ones(3, device="cuda:1", requires_grad=True), torch.ones(3)
    (gpu * host[0])[host.long()].sum().backward()
    with torch.inference_mode():
        results = gpu.grad, gpu.new_tensor([1]), gpu.half(), host.to(gpu), torch.zeros_like(gpu)
    assert {str(x.device) for x in results} == {"cuda:1"}
    assert not host.copy_(gpu).is_cuda and not torch.arange(3).is_cuda


@pytest.mark.needs("dispatch_modes")
def test_only_the_tests_own_tensors_are_put_on_it():
    with simulated_gpu.attached(holds_inputs=True):
        assert torch.zeros(3).is_cuda and not torch.nn.Linear(3, 1).weight.is_cuda


@pytest.mark.needs("dispatch_modes")
def test_autocast(tmp_path):
    """In a fresh process, as the frameworks' tests of mixed precision are."""
    source = """
        import torch
        from support import simulated_gpu
        with simulated_gpu.running(kernels=False), torch.autocast("cuda"):
            x = torch.ones(3, 3, device="cuda")
            print((x @ x).dtype, (x @ x).exp().dtype, (x.cpu() @ x.cpu()).dtype)
    """
    done = processes.script(tmp_path, source)
    assert done.stdout == "torch.float16 torch.float32 torch.float32\n"
