"""The steps around the assigner, in any release. Arguments are passed by their names there."""

import inspect
import tempfile
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import torch

from plugins.common.scenarios.helpers import yolo_module
from plugins.common.scenarios.stages import both_ways, capped, filled, small_boxes, summed_up
from support import crowds

cv2.setNumThreads(0)
data, ops, metrics, plotting = map(
    yolo_module, ("data.utils", "utils.ops", "utils.metrics", "utils.plotting")
)

SIDE = 640

#: What an older release lacks.
ABSENT = "absent"


def call(function, **given):
    names = inspect.signature(function).parameters
    return function(**{name: given[name] for name in names if name in given})


def case_hard_polygons():
    return [
        [*data.polygons2masks_overlap(*scene), data.polygons2masks(*scene[:2], 1, scene[2])]
        for scene in crowds.hard_polygons(most=255, scenes=84)
    ]


def case_256_polygons():
    """Against the newest rule, written out. It has no overflow."""
    polygons = crowds.blobs(300, 64, 20, points=12)
    numbers, order = data.polygons2masks_overlap((64, 64), polygons, 4)
    each = np.stack([data.polygon2mask((64, 64), [x.ravel()], 1, 4) for x in polygons[order]])
    assert np.array_equal(numbers, (each * np.arange(1, 301)[:, None, None]).max(0))
    return numbers


def case_overlap_mask():
    polygons = crowds.blobs(250, 2048, 600, points=40)
    return both_ways(100, lambda: data.polygons2masks_overlap((2048, 2048), polygons, 4))


def case_each_mask():
    polygons = crowds.blobs(600, 1024, 30, points=40)
    return both_ways(220, lambda: data.polygons2masks((1024, 1024), polygons, 1, 2))


