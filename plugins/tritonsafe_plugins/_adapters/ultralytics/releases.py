"""The fingerprints of every release from 8.0.0 to 8.4.190."""

from __future__ import annotations

_UPRIGHT = "f0240aa7fc 6817e7d18b 09f742fbae d665b3cd5b b9fd5e2f1f 5f5a8e215d 4b6c07078d"
_ROTATED = "ce603ae3ca 86ec6afe1b ddf09c1d98 e0733c7041 cec2d73694 a963762f00 5d1a6ebf69"
_POSE, _SEGMENT = "3ddef513fd", "ede7610c62"
_METRICS = "34d268e9ed 04b3b0823a c441edfb5c 189ac0164f 8830975113 3771a5ec73 d31c8f82dc dcfdfc1ab5"

KNOWN: dict[str, str | None] = {
    "forward": (
        "60c25a6fb5 f9bb7a9f50 e3ec38f830 86854c8669 f0b3fc3355 4a58c279f4 a17f6a7301 "
        "9b71180b2c 1549670a08"
    ),
    "get_pos_mask": (
        "bf20ae2777 44a2d44144 637b1745e7 2f2135972a 829c6372a3 d6cbe83fc9 44264f9451 b359617785"
    ),
    "select_topk_candidates": (
        "f4caf3fe3b ec995e016c 685bc49004 acc9b8892a 9f0a765e02 b04f977929 478cd81ba1"
    ),
    "select_highest_overlaps": (
        "8a88517a87 6f21f25903 6fc0f9e34d 6f33382915 03c2994c9c a093870be1 e1e8c16c0f bb45a282f9"
    ),
    "get_targets": "b173700837 0c4fb0dce3 14d6c5f5b2 90492be3f3 8e4345010a",
    "select_candidates_in_gts": f"{_UPRIGHT} {_ROTATED} {_POSE}",
    "super().select_candidates_in_gts": _UPRIGHT,
    "get_box_metrics": f"{_METRICS} {_SEGMENT}",
    "super().get_box_metrics": _METRICS,
    # Ours calls these as stock does.
    **dict.fromkeys(["bbox_iou", "xywh2xyxy", "xywhr2xyxyxyxy", "xyxy2xywh"]),
}

#: There, ours relies on the IoU being 0 for boxes that do not overlap.
BEFORE_8_0_52 = {**KNOWN, "bbox_iou": "64af506157"}

#: The releases' own overlaps, which keep no state, and so may run twice in a trial.
IOU_METHODS = {
    "iou_calculation": "1e21071bbc 8aa6062694",
    "pair_overlaps": "b377dd90c0 7d1afbb6d8 c7b922f5c7 eb60992e24",
}
IOU_FUNCTIONS = {
    "bbox_iou": "64af506157 44b4f043c8 d7ed9f2a61 84a4acc8a1",
    "probiou": "4369792923 3d523e5a3d a96239634f",
    "_get_covariance_matrix": "e52bef80aa 659eb039ff c5c06e45cd",
    **dict.fromkeys(["autocast", "crop_mask"]),
}

#: `nms_rotated` from 8.0.235, and `TorchNMS.fast_nms` from 8.3.190.
NMS = {
    "nms": "ae23366741 8e0766a9bb 54d31f8f5b 7b27e910ab 9bcf808fd4 cc871a58ec",
    "batch_probiou": "b155e0c142 58d9de131b c3ab00147e",
    "_get_covariance_matrix": IOU_FUNCTIONS["_get_covariance_matrix"],
}
