"""`batched_nms`, by the coordinate trick for few boxes and by the loop over classes for many."""

import functools
import io

import torch
from torchvision.ops import batched_nms

from plugins.common.scenarios.helpers import attempt, boxes_of
from support import gpu_costs

#: On a GPU, torchvision 0.22 and later loop from 25,001 boxes.
COUNTS = {"few": 300, "many": 25_001}


def scene(count):
    """No scores tie, since a GPU would order those in its own way."""
    return boxes_of(count, 200), torch.randperm(count) / count, torch.randint(80, (count,))


def placed(count, *elsewhere):
    """The result, and whether it is beside the boxes."""
    tensors = dict(zip(("boxes", "scores", "idxs"), scene(count)))
    for name in elsewhere:
        from support.second_device import move

        tensors[name] = move(tensors[name])
    kept = batched_nms(**tensors, iou_threshold=0.3)
    return kept.cpu(), kept.device == tensors["boxes"].device


for _size, _count in COUNTS.items():
    for _place, _names in {
        "on_the_cpu": (),
        "ids_on_the_cpu": ("boxes", "scores"),
        "ids_elsewhere": ("idxs",),
        "scores_elsewhere": ("scores", "idxs"),
    }.items():
        globals()[f"case_{_size}_{_place}"] = functools.partial(placed, _count, *_names)


def case_wrong_length():
    boxes, scores, ids = scene(2000)
    try:
        batched_nms(boxes[:1500], scores, ids, 0.3)
    except IndexError as error:
        return str(error)


def case_costs():
    found = {}
    for size, count in COUNTS.items():
        arguments = scene(count)
        with gpu_costs.counting() as counts:
            batched_nms(*arguments, 0.3)
        found[size] = counts.ops, counts.syncs
    return found


def suppress(boxes, scores, ids):
    return batched_nms(boxes, scores, ids, 0.3)


def on_both_sizes(function):
    return [function(*scene(count)) for count in (300, 2000)]


def saved(function):
    file = io.BytesIO()
    torch.jit.save(function, file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    return loaded.code, on_both_sizes(loaded)


def case_script():
    return saved(torch.jit.script(suppress))


def case_trace():
    return saved(torch.jit.trace(suppress, scene(2000)))


def case_compile():
    return on_both_sizes(torch.compile(suppress, backend="eager"))


def case_compile_whole_graph():
    """The loop has no such graph, so its outcome is the type of the error."""
    torch._dynamo.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(suppress, backend="eager", fullgraph=True)
        return on_both_sizes(functools.partial(attempt, compiled))
