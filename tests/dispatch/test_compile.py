"""The memory-saving ops under `torch.compile`, where they are custom ops."""

import pytest
import torch

import tritonsafe
from support import features, matching, processes, strategies
from support.compare import assert_same, assert_same_gradients

pytestmark = pytest.mark.needs("dynamo")
custom_ops = pytest.mark.needs("custom_ops")

ANCHORS = matching.grid_anchors(96, 96)
BOXES = matching.awkward_boxes(120, 96, ANCHORS)
RPN = {"thresholds": (0.3, 0.7), "labels": (0, -1, 1), "low_quality": "ties"}
MASK = strategies.filled([600, 500], torch.bool, 0, 1e-3)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    tritonsafe.match_boxes, tritonsafe.nonzero  # noqa: B018 (loading an op registers it)
    torch._dynamo.reset()


def calls(op):
    return sum(candidate["calls"] for candidate in tritonsafe.status()["ops"][op])


def match_arguments(boxes, anchors=ANCHORS, rules="detectron2", low_quality="ties", ignore=None):
    return boxes, anchors, None, rules, [0.3, 0.7], [0, -1, 1], low_quality, 0.0, ignore, "union"


@custom_ops
@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("match_boxes", match_arguments(BOXES)),
        ("match_boxes", match_arguments(BOXES[:3], ANCHORS, "mmdet", "first", ANCHORS[:, 0] < 9)),
        ("match_boxes", match_arguments(BOXES.double(), ANCHORS.half(), "torchvision", None)),
        ("match_boxes", match_arguments(BOXES.long(), ANCHORS.long(), "torchvision")),
        ("match_boxes", match_arguments(BOXES[:0])),
        ("nonzero", (MASK, None)),
        ("nonzero", (MASK[:9, :99].t().float(), "torch")),
        ("masked_select", (torch.rand(600, 500, requires_grad=True), MASK, None)),
        ("masked_select", (torch.arange(500).expand(600, 500), MASK, None)),
    ],
)
def test_opcheck(op, arguments):
    torch.library.opcheck(getattr(torch.ops.tritonsafe, op).default, arguments)


@custom_ops
def test_one_graph_serves_every_number_of_boxes():
    match = torch.compile(
        lambda boxes, anchors: tuple(tritonsafe.match_boxes(boxes, anchors, **RPN)),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    for number, count in enumerate((5, 17, 123)):
        before = calls("match_boxes")
        with torch._dynamo.config.patch(error_on_recompile=number > 0):
            found = match(BOXES[:count].clone(), ANCHORS[number:].clone())
        assert_same(found, matching.expected(BOXES[:count], ANCHORS[number:], "detectron2", **RPN))
        assert calls("match_boxes") == before + 1


@custom_ops
@pytest.mark.parametrize("fullgraph", [False, True])
def test_searches_keep_their_own_dispatch_and_gradient(fullgraph):
    def search(x):
        hits = tritonsafe.nonzero(MASK, as_tuple=True)
        return tritonsafe.masked_select(x, MASK), hits

    x, before = torch.rand(600, 500), (calls("nonzero"), calls("masked_select"))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=fullgraph):
        compiled = torch.compile(search, backend="aot_eager", fullgraph=fullgraph)
        assert_same(compiled(x), (x[MASK], MASK.nonzero(as_tuple=True)))
        assert (calls("nonzero"), calls("masked_select")) == (before[0] + 1, before[1] + 1)
        assert_same_gradients(lambda x: compiled(x)[0], lambda x: x[MASK], x)


@custom_ops
def test_the_overlaps_have_their_gradient():
    def iou(boxes):
        return tritonsafe.match_boxes(boxes, ANCHORS, rules="mmdet", **RPN).iou

    assert_same_gradients(torch.compile(iou, backend="eager", fullgraph=True), iou, BOXES[:9])


def test_a_custom_iou_breaks_the_graph_or_says_that_it_cannot(configure, capsys):
    configure(scratch_mb=1)

    def match(boxes):
        return tritonsafe.match_boxes(boxes, ANCHORS, iou=lambda a, b: a[:, :1] / b[:, 2]).box

    expected, before = match(BOXES), calls("match_boxes")
    assert_same(torch.compile(match, backend="eager")(BOXES), expected)
    assert calls("match_boxes") == before + 1 and "not protected" not in capsys.readouterr().err
    if features.has("custom_ops"):
        torch._dynamo.reset()
        assert_same(torch.compile(match, backend="eager", fullgraph=True)(BOXES), expected)
        assert "match_boxes is not protected here" in capsys.readouterr().err


@custom_ops
@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_holds_only_torchs_ops(strict):
    class Model(torch.nn.Module):
        def forward(self, boxes, anchors):
            return tritonsafe.match_boxes(boxes, anchors, **RPN).label

    program = torch.export.export(Model(), (BOXES, ANCHORS), strict=strict)
    assert not any("tritonsafe" in str(node.target) for node in program.graph.nodes)
    assert_same(program.module()(BOXES + 1, ANCHORS), Model()(BOXES + 1, ANCHORS))


@custom_ops
@pytest.mark.slow
@pytest.mark.needs("linux")
def test_inductor_keeps_the_bits_and_the_memory(tmp_path):
    """In a fresh process, where the op is first loaded while torch is tracing."""
    done = processes.script(
        tmp_path,
        """
        import torch, tritonsafe
        from support import matching, memory
        from support.compare import assert_same

        def match(boxes, anchors):
            return tuple(tritonsafe.match_boxes(boxes * 2, anchors, low_quality="ties"))

        anchors = matching.grid_anchors(800, 1344, (4, 8, 16, 32, 64))
        compiled = torch.compile(match, fullgraph=True, dynamic=True)
        compiled(matching.random_boxes(7, 400), anchors)
        for count in (300, 8000):
            boxes = matching.random_boxes(count, 400)
            with memory.peak() as used:
                found = compiled(boxes, anchors)
            assert used.bytes < 300 * 10**6, used.bytes
            assert_same(found, match(boxes, anchors))
        """,
    )
    assert done.stderr.count("8,000 boxes x 268,569 anchors in compiled code") == 1
