"""mmdet 3's shipped configs, narrow and with random weights, on batches with no objects."""

import os
from functools import partial

import mmcv.ops
import numpy as np
import torch
import torchvision
from mmdet.structures import DetDataSample, TrackDataSample
from mmdet.structures.mask import BitmapMasks, PolygonMasks
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.structures import InstanceData, PixelData
from torch.nn import functional as F

from plugins.common.scenarios import no_objects
from plugins.common.scenarios.no_objects import BOXES, SIDE
from plugins.mmdet.scenarios import api, configs

MMLogger.get_instance("quiet", log_level="ERROR")
MessageHub.get_current_instance().update_info_dict({"epoch": 9, "iter": 10**5})  # past warm-up


def _carafe(layer, features, kernels):
    """Only the centre of each kernel."""
    return F.interpolate(features, scale_factor=layer.scale_factor) * kernels[:, 12:13]


def _deform_roi_pool(features, rois, offsets, size, scale, *_):
    pooled = torchvision.ops.roi_align(features, rois, size, scale)
    return pooled if offsets is None else pooled + offsets.mean(1, keepdim=True)


# mmcv has these three for CUDA alone. The stand-ins give the same shapes.
mmcv.ops.CARAFEPack.feature_reassemble = _carafe
mmcv.ops.DeformRoIPoolPack.forward.__globals__["deform_roi_pool"] = _deform_roi_pool
mmcv.ops.MaskedConv2d.forward = lambda layer, x, mask=None: torch.nn.Conv2d.forward(layer, x)

#: Upper limits on settings that only cost time.
_LIMITS = {"num": 16, "max_per_img": 12, "nms_pre": 50, "nms_post": 50, "max_num": 12}
_LIMITS.update(num_queries=30, num_proposals=12, num_points=64, stacked_convs=2)


def dicts_in(config):
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    if isinstance(config, (list, tuple)):
        for part in config:
            yield from dicts_in(part)


def _narrow(detector):
    """A ResNet gets an eighth of its channels, if only the neck or one head reads them."""
    backbone, neck = detector["backbone"], detector.get("neck")
    reader = neck[0] if isinstance(neck, list) else neck or detector.get("panoptic_head")
    is_plain = not backbone.get("plugins") and "num_groups" not in backbone.get("norm_cfg", ())
    if backbone.get("type") == "HourglassNet":
        backbone.update(downsample_times=2, stage_channels=[8] * 3, stage_blocks=[1] * 3)
        backbone.feat_channel = detector["bbox_head"]["in_channels"] = 16
    elif backbone.get("type") == "ResNet" and reader and is_plain:
        backbone.update(base_channels=8, stem_channels=8)
        wide = reader["in_channels"]
        reader["in_channels"] = wide // 8 if isinstance(wide, int) else [x // 8 for x in wide]


def _saved_bert():
    """The folder of a random one, which knows the words of our prompt."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", "cat", "dog"]
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1)
    transformers.BertModel(config).save_pretrained("bert")
    with open("bert/vocab.txt", "w") as file:
        file.write("\n".join(words))
    return "bert"


def build(config):
    if "teacher_config" in config:
        path = config.teacher_config.partition("configs/")[2]
        teacher = api.Config.fromfile(os.path.join(api.CONFIGS, path))
        config.teacher_config = {"model": teacher.model}
    if "language_model" in config:
        config.language_model.name = _saved_bert()
        if "lang_model_name" in config.bbox_head:
            config.bbox_head.lang_model_name = config.language_model.name
        config.get("encoder", {}).pop("num_cp", None)  # checkpoints need fairscale
    if config.type == "Detectron2Wrapper":
        config.detector.update(weights="", device="cpu")
    for part in list(dicts_in(config)):
        if "backbone" in part:
            _narrow(part)
        if part.get("type") == "RoIAlign":
            part["use_torchvision"] = True  # quicker on a CPU
        if part.get("type") == "MMSyncBN":
            part["type"] = "BN"
        if "checkpoint" in str(part.get("init_cfg")):
            part["init_cfg"] = None
        for key in part.keys() & {"pretrained", "teacher_ckpt", "batch_augments"}:
            part[key] = None
        for key, value in (("norm_eval", False), ("clip_border", True)):
            if key in part:  # random weights need both
                part[key] = value
        for key in part.keys() & _LIMITS.keys():
            part[key] = min(part[key], _LIMITS[key])
    assert "://" not in str(config), "it would download weights"
    torch.manual_seed(0)
    model = revert_sync_batchnorm(api.build_detector(config))
    model.init_weights()
    return model


def side_of(config):
    """SSD's layers need their own size, and mmcv's deformable ones three pixels at every level."""
    if config.model.type == "DDOD":
        return 384
    return config.get("input_size", SIDE) if "SSD" in str(config.model) else SIDE


def _masks(boxes, side, loading):
    if "'poly2mask': False" in loading:
        corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].numpy()
        return PolygonMasks([[x] for x in corners], side, side)
    return BitmapMasks(no_objects.masks_of(boxes, side).byte().numpy(), side, side)


def sample(config, count):
    """With the fields that the config's own pipeline loads. Only its objects have a label."""
    side, boxes, loading = side_of(config), BOXES[:count].clone(), str(config.train_dataloader)
    sample = DetDataSample(metainfo={"img_shape": (side, side), "ori_shape": (side, side)})
    sample.set_metainfo({"scale_factor": (1.0, 1.0), "border": [0, side, 0, side]})
    sample.set_metainfo({"homography_matrix": np.eye(3, dtype=np.float32)})
    sample.set_metainfo({"text": ("cat", "dog"), "custom_entities": True})
    sample.set_metainfo({"img_path": "image.png", "img_id": 0})
    sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.zeros(count, dtype=torch.int64))
    sample.gt_instances.instances_ids = torch.arange(count)
    sample.ignored_instances = sample.gt_instances[torch.zeros(count, dtype=torch.bool)]
    if "'with_mask': True" in loading or "Panoptic" in loading:
        sample.gt_instances.masks = _masks(boxes, side, loading)
    if "'with_seg': True" in loading or "Panoptic" in loading:
        is_object = no_objects.masks_of(boxes, side).any(0, keepdim=True)
        sample.gt_sem_seg = PixelData(sem_seg=torch.where(is_object, 0, 255))
    if config.model.type == "FastRCNN":
        sample.proposals = InstanceData(bboxes=BOXES + 2, scores=torch.ones(2))
    return sample


