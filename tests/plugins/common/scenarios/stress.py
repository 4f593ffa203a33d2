"""Assigners and losses in a host that is short of memory, has threads, or changes its settings."""

import functools
import random
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from plugins.common.scenarios.helpers import attempt
from support import crowds, memory, simulated_gpu

SCENE = "trained", 100, 0, False


def _huge_boxes(count, least, side=640):
    low = torch.rand(count, 2) * (side - least)
    return torch.cat([low, low + least], 1)


def _beside_a_loader(call):
    """The result, and whether another thread's draws meanwhile were those of its seeds."""

    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        return [function(1) for function in (random.seed, np.random.seed, torch.manual_seed)]

    def load():
        while not done.wait(1e-4):
            drawn.append(draw())

    drawn, done = [], threading.Event()
    seed()
    (loader := threading.Thread(target=load)).start()
    found = call()
    done.set(), loader.join(), seed()
    is_intact = drawn == [draw() for _ in drawn]
    seed()
    return found, is_intact


def _with_float64(module, prepare, names):
    def wide(*args, image=crowds.image, **options):
        scene = image(*args, **options)
        vars(scene).update({name: getattr(scene, name).double() for name in names})
        return scene

    with mock.patch.object(crowds, "image", wide):
        return attempt(getattr(module, prepare)(*SCENE))


def _with_default_float64(call):
    torch.set_default_dtype(torch.float64)
    try:
        return call()
    finally:
        torch.set_default_dtype(torch.float32)


def case_mmdet_beside_a_loader():
    from plugins.mmdet.scenarios import assigners as mmdet_assigners

    return _beside_a_loader(mmdet_assigners.atss(*SCENE))


def case_mmdet_with_a_counter():
    from plugins.mmdet.scenarios import api
    from plugins.mmdet.scenarios import assigners as mmdet_assigners

    class Counting(api.assigners.SimOTAAssigner):
        calls = 0

        def assign(self, *args):
            self.calls += 1
            return super().assign(*args)

    with mock.patch.object(api.assigners, "SimOTAAssigner", Counting):
        call = mmdet_assigners.sim_ota(*SCENE)
    return [call() for _ in range(20)]


def case_mmdet_float64():
    from plugins.mmdet.scenarios import assigners as mmdet_assigners

    every = "boxes", "points", "strides", "predicted", "logits"
    return _with_default_float64(mmdet_assigners.sim_ota(*SCENE)), [
        _with_float64(mmdet_assigners, prepare, names)
        for prepare in ("sim_ota", "soft_label", "tood", "atss", "fcos")
        for names in (every, *([name] for name in every))
    ]


def case_mmdet_huge_boxes():
    """TOOD's stock code takes 433 MB for these, and a list of their pairs takes more."""
    from plugins.mmdet.scenarios import api
    from plugins.mmdet.scenarios import assigners as mmdet_assigners

    scene = crowds.image("untrained", 1500, side=640)
    scene.boxes, scores = _huge_boxes(1500, 320), scene.logits.sigmoid()
    scene.predicted = _huge_boxes(len(scores), 320)
    priors = crowds.squares(scene, 8)
    call = mmdet_assigners._call(api.assigners.TaskAlignedAssigner(13), scene, priors, scores, None)
    with memory.address_space_limit(6 * 10**8):
        return call()


def case_torchvision_huge_boxes():
    from torchvision.models.detection import FCOS

    head = SimpleNamespace(compute_loss=lambda *arguments: arguments[-1])
    model = SimpleNamespace(head=head, center_sampling_radius=1.5)
    anchors = [crowds.squares(crowds.image("tiny", 1, side=640), 1)]
    targets = [{"boxes": _huge_boxes(1500, 620)}]
    with memory.address_space_limit(6 * 10**8):
        return FCOS.compute_loss(model, targets, {}, anchors, [6400, 1600, 400])


def case_torchvision_loss_runs_once():
    from torchvision.models.detection import FCOS

    scene, losses = crowds.image(*SCENE[:2]), []
    head = SimpleNamespace(compute_loss=lambda *arguments: losses.append(arguments[-1]))
    model = SimpleNamespace(head=head, center_sampling_radius=1.5)
    anchors = [crowds.squares(scene, 1)]
    for _ in range(5):
        FCOS.compute_loss(model, [{"boxes": scene.boxes}], {}, anchors, [1600, 400, 100])
    return losses


def case_torchvision_ssd_ties():
    """As a GPU may, this gives an anchor that two boxes share to the first of them, every time."""
    from torchvision.models.detection import _utils
    from torchvision.models.detection.rpn import RegionProposalNetwork

    network = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, {}, {}, 0.7)
    network.proposal_matcher, write = _utils.SSDMatcher(0.5), torch.Tensor.__setitem__
    anchors = crowds.squares(crowds.image("tiny", 1), 4)
    boxes = torch.stack([anchors[900], anchors[900] + 1])

    @functools.wraps(write)
    def first_wins(x, key, value):
        if x.shape == anchors.shape[:1] and getattr(value, "shape", None) == (2,):
            value, order = value.sort(descending=True)
            key = key[order]
        write(x, key, value)

    with simulated_gpu.running(kernels=False), mock.patch.object(
        torch.Tensor, "__setitem__", first_wins
    ):
        return network.assign_targets_to_anchors([anchors.cuda()], [{"boxes": boxes.cuda()}])