def scene(count):
    """Labels, and a third more predictions, which compete for them."""
    chance = torch.Generator().manual_seed(0)
    boxes, classes = small_boxes(count, SIDE, sizes=(12, 40)), torch.arange(count) % 3.0
    of = torch.randint(count, (count * 4 // 3,), generator=chance)
    of[:2], boxes[1] = 0, boxes[0] + 1
    predicted = boxes[of] + torch.randn(len(of), 4, generator=chance) * 1.5
    guessed = torch.where(torch.rand(len(of), generator=chance) < 0.9, classes[of], classes[of] * 0)
    scores = torch.linspace(0.9, 0.01, len(of))
    return SimpleNamespace(
        boxes=boxes, classes=classes, predicted=predicted, guessed=guessed, scores=scores
    )


def arguments(found, is_rotated=False):
    boxes, predicted, angles = found.boxes, found.predicted, ()
    if is_rotated:
        boxes, predicted = (
            torch.cat([crowds.centred(x), x[:, :1] * 0 + 0.3], 1) for x in (boxes, predicted)
        )
        angles = (predicted[:, 4:],)
    preds = {"bboxes": predicted, "conf": found.scores, "cls": found.guessed}
    rows = torch.cat([predicted[:, :4], found.scores[:, None], found.guessed[:, None], *angles], 1)
    return {
        "preds": preds,
        "batch": {"bboxes": boxes, "cls": found.classes},
        "detections": rows,
        "labels": torch.cat([found.classes[:, None], boxes], 1),
        "gt_bboxes": boxes,
        "gt_cls": found.classes,
    }


def validator(task, name):
    try:
        found = object.__new__(getattr(yolo_module(f"models.yolo.{task}.val"), f"{name}Validator"))
    except ModuleNotFoundError:
        return None
    found.iouv, found.niou, found.device = torch.linspace(0.5, 0.95, 10), 10, torch.device("cpu")
    found.args, found.process = SimpleNamespace(overlap_mask=True), ops.process_mask
    return found


def case_boxes():
    given, scoring = arguments(scene(3000)), validator("detect", "Detection")
    return both_ways(80, lambda: call(scoring._process_batch, **given))


def case_rotated_boxes():
    given, scoring = arguments(scene(3000), is_rotated=True), validator("obb", "OBB")
    return both_ways(80, lambda: call(scoring._process_batch, **given)) if scoring else ABSENT


def case_poses():
    found, scoring = scene(1500), validator("pose", "Pose")
    if not scoring:
        return ABSENT
    given, scoring.sigma = arguments(found), np.full(5, 0.2)
    true, predicted = (
        torch.nn.functional.pad(
            x[:, [0, 1, 2, 1, 0, 3, 2, 3, 0, 1]].view(-1, 5, 2), (0, 1), value=1
        )
        for x in (found.boxes, found.predicted)
    )
    given["batch"]["keypoints"], given["preds"]["keypoints"] = true, predicted
    return both_ways(
        80, lambda: call(scoring._process_batch, gt_kpts=true, pred_kpts=predicted, **given)
    )


def case_masks():
    """The labels are a map of numbers. From 8.3.193 another method takes that apart."""
    found, scoring, side = scene(400), validator("segment", "Segmentation"), 256
    given, numbers = arguments(found), torch.zeros(1, side, side)
    for number, mask in enumerate(filled(found.boxes * 0.4, side), 1):
        numbers[0][mask.bool()] = number
    predicted = filled(found.predicted * 0.4, side)
    if "float()" not in inspect.getsource(scoring._process_batch):
        predicted = predicted.float()
    given["preds"]["masks"] = predicted
    batch = {
        "batch_idx": torch.zeros(400),
        "cls": found.classes[:, None],
        "bboxes": crowds.centred(found.boxes) / 1024,
        "masks": numbers,
        "img": torch.zeros(1, 1, 1, 1).expand(1, 3, 1024, 1024),
        "ori_shape": [(1024,) * 2],
        "ratio_pad": [((1, 1), (0, 0))],
        "im_file": ["crowd.png"],
    }

    def score():
        if "batch" in inspect.signature(scoring._process_batch).parameters:
            return scoring._process_batch(given["preds"], scoring._prepare_batch(0, batch))
        masks = {"pred_masks": predicted, "gt_masks": numbers, "overlap": True, "masks": True}
        return call(scoring._process_batch, **masks, **given)

    return both_ways(100, score)


def _confusion(is_rotated):
    given = arguments(scene(3000), is_rotated)
    if "batch" in inspect.signature(metrics.ConfusionMatrix.process_batch).parameters:
        given["detections"] = given["preds"]

    def count():
        matrix = call(metrics.ConfusionMatrix, nc=3, names=dict(enumerate("abc")), conf=0.25)
        call(matrix.process_batch, conf=0.001, **given)
        return matrix.matrix

    return both_ways(80, count, np.ndarray.tolist)


def case_confusion():
    return _confusion(False)


def case_rotated_confusion():
    is_there = "is_obb" in inspect.getsource(metrics.ConfusionMatrix.process_batch)
    return _confusion(True) if is_there else ABSENT


def case_iou():
    boxes = small_boxes(3000, SIDE)
    return both_ways(100, lambda: metrics.box_iou(boxes, boxes))


def case_copy_paste():
    boxes = small_boxes(4000, SIDE).numpy()
    return both_ways(120, lambda: metrics.bbox_ioa(boxes, boxes))


def _decoded(name, count, **options):
    """In whole numbers, so that the product is the same in any order."""
    protos, weights = (
        torch.randint(-9, 9, (32, 40, 40)).float(),
        torch.randint(-9, 9, (count, 32)).float(),
    )
    boxes, function = small_boxes(count, 320, sizes=(20, 200)), getattr(ops, name, None)
    if function is None or (
        name == "process_mask_native" and "h * w" in inspect.getsource(function)
    ):
        return ABSENT
    size = function(protos, weights[:1], boxes[:1], (320, 320), **options).element_size()
    cap = int(count * 320**2 * size / 1e6) + 130
    return both_ways(cap, lambda: function(protos, weights, boxes, (320, 320), **options))


def case_process_mask():
    return _decoded("process_mask", 600, upsample=True) if _upsamples_first() else ABSENT


def _upsamples_first():
    """Until 8.3.217 the floats are the result."""
    return ".byte()" in inspect.getsource(ops.process_mask)


def case_retina_masks():
    return _decoded("process_mask_native", 600)


def case_too_many_masks():
    def construct_result(img_path):
        weights, boxes = torch.ones(3000, 32), small_boxes(3000, SIDE)
        return ops.process_mask(torch.ones(32, 160, 160), weights, boxes, (SIDE, SIDE), True)

    return capped(700, lambda: construct_result("crowd.png"))


def case_saved_masks():
    scoring = validator("segment", "Segmentation")
    if "scale_masks" not in inspect.getsource(getattr(scoring, "scale_preds", validator)):
        return ABSENT
    boxes = small_boxes(400, 320)
    found = {"bboxes": boxes, "conf": boxes[:, 0], "masks": filled(boxes, 320)}
    image = {"imgsz": (320, 320), "ori_shape": (480, 480), "ratio_pad": ((2 / 3, 2 / 3), (0, 0))}
    return both_ways(200, lambda: scoring.scale_preds(found, image))


def case_drawing():
    if ".sum(0) * 2" in inspect.getsource(plotting.Annotator.masks):  # before 8.0.79
        return ABSENT
    masks, image = (
        filled(small_boxes(300, 320, sizes=(10, 60)), 320).float(),
        torch.rand(3, 320, 320),
    )
    colours = torch.randint(256, (300, 3)).tolist()

    def draw():
        annotator = plotting.Annotator(np.full((480, 480, 3), 90, np.uint8))
        call(annotator.masks, masks=masks, colors=colours, im_gpu=image)
        return annotator.im

    return both_ways(100, draw)


def case_plot():
    boxes, count = small_boxes(800, 256), 800
    numbers = torch.randint(count + 1, (1, 256, 256))
    labels = {
        "batch_idx": torch.zeros(count),
        "cls": torch.zeros(count),
        "bboxes": crowds.centred(boxes) / 256,
        "masks": numbers,
    }
    plot = plotting.plot_images
    plot = next(x.cell_contents for x in plot.__closure__ if callable(x.cell_contents))  # no thread
    plotting.check_font = lambda *_: Path("absent.ttf")

    def draw():
        with tempfile.TemporaryDirectory() as folder:
            path, own = Path(folder, "plot.png"), {key: x.clone() for key, x in labels.items()}
            call(
                plot,
                labels=own,
                images=torch.ones(1, 3, 256, 256),
                fname=path,
                names={0: "a"},
                **own,
            )
            return summed_up(cv2.imread(str(path)))

    return both_ways(100, draw)


def case_segment_assigner():
    """YOLO26's, with masks that are not within their boxes, and predictions of every size."""
    kind = getattr(yolo_module("utils.loss"), "SegmentLoss26", None)
    if kind is None:
        return ABSENT
    model = yolo_module("nn.tasks").SegmentationModel("yolo26n-seg.yaml", nc=2, verbose=False)
    model.args, count = yolo_module("cfg").get_cfg(), 900
    boxes, numbers = small_boxes(count, 384, sizes=(6, 60)), torch.zeros(16, 96, 96)
    for number, mask in enumerate(filled(boxes / 4 + 1, 96), 1):
        numbers[1][mask.bool()] = number
    batch = {"batch_idx": torch.ones(count), "cls": torch.arange(count) % 2.0, "masks": numbers}
    batch["bboxes"] = crowds.centred(boxes) / 384
    features = [torch.zeros(16, 1, 384 // x, 384 // x) for x in (8, 16, 32)]
    preds = {
        "feats": features,
        "boxes": torch.rand(16, 4, 3024) ** 3 * 9,
        "scores": torch.randn(16, 2, 3024),
        "mask_coefficient": torch.randint(-3, 4, (16, 32, 3024)).float(),
        "proto": torch.randint(-3, 4, (16, 32, 96, 96)).float(),
    }
    loss = kind(model)
    return both_ways(170, lambda: loss.get_assigned_targets_and_loss(preds, batch)[:2])
