"""A GPU for machines that have none. Its tensors are kept apart from the host's, as a real one's are.

The values are in ordinary CPU tensors, and `memory.py` records which storages are on a GPU. To
Python those are on `cuda:N`. Mixing them with the host's, or giving them to NumPy, raises as torch
would (`functions.py`). Their ops have CUDA's ties and sums, and a generator of their own (`ops.py`).
`runtime.py` stands in for `torch.cuda`, and kernels run as PTX.

It shows nothing of time, streams or graphs. Only the thread that enters it sees it, and torch's C++
code does not, so `torch.compile`, TorchScript and NCCL cannot run on it. It needs torch 2.1.
"""

import atexit
import contextlib
from unittest import mock

import torch

DEVICE = torch.device("cuda", 0)

#: The `runtime.Machine` of this process, once `start` has been called.
started = None


def start(name):
    """For the rest of the process. `name` is `TEST_GPU`: one such as "sm_90", or "no kernels"."""
    global started
    options = {"kernels": False} if name == "no kernels" else {"gpu": name}
    until_exit = contextlib.ExitStack()
    atexit.register(until_exit.close)
    started = until_exit.enter_context(running(**options, holds_inputs=True))


@contextlib.contextmanager
def attached(gpu="sm_90", count=1, holds_inputs=False):
    """Within this, torch finds `count` GPUs, of which Triton knows nothing. Yields their `Machine`.

    With `holds_inputs`, the tensors that the tests' own files make with no `device` are on the GPU.
    Those that tritonsafe or a framework makes so stay on the host.
    """
    from support.simulated_gpu import functions, ops, runtime
    from tritonsafe._dispatch import availability, modes, ties
    from tritonsafe._nan import hooks as nan

    machine = runtime.Machine(gpu, count, holds_inputs)
    dispatch_modes = modes._dispatch_modes
    with contextlib.ExitStack() as stack:
        for context in (
            *runtime.patches(machine),
            *functions.patches(machine),
            # tritonsafe leaves its fast paths under a dispatch mode, so it must not count this one.
            mock.patch.object(modes, "_dispatch_modes", lambda: max(0, dispatch_modes() - 1)),
            mock.patch.object(modes, "_is_stream_capturing", lambda: False),
            mock.patch.object(availability, "is_interpreted", lambda: False),
            mock.patch.dict(availability.compiler_crashes),
            # A mode is off within its own call of `backward`, which is where these run.
            *(
                mock.patch.object(nan, name, _within(functions.Functions(machine), vars(nan)[name]))
                for name in ("before_backward", "after_backward")
            ),
            ops.Ops(machine),
            functions.Functions(machine),
        ):
            stack.enter_context(context)
        stack.callback(availability._gpu_problem.cache_clear)
        stack.callback(ties.wrong_rule.cache_clear)
        yield machine


def _within(mode, function):
    def call(*args):
        with mode:
            return function(*args)

    return call


@contextlib.contextmanager
def running(gpu="sm_90", kernels=True, **options):
    """`attached`, and Triton compiles for it. Without `kernels`, Triton seems not to be installed."""
    from tritonsafe._dispatch import availability

    with attached(gpu, **options) as machine:
        if kernels:
            with _running_ptx(machine, gpu) as machine.ptx:
                yield machine
        else:
            with mock.patch.object(availability, "import_problem", lambda oldest: "no Triton"):
                yield machine


def _running_ptx(machine, gpu):
    from support import ptx

    def check(kernel, args):
        """As Triton's launcher does. A pointer to another GPU would be an illegal access."""
        for number, x in enumerate(args):
            is_read = isinstance(x, torch.Tensor) and x.numel() and not machine.memory.is_pinned(x)
            if is_read and machine.memory.place_of(x) != machine.current:
                raise ptx.KernelFault(
                    f"argument {number} of {kernel.name} is on {x.device}, and the launch is on "
                    f"cuda:{machine.current}"
                )

    return ptx.simulating(gpu, check_arguments=check)
