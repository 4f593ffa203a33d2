"""detectron2's own trainer and log, on a data set with a crowded image and a faulty one."""

import os

from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.utils.logger import setup_logger

from plugins.common.scenarios import data_sets
from plugins.detectron2.scenarios.models import SMALL
from support import memory


def case_training():
    counts = {"calm0": 3, "crowd für 100%s": 4000, "calm1": 9, "faulty": 10_000}
    labels = data_sets.coco("data", 256, counts, (4, 12))
    register_coco_instances("data", {}, str(labels), str(labels.parent))
    cfg = get_cfg()
    settings = {
        **{f"MODEL.{key}": value for key, value in SMALL.items()},
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
        "MODEL.ROI_HEADS.PROPOSAL_APPEND_GT": False,
        "DATASETS.TRAIN": ("data",),
        "INPUT.MIN_SIZE_TRAIN": (256,),
        "DATALOADER.NUM_WORKERS": 1,
        "SOLVER.IMS_PER_BATCH": 2,
        "SOLVER.MAX_ITER": 2,
        "SOLVER.STEPS": (),
        "OUTPUT_DIR": os.environ["TEST_OUTPUT"],
        "SEED": 0,
    }
    cfg.merge_from_list([x for pair in settings.items() for x in pair])
    setup_logger(cfg.OUTPUT_DIR)
    trainer = DefaultTrainer(cfg)
    with memory.address_space_limit(7 * 10**8):
        trainer.train()