def images(config, counts):
    side = side_of(config)
    pixels = [torch.randint(256, (3, side, side), dtype=torch.uint8) for _ in counts]
    return {"inputs": pixels, "data_samples": [sample(config, count) for count in counts]}


def _videos(config, counts):
    """Each is a key frame and a reference frame."""
    found = {"inputs": [], "data_samples": []}
    for count in counts:
        frames, video = images(config, (count, count)), TrackDataSample()
        video.set_metainfo({"key_frames_inds": [0], "ref_frames_inds": [1]})
        video.video_data_samples = frames["data_samples"]
        found["inputs"].append(torch.stack(frames["inputs"]))
        found["data_samples"].append(video)
    return found


def _branches(config, counts):
    branches = {x: images(config, counts) for x in ("sup", "unsup_teacher", "unsup_student")}
    return {key: {x: branches[x][key] for x in branches} for key in ("inputs", "data_samples")}


def losses(model, config, counts):
    make = _videos if "track_head" in config.model else images
    make = _branches if config.model.type == "SoftTeacher" else make
    batch = model.data_preprocessor(make(config, counts), True)
    logged = model.parse_losses(model(**batch, mode="loss"))[1]
    return {name: x for name, x in logged.items() if "loss" in name and name != "loss"}


def _change(model, kind, changes):
    """Edits every module's `train_cfg` or `test_cfg`."""
    for part in dicts_in([getattr(module, kind, None) for module in model.modules()]):
        part.update({key: changes[key] for key in part.keys() & changes.keys()})


def detections(model, config, changes, first_shape):
    """The length of each image's fields, with these changes to every `test_cfg`."""
    _change(model, "test_cfg", changes)
    model.eval()
    batch = model.data_preprocessor(images(config, (0, 0)), False)
    if first_shape and hasattr(model, "rpn_head") and "min_bbox_size" in str(model.test_cfg):
        batch["data_samples"][0].set_metainfo({"img_shape": first_shape})
    with torch.no_grad():
        found = model(**batch, mode="predict")
    fields = [x.get("pred_instances", {}).items() for x in found]
    return [{name: len(x) for name, x in sorted(image)} for image in fields]


_ALL = {"score_thr": 1e-9, "conf_thr": 1e-9, "min_bbox_size": 2}
_NONE = {"score_thr": 2.0, "conf_thr": 2.0, "object_mask_thr": 2.0}

#: Proposals are clipped to their image, so one of a pixel has none that is large enough.
_EVALUATIONS = {
    "detections": (_ALL, None),
    "one without proposals": (_ALL, (1, 1)),
    "no detections": (_NONE, None),
    "no proposals": ({"min_bbox_size": 10**4}, None),
}


def _without_proposals(model, losses_of):
    _change(model, "train_cfg", {"min_bbox_size": 10**4})
    return no_objects.step(model, losses_of, (0, 0))


def run(name, *only):
    """The outcome of every kind of batch that suits the config, or `only` of those."""
    config = api.Config.fromfile(os.path.join(api.CONFIGS, f"{name}.py"))
    model = build(config.model)
    losses_of = partial(losses, model, config)
    kinds = {
        kind: partial(no_objects.step, model, losses_of, counts)
        for kind, counts in no_objects.BATCHES.items()
    }
    if "rpn_proposal" in str(config.model):
        kinds["nothing proposed"] = partial(_without_proposals, model, losses_of)
    if "track_head" not in config.model:
        for kind, evaluation in _EVALUATIONS.items():
            kinds[kind] = partial(detections, model, config, *evaluation)
    return {kind: no_objects.outcome(kinds[kind]) for kind in only or kinds}


case_carafe = partial(run, "carafe/mask-rcnn_r50_fpn-carafe_1x_coco", "one empty", "none")
case_sabl = partial(run, "sabl/sabl-faster-rcnn_r50_fpn_1x_coco", "detections", "no proposals")
case_cascade_sabl = partial(
    run, "sabl/sabl-cascade-rcnn_r50_fpn_1x_coco", "detections", "no proposals"
)
case_ssd = partial(
    run, "ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco", "detections", "no detections"
)
case_htc = partial(run, "htc/htc-without-semantic_r50_fpn_1x_coco", "none", "nothing proposed")
case_scnet = partial(run, "scnet/scnet_r50_fpn_1x_coco", "none", "nothing proposed")
case_dynamic = partial(run, "dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco", "none", "nothing proposed")
globals().update({f"case_{name}": partial(run, name) for name in configs.ALL})
