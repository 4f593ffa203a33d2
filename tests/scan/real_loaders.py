"""What the real loaders make of each data set named on the command line, written to loaded.json.

Each result is the name of the exception that stopped the loader, or for each image its boxes.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock


def ultralytics(path):
    from ultralytics.data import utils
    from ultralytics.data.dataset import YOLODataset

    with mock.patch.object(utils, "check_font"):  # a download
        data = utils.check_det_dataset(path, autodownload=False)
    task = "pose" if "kpt_shape" in data else data.get("task", "detect")
    data_set = YOLODataset(data["train"], data=data, task=task, augment=True)
    for index in range(len(data_set)):
        data_set.load_image(index)
    return [(os.path.basename(x["im_file"]), x["bboxes"].tolist()) for x in data_set.labels]


def pycocotools(path):
    """As torchvision's `CocoDetection` reads it, and then through evaluation."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    coco = COCO(path)
    found = []
    for key, image in coco.imgs.items():
        annotations = coco.loadAnns(coco.getAnnIds(imgIds=[key]))
        boxes = [x["bbox"] for x in annotations if not int(x["iscrowd"])]
        found.append((image.get("file_name"), boxes))
    evaluation = COCOeval(coco, COCO(), "bbox")
    evaluation.params.useCats = 0
    evaluation.params.imgIds = [key for key in coco.imgs if isinstance(key, int)]
    evaluation.evaluate()
    return found


def _mmdet(data_set, counts_ignored):
    from mmcv.transforms import LoadImageFromFile

    found = []
    for index in range(len(data_set)):
        info = data_set.get_data_info(index)
        if os.path.isdir(os.path.dirname(info["img_path"])):
            assert LoadImageFromFile()(info)["img"] is not None
        boxes = [x["bbox"] for x in info["instances"] if counts_ignored or not x["ignore_flag"]]
        found.append((os.path.basename(info["img_path"]), boxes))
    return found


def mmdet(path):
    from mmdet.datasets import CocoDataset

    categories = json.loads(Path(path).read_bytes()).get("categories", [])
    classes = tuple(dict.fromkeys(x.get("name") for x in categories))
    images = {"img": os.path.join(os.path.dirname(path), "images")}
    data_set = CocoDataset(
        ann_file=path, metainfo={"classes": classes}, data_prefix=images, serialize_data=False
    )
    return _mmdet(data_set, counts_ignored=False)


def mmdet_voc(path):
    from mmdet.datasets import XMLDataset

    root = {"sub_data_root": str(Path(path).parents[2])}
    classes = json.loads(os.environ.get("CLASSES", '["c0", "c1"]'))
    data_set = XMLDataset(
        ann_file=path, metainfo={"classes": classes}, data_prefix=root, serialize_data=False
    )
    return _mmdet(data_set, counts_ignored=True)


def outcome(loader, path):
    try:
        return loader(path)
    except ImportError:
        raise
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    names, *paths = sys.argv[1:]
    results = {
        name: [outcome(globals()[name], path) for path in paths] for name in names.split(",")
    }
    Path("loaded.json").write_text(json.dumps(results))
