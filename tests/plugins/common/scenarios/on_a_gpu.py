"""Cases that each matching plugin shares. `assign(boxes, anchors)` is the framework's own method."""

import torch

from support import gpu_costs, matching, memory

#: The 268,569 anchors of an 800 x 1344 image.
STRIDES = (4, 8, 16, 32, 64)


def _scene(count):
    return matching.random_boxes(count, 800), matching.grid_anchors(800, 1344, STRIDES)


def costs(assign):
    """`{boxes: (ops, host syncs, result)}`, once the checks of a first call are over."""
    assign(*_scene(3))
    found = {}
    for count in (16, 100):
        scene = _scene(count)
        with gpu_costs.counting() as counts:
            result = assign(*scene)
        found[count] = counts.ops, counts.syncs, result
    return found


def short_of_memory(assign):
    """The matrix of 100 boxes takes 107 MB, on a GPU that has no room for one of 64 MB."""
    scene = _scene(100)
    for _ in range(2):  # the first call has the probes
        with gpu_costs.counting(largest=64 * 10**6) as counts:
            result = assign(*scene)
    return result, counts.syncs


def compiled(assign, **options):
    """The results under `torch.compile`, and the memory that 300 boxes take."""
    torch._dynamo.reset()
    assign = torch.compile(assign, **options)
    results = [assign(*_scene(count)) for count in (5, 9)]
    scene = _scene(300)
    with memory.peak() as used:
        results.append(assign(*scene))
    return results, used.bytes


def cases(make_assign):
    return {
        "case_costs": lambda: costs(make_assign()),
        "case_short_of_memory": lambda: short_of_memory(make_assign()),
        "case_uncompiled": lambda: compiled(make_assign(), disable=True),
        "case_compiled": lambda: compiled(make_assign(), backend="aot_eager"),
    }
