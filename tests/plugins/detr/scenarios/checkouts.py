"""The checkout that is on the path: RT-DETR, D-FINE, DEIM, DETR, Deformable-DETR or DINO.

Each has its own model and criterion, from its own configuration, with random weights.
"""

import argparse
import importlib
import importlib.util
import runpy
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
import torchvision

from plugins.common.scenarios.stages import capped
from plugins.detr.scenarios import batches as made
from support import memory

PACKAGE = next(filter(importlib.util.find_spec, ("models", "engine", "src")))
ROOT = Path(importlib.util.find_spec(PACKAGE).origin).parents[1]

_CONFIGS = (
    "deimv2/deimv2_hgnetv2_s_coco", "deim_dfine/deim_hgnetv2_s_coco", "dfine/dfine_hgnetv2_s_coco",
    "rtdetrv2/rtdetrv2_r18vd_120e_coco", "rtdetr/rtdetr_r18vd_6x_coco",
)  # fmt: skip


def _import():
    """They need a CUDA extension, or a torchvision of their time. The loaders are not used here."""
    sys.modules["MultiScaleDeformableAttention"] = ModuleType("MultiScaleDeformableAttention")
    if ROOT.name == "rtdetr_pytorch" or (ROOT / "src" / "data" / "coco").is_dir():
        sys.modules["src.data"] = ModuleType("src.data")
        sys.modules["src.data"].__path__ = []
    with mock.patch.object(torchvision, "__version__", "0.9.0"):
        importlib.import_module(PACKAGE)
    for module in [x for name, x in sys.modules.items() if name.endswith("ms_deform_attn_func")]:
        core = module.ms_deform_attn_core_pytorch
        module.MSDeformAttnFunction.apply = lambda v, s, _, p, w, __, core=core: core(v, s, p, w)


def _from_yaml(side, config):
    paths = (ROOT / "configs" / f"{name}.yml" for name in ([config] if config else _CONFIGS))
    settings = importlib.import_module(f"{PACKAGE}.core").YAMLConfig(
        str(next(filter(Path.exists, paths)))
    )
    for part in settings.yaml_cfg.values():
        if isinstance(part, dict):
            part.update(
                {"pretrained": False} if "pretrained" in part or "return_idx" in part else {}
            )
            part.update({"multi_scale": None} if "multi_scale" in part else {})
            part.update({"eval_spatial_size": [side] * 2} if "eval_spatial_size" in part else {})
    settings.yaml_cfg["eval_spatial_size"] = [side] * 2
    return settings.model, settings.criterion


def _from_arguments():
    text = (ROOT / "main.py").read_text(encoding="utf-8")
    scope = {"argparse": argparse, "np": __import__("numpy"), "DictAction": "store"}
    exec(text[text.index("def get_args_parser") :].split("\ndef ")[0], scope)
    is_dino = (ROOT / "config" / "DINO").is_dir()
    args = scope["get_args_parser"]().parse_args(["-c", ""] * is_dino + ["--device", "cpu"])
    if is_dino:
        vars(args).update(runpy.run_path(str(ROOT / "config" / "DINO" / "DINO_4scale.py")))
    args.enc_layers, args.dec_layers, args.num_queries = 1, 2, 100
    models, resnet = sys.modules[PACKAGE], torchvision.models.resnet50
    with mock.patch.object(
        torchvision.models, "resnet50", lambda pretrained, **options: resnet(**options)
    ):
        return (models.dino.build_dino if is_dino else models.build_model)(args)[:2]


def built(side=128, config=None):
    """A model, and a function from the counts of boxes to its loss."""
    torch.manual_seed(0)
    model, criterion = _from_arguments() if PACKAGE == "models" else _from_yaml(side, config)
    takes_targets = "targets" in model.forward.__code__.co_varnames

    def loss(counts):
        images, targets = torch.rand(len(counts), 3, side, side), made.targets(counts)
        with mock.patch.object(torch.Tensor, "cuda", lambda x: x), _cuda_as_cpu():
            losses = criterion(model(images, *[targets] * takes_targets), targets)
        return sum(x for x in losses.values() if x.requires_grad)

    return model.train(), loss


def _cuda_as_cpu(to=torch.Tensor.to):
    """DINO names the device."""
    return mock.patch.object(
        torch.Tensor, "to", lambda x, *a, **k: x if a == ("cuda",) else to(x, *a, **k)
    )


_import()


def case_matchers():
    (module,) = (
        x
        for name, x in sys.modules.items()
        if name.startswith(PACKAGE) and name.endswith(".matcher")
    )
    weights = {"cost_class": 2, "cost_bbox": 5, "cost_giou": 2}
    if PACKAGE == "models":
        kinds = [module.HungarianMatcher(**weights)]
    else:
        kinds = [module.HungarianMatcher(weights, use_focal_loss=x) for x in (True, False)]
    calls = [({"pred_logits": a, "pred_boxes": b}, c) for a, b, c in made.batches()]
    return [made.solved(one, calls) for one in kinds]


def case_steps():
    model, loss = built()
    return made.step(model, partial(loss, [70, 0, 45]))


def case_crowd():
    """With three quarters of the memory that the step takes when it has plenty.

    At full size, four images would be rescued even without a cap, unless 25 GB were free.
    """
    model, loss = built()
    made.step(model, partial(loss, [3, 70]))
    counts = made.CROWD if made.IS_FULL_SIZE else [*made.CROWD, 5, 2]
    step = partial(made.step, model, partial(loss, counts))
    with memory.peak() as used:
        expected = step()
    return [capped(used.bytes * 3 // 4 // 10**6, step), expected]
