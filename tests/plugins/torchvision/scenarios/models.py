import inspect
import io
import textwrap

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import _utils, anchor_utils, rpn
from torchvision.ops import MultiScaleRoIAlign, box_iou

from plugins.common.scenarios import on_a_gpu
from plugins.common.scenarios.helpers import attempt, boxes_of, digest, hard_scenes, train
from support import matching, memory, mutation

SIDE = 128


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU())
    layers.out_channels = 8
    return layers


def options():
    generator = anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    return generator, {"min_size": SIDE, "max_size": SIDE}


def rcnn(kind, **extra):
    generator, sizes = options()
    pool = MultiScaleRoIAlign(["0"], 2, 2)
    few = {"box_batch_size_per_image": 16, "rpn_nms_thresh": 0.99}
    return kind(
        backbone(), 3, rpn_anchor_generator=generator, box_roi_pool=pool, **sizes, **few, **extra
    )


def trained(model, most=105):
    def losses(step):
        targets = []
        for count in (most, (3, 0, 120)[step]):
            boxes = boxes_of(count, SIDE, step)
            points = torch.cat([boxes[:, None, :2] + 2, torch.ones(count, 1, 1)], 2)
            masks = torch.ones(count, SIDE, SIDE, dtype=torch.uint8)
            labels = torch.arange(count) % 2 + 1
            targets.append({"boxes": boxes, "labels": labels, "masks": masks, "keypoints": points})
        return model([torch.rand(3, SIDE, SIDE) for _ in targets], targets)

    return train(model, losses)


def case_faster_rcnn():
    return trained(rcnn(detection.FasterRCNN))


def case_crowded_batch():
    return trained(rcnn(detection.FasterRCNN), most=1000)


def case_mask_rcnn():
    return trained(rcnn(detection.MaskRCNN, mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2)))


def case_keypoint_rcnn():
    pool = MultiScaleRoIAlign(["0"], 2, 2)
    return trained(rcnn(detection.KeypointRCNN, keypoint_roi_pool=pool, num_keypoints=1))


def retinanet():
    generator, sizes = options()
    return detection.RetinaNet(backbone(), 3, anchor_generator=generator, **sizes)


def case_retinanet():
    return trained(retinanet())


def case_ssd():
    layers = backbone()
    layers.out_channels = [8]
    return trained(
        detection.ssd.SSD(layers, anchor_utils.DefaultBoxGenerator([[2]]), (SIDE, SIDE), 3)
    )


def assign(boxes, anchors, matcher=None):
    return rpn_labels(matcher)(boxes, anchors)


def rpn_labels(matcher=None):
    network = rpn.RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, {}, {}, 0.7)
    network.proposal_matcher = matcher or network.proposal_matcher
    return lambda boxes, anchors: network.assign_targets_to_anchors([anchors], [{"boxes": boxes}])


globals().update(on_a_gpu.cases(rpn_labels))


def case_compiled_whole():
    return on_a_gpu.compiled(rpn_labels(), fullgraph=True, dynamic=True)


def case_compiled_subclass():
    class Shy(_utils.Matcher):
        def __call__(self, matrix):
            return _utils.Matcher.__call__(self, matrix * 0.5)

    assign = torch.compile(rpn_labels(Shy(0.3, 0.2)), backend="eager", fullgraph=True)
    return assign(*hard_scenes()["plain"])


def case_hard_input():
    matchers = [None, _utils.Matcher(0.5, 0.5), _utils.SSDMatcher(0.5)]
    return {name: [assign(*scene, m) for m in matchers] for name, scene in hard_scenes().items()}


def case_dtypes():
    boxes, anchors = hard_scenes()["plain"]
    kinds = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    results = [attempt(assign, boxes.to(a), anchors.to(b)) for a in kinds for b in kinds]
    large = [(x * 300 + 1).long() for x in (boxes, anchors)]  # areas that float32 would round
    results += [assign(*large), assign(large[0], large[1].float())]
    with torch.autocast("cpu"):
        return [results, assign(boxes, anchors)]


