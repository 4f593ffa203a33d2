"""mmdet's own runner and log, with mosaics of a data set that has one crowded image."""

import multiprocessing
import os

import torch

from plugins.common.scenarios import data_sets
from plugins.mmdet.scenarios import api
from support import memory

SIDE, OUTPUT = 192, os.environ["TEST_OUTPUT"]

COUNTS = {"calm0": 3, "crowd für 100%s": 3000, "calm1": 9}
LOAD = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations"}]


def _run_v3(model, labels, mosaic):
    from mmengine.runner import Runner

    mix = {"type": "CachedMosaic", "img_scale": (SIDE, SIDE), "center_ratio_range": (1, 1)}
    data = {
        "type": "CocoDataset",
        "ann_file": str(labels),
        "data_prefix": {"img": str(labels.parent)},
        "metainfo": {"classes": ("red", "cyan")},
        "pipeline": [*LOAD, *[mix] * mosaic, {"type": "PackDetInputs"}],
    }
    loader = {
        "dataset": {"type": "RepeatDataset", "dataset": data, "times": 3 if mosaic else 1},
        "batch_size": 1 if mosaic else 3,
        "sampler": {"type": "DefaultSampler", "shuffle": False},
    }
    return Runner(
        model,
        OUTPUT,
        train_dataloader=loader,
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 1e-6}},
        default_hooks={"checkpoint": None},
        default_scope="mmdet",
        randomness={"seed": 0},
    ).train


def _run_v2(model, labels, mosaic):
    from mmcv.parallel import MMDataParallel
    from mmcv.runner import EpochBasedRunner
    from mmdet.datasets import build_dataloader, build_dataset
    from mmdet.utils import get_root_logger

    collect = {"keys": ["img", "gt_bboxes", "gt_labels"], "meta_keys": ["filename", "img_shape"]}
    pack = [{"type": "DefaultFormatBundle"}, {"type": "Collect", **collect}]
    data = {
        "type": "CocoDataset",
        "ann_file": str(labels),
        "img_prefix": str(labels.parent),
        "classes": ("red", "cyan"),
        "pipeline": LOAD if mosaic else LOAD + pack,
    }
    if mosaic:
        mix = {"type": "Mosaic", "img_scale": (SIDE, SIDE), "center_ratio_range": (1, 1)}
        data = {"type": "MultiImageMixDataset", "dataset": data, "pipeline": [mix, *pack]}
    logger = get_root_logger(os.path.join(OUTPUT, "train.log"))  # first, as in tools/train.py
    loader = build_dataloader(build_dataset(data), 1 if mosaic else 3, 0, dist=False, shuffle=False)
    runner = EpochBasedRunner(
        MMDataParallel(model),
        optimizer=torch.optim.SGD(model.parameters(), 1e-6),
        logger=logger,
        max_epochs=1,
    )
    return lambda: runner.run([loader], [("train", 1)])


def _train(folder, counts, mosaic):
    name = "yolox_nano_8x8_300e_coco.py" if api.IS_V2 else "yolox_nano_8xb8-300e_coco.py"
    model = api.Config.fromfile(f"{api.CONFIGS}/yolox/{name}").model
    model.bbox_head.num_classes = 2
    if api.IS_V2:
        model.input_size = (SIDE * (1 + mosaic),) * 2
    else:
        model.data_preprocessor.batch_augments = None
    labels = data_sets.coco(folder, SIDE, counts, (4, 12))
    run = (_run_v2 if api.IS_V2 else _run_v3)(api.build_detector(model), labels, mosaic)
    with memory.address_space_limit(8 * 10**8):
        run()


def case_mosaics():
    _train("mosaics", COUNTS, mosaic=True)


def case_plain_batch():
    _train("plain", {"calm2": 3, "faulty": 10_000, "calm3": 0}, mosaic=False)


def _one_rank():
    from mmengine.logging import MMLogger

    from tritonsafe.plugin import count_boxes

    store = torch.distributed.FileStore(os.path.join(OUTPUT, "store"), 2)
    rank = int(multiprocessing.current_process().name)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    MMLogger.get_instance("two ranks", log_file=os.path.join(OUTPUT, "ranks.txt"))
    count_boxes(10_000, f"on rank {rank}")
    torch.distributed.barrier()


def case_two_ranks():
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_one_rank, name=name) for name in "01"]
    [process.start() for process in ranks]
    [process.join() for process in ranks]