def case_yolox_float64():
    from plugins.yolox.scenarios import assigners as yolox_assigners

    call = yolox_assigners.sim_ota(*SCENE)
    (given,) = (x.cell_contents for x in call.__closure__ if isinstance(x.cell_contents, dict))
    narrow, found = dict(given), [_with_default_float64(call)]
    for name in (name for name, x in narrow.items() if isinstance(x, torch.Tensor)):
        given.update(narrow, **{name: narrow[name].double()})
        found.append(attempt(call))
    return found


def case_yolox_empty():
    from plugins.yolox.scenarios.assigners import Head

    head, image = Head(1, 1 / 64), torch.zeros(250, 3, 32, 32)
    features = [torch.rand(250, 4 * 2**n, 4 >> n, 4 >> n) for n in range(3)]
    return head(features, torch.zeros(250, 1, 5), image)[0].item()


def case_ultralytics_beside_a_loader():
    from plugins.ultralytics.scenarios import assigners as ultralytics_assigners

    return _beside_a_loader(ultralytics_assigners.detect(*SCENE))


def case_ultralytics_own_iou():
    from plugins.ultralytics.scenarios import assigners as ultralytics_assigners

    call = ultralytics_assigners.own_iou(*SCENE)
    return [call() for _ in range(3)]


def case_ultralytics_annealed():
    from plugins.ultralytics.scenarios.assigners import _batch, tal

    assigner, batch, found = tal.TaskAlignedAssigner(10, 5), _batch(*SCENE), []
    for assigner.alpha in np.linspace(0.4, 1, 30).tolist():
        found.append(assigner(*batch)[2].sum())
    return found


def case_ultralytics_empty():
    from plugins.ultralytics.scenarios.assigners import _batch, tal

    *others, labels, boxes, mask = _batch(*SCENE)
    assigner = tal.TaskAlignedAssigner(10, 5)
    return [assigner(*others, labels[:, :0], boxes[:, :0], mask[:, :0]) for _ in range(250)][-1]


def case_ultralytics_defaults():
    from plugins.ultralytics.scenarios import assigners

    call, method = (
        assigners.detect(*SCENE),
        assigners.tal.TaskAlignedAssigner.select_candidates_in_gts,
    )
    before, written = call(), method.__defaults__
    method.__defaults__ = (3.0,)
    after, method.__defaults__ = call(), written
    assert not before[3].equal(after[3])
    return after


def _in_a_backward_thread(loss):
    """As on a GPU. It runs out of memory once, in the first op that it can be made to."""
    from tritonsafe_plugins.common.mask_loss import backward

    differentiate, errors = backward._Graph._differentiate, [RuntimeError("CUDA out of memory")]

    def short(*args):
        if errors:
            raise errors.pop()
        return differentiate(*args)

    with mock.patch.object(backward._Graph, "_differentiate", short):
        (thread := threading.Thread(target=loss.backward)).start()
        thread.join()
    return sys.modules["tritonsafe"].repairs()[-1]["images"]


def case_ultralytics_backward():
    from plugins.ultralytics.scenarios import api as ultralytics_api

    def forward(batch):
        function, inputs = ultralytics_api.mask_loss([310, 0, 30], 84)
        return function(*inputs)

    images = torch.tensor([0] * 31 + [2] * 3)
    return _in_a_backward_thread(
        forward({"im_file": ["a.png", "b.png", "c.png"], "batch_idx": images})
    )


def case_mmdet_backward():
    from plugins.mmdet.scenarios import api, rtmdet_api

    def forward(batch_data_samples):
        function, inputs = rtmdet_api.mask_loss(rtmdet_api.model().bbox_head, [300, 0, 30], 20)
        return function(*inputs)

    samples = [api.DetDataSample(metainfo={"img_path": f"{name}.png"}) for name in "abc"]
    for sample, count in zip(samples, (31, 0, 3)):
        sample.gt_instances = api.InstanceData(labels=torch.zeros(count))
    return _in_a_backward_thread(forward(samples))


def _autobatch(gigabytes, boxes):
    """ultralytics' own AutoBatch, on a made-up GPU where a YOLO takes 0.16 GiB an image."""
    from ultralytics.utils import autobatch, torch_utils

    class Model(torch.nn.Module):
        stride, names, yaml = torch.tensor([8, 16, 32]), range(80), {}

        def parameters(self):
            return iter([SimpleNamespace(device=gpu, numel=int)])

        def forward(self, images):
            used["memory"] = (0.1 + 0.16 * len(images)) * 2**30
            return torch.rand(1)

    used, total, gpu = {}, gigabytes * 2**30, SimpleNamespace(type="cuda", index=0)
    backend = mock.Mock(memory_reserved=lambda _: 0, mem_get_info=lambda _: (total, total))
    backend.get_device_properties.return_value = SimpleNamespace(total_memory=total, name="GPU")
    profiling = {
        "get_torch_device_backend": lambda _: backend,
        "select_device": lambda *_, **__: torch.device("meta"),
        "time_sync": lambda _: 0,
        "cuda_memory_usage": lambda _: mock.MagicMock(__enter__=lambda _: used),
    }
    on_it = mock.patch.object(autobatch, "get_torch_device_backend", lambda _: backend)
    with on_it, mock.patch.multiple(torch_utils, **profiling), mock.patch.dict(
        sys.modules, thop=None
    ):
        return autobatch.autobatch(Model(), 640, max_num_obj=4 * boxes)


def case_ultralytics_autobatch():
    return [_autobatch(24, boxes) for boxes in (9, 700, 2000, 15_000)]


def case_ultralytics_autobatch_error():
    return _autobatch(8, 15_000), _autobatch(8, 9)
