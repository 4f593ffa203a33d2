"""Direct calls under tracing, `torch.compile` and `torch.func`."""

import pytest
import torch

import tritonsafe as ts
from support import matching
from support.compare import assert_same

ROWS = torch.tensor([2, 0])
ANCHORS = matching.grid_anchors(32, 32)

STATIC = {
    "reshape": lambda x, b: ts.reshape(x.t(), (-1,), backend=b),
    "view": lambda x, b: (
        ts.view(x[:0], (0, -1), if_empty=4, backend=b) if not torch.jit.is_tracing() else x[:0]
    ),
    "index": lambda x, b: ts.index(x, (ROWS.to(x.device), slice(1, 3)), backend=b),
    "index_put_": lambda x, b: ts.index_put_(x.clone(), ROWS.to(x.device), x[1], backend=b),
    "gather": lambda x, b: ts.gather(x, 0, ROWS[None], backend=b),
    "index_select": lambda x, b: ts.index_select(x, 1, ROWS, backend=b),
    "stack": lambda x, b: tuple(ts.stack([x, x[:2, :3]], padding_value=-1, backend=b)),
    "stack, rounded up": lambda x, b: ts.stack([x, x[:2]], size_divisibility=3, backend=b).data,
    "pack": lambda x, b: tuple(ts.pack([x, x[:2]], backend=b)),
    "match_boxes": lambda x, b: tuple(
        ts.match_boxes(x, ANCHORS.to(x.device), low_quality="ties", backend=b)
    ),
}
DYNAMIC = {
    "nonzero": lambda x, b: ts.nonzero(x > 20, backend=b),
    "masked_select": lambda x, b: ts.masked_select(x, x > 20, backend=b),
}
EVERY = {**STATIC, **DYNAMIC}


def inputs(device):
    return [matching.random_boxes(5, 32, seed).to(device) for seed in (0, 1)]


@pytest.mark.needs("torchscript")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("op", EVERY)
def test_a_trace_holds_real_ops_and_no_launch(op, backend, device):
    first, second = inputs(device)
    traced = torch.jit.trace(lambda x: EVERY[op](x, backend), first, check_trace=False)
    assert_same(traced(second), EVERY[op](second, "torch"))


@pytest.mark.needs("dynamo")
@pytest.mark.parametrize("op", EVERY)
def test_compile_needs_no_graph_break_that_torch_does_not(op, device):
    from support.features import TORCH

    x, _ = inputs(device)
    expected = EVERY[op](x, None)
    torch._dynamo.reset()
    whole = op in STATIC and (TORCH >= (2, 10) or not op.startswith(("stack", "pack", "match")))
    assert_same(torch.compile(EVERY[op], backend="aot_eager", fullgraph=whole)(x, None), expected)


@pytest.mark.needs("dynamo")
def test_vmap_takes_the_torch_path():
    x = torch.arange(24.0).view(2, 3, 4)
    ts.register(
        "gather",
        lambda *args: pytest.fail("it was given a wrapped tensor"),
        name="raw",
        backend="torch",
    )
    assert_same(
        torch.vmap(lambda row: ts.gather(row, 0, ROWS[None]))(x), x.gather(1, ROWS.expand(2, 1, 2))
    )


@pytest.mark.needs("dynamo", "torchscript")
def test_torchscript_takes_the_ops_that_torch_has():
    def chain(x, rows):
        x = ts.index_select(ts.gather(x, 0, ts.view(rows, [1, 2])), 1, rows % 2)
        return ts.nonzero(ts.masked_select(ts.reshape(x, [2]), rows >= 0))

    assert_same(torch.jit.script(chain)(ANCHORS, ROWS), chain(ANCHORS, ROWS))