def case_labelled_tensors():
    """torchvision's transforms give these, from 0.16."""
    boxes, anchors = hard_scenes()["plain"]
    try:
        from torchvision.tv_tensors import BoundingBoxes
    except ImportError:
        return assign(boxes, nn.Parameter(anchors))
    return assign(BoundingBoxes(boxes, format="XYXY", canvas_size=(256, 256)), anchors)


def case_subclassed_matcher():
    class Strict(_utils.Matcher):
        def set_low_quality_matches_(self, matches, all_matches, matrix):
            matches[:100] = 1

    return assign(*hard_scenes()["plain"], Strict(0.7, 0.3, True))


def case_copy_with_another_comparison():
    """A copy of torchvision's matcher that has `<=` at its lower threshold."""
    source = textwrap.dedent(inspect.getsource(_utils.Matcher.__call__))
    source = source.replace("< self.low", "<= self.low").replace(">= self.low", "> self.low")
    scene, matcher = hard_scenes()["whole numbers"], _utils.Matcher(0.5, 0.25)
    labels = matcher(box_iou(*scene)).clamp(max=0)
    with mutation.installed(_utils.Matcher, "__call__", source, "."):
        assert not labels.equal(matcher(box_iou(*scene)).clamp(max=0))
        return assign(*scene, matcher)


class Inclusive:
    """A fork's own class, in which an overlap that equals a threshold is in the band below it."""

    BELOW_LOW_THRESHOLD, BETWEEN_THRESHOLDS = -1, -2

    def __init__(self, high, low):
        self.high_threshold, self.low_threshold = high, low

    def __call__(self, matrix):
        best, owners = matrix.max(0)
        matches = torch.where(
            best <= self.high_threshold, -2 + (best <= self.low_threshold).long(), owners
        )
        return torch.where((matrix == matrix.amax(1, keepdim=True)).any(0), owners, matches)


def crowded(matcher):
    """Whole numbers, of which some overlap by exactly a threshold. The matrix alone takes 97 MB."""
    boxes, anchors = (
        boxes_of(90, 800).round(),
        matching.grid_anchors(800, 1344, on_a_gpu.STRIDES).round(),
    )
    return digest(x[0] for x in assign(boxes, anchors, matcher))


def case_crowded():
    return crowded(_utils.Matcher(0.25, 0.125, True))


def case_fork():
    return crowded(Inclusive(0.25, 0.125))


def case_fork_short_of_memory():
    with memory.address_space_limit(600 * 10**6):
        return case_fork()


def case_failing_matcher():
    """How often a matcher that raises is called."""
    calls = []

    def matcher(matrix):
        calls.append(matrix.shape)
        raise ValueError

    return attempt(assign, boxes_of(3, 64), boxes_of(9, 64), matcher), calls


def case_ready_matrix():
    return _utils.Matcher(0.7, 0.3, True)(box_iou(*hard_scenes()["plain"]))


def case_script():
    model, image = torch.jit.script(retinanet()), torch.rand(3, SIDE, SIDE)
    target = {"boxes": boxes_of(105, SIDE), "labels": torch.ones(105, dtype=torch.int64)}
    losses = model([image], [target])[0]
    detections = torch.jit.script(rcnn(detection.FasterRCNN).eval())([image])[1]
    return [{k: v.detach() for k, v in found.items()} for found in (losses, *detections)]


def case_trace():
    boxes, anchors = hard_scenes()["plain"]
    traced = torch.jit.trace(
        lambda boxes, anchors: assign(boxes, anchors)[0][0], (boxes, anchors), check_trace=False
    )
    return traced(boxes + 9, anchors)


def case_onnx():
    file, recent = io.BytesIO(), {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(
        rcnn(detection.FasterRCNN).eval(),
        ([torch.rand(3, SIDE, SIDE)],),
        file,
        opset_version=11,
        **recent,
    )
    graph = __import__("onnx").load_from_string(file.getvalue()).graph
    return [node.op_type for node in graph.node]


def case_compile():
    model = retinanet()
    model.forward = torch.compile(model.forward, backend="aot_eager")
    return trained(model)


def case_compile_whole_graph():
    """With no low-quality matches, stock needs no break in any version."""
    assign = torch.compile(rpn_labels(_utils.Matcher(0.7, 0.3)), backend="eager", fullgraph=True)
    return assign(*hard_scenes()["plain"])
