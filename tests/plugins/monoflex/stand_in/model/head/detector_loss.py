"""A stand-in for MonoFlex's loss, with its faults. See ../../../README.md."""

import pdb

import torch


class Loss_Computation:
    heatmap_type = "centernet"
    separate_trunc_offset = True
    compute_corner_loss = pred_direct_depth = compute_keypoint_corner = False
    corner_with_uncertainty = compute_keypoint_depth_loss = compute_weighted_depth_loss = False

    def __init__(self, cfg):
        self.loss_weights = {"hm_loss": 0.5}
        self.key2channel = {"box": slice(0, 4), "offset": slice(4, 6), "rest": slice(6, 12)}
        self.anno_encoder = lambda rows: rows.reshape(len(rows), -1, 3)

    def cls_loss_fnc(self, predicted, heatmaps):
        return (predicted - heatmaps).square().sum(), (heatmaps == 1).sum()

    def prepare_targets(self, targets):
        names = ("hm", "reg_mask", "trunc_mask", "2d_bboxes")
        fields = {name: torch.stack([t.get_field(name) for t in targets]) for name in names}
        return fields.pop("hm"), fields

    def prepare_predictions(self, targets_variables, predictions):
        present = targets_variables["reg_mask"].bool()
        images = torch.arange(len(present))[:, None].expand_as(present)[present]
        rows = predictions["reg"].mean((2, 3))[images.to(present.device)]
        found = {name: rows[:, channels] for name, channels in self.key2channel.items()}
        found["rest"] = self.anno_encoder(found["rest"])
        return found, {name: field[present] for name, field in targets_variables.items()}

    def __call__(self, predictions, targets):
        extras = (self.compute_corner_loss, self.pred_direct_depth, self.compute_keypoint_corner)
        extras += (self.corner_with_uncertainty, self.compute_keypoint_depth_loss)
        assert self.separate_trunc_offset and not any((*extras, self.compute_weighted_depth_loss))
        heatmaps, fields = self.prepare_targets(targets)
        found, wanted = self.prepare_predictions(fields, predictions)
        total, peaks = self.cls_loss_fnc(predictions["cls"], heatmaps)

        has_area = (wanted["2d_bboxes"][:, 2:] > wanted["2d_bboxes"][:, :2]).all(1)
        num_reg_2D, trunc_mask = has_area.sum(), wanted["trunc_mask"].bool()
        if num_reg_2D > 0:
            reg_2D_loss = iou_2D = found["box"][has_area].abs()
            box_loss, overlap = reg_2D_loss.mean(), iou_2D.mean()
        offset_3D_loss = found["offset"].abs().sum(1)
        losses = {
            "hm_loss": self.loss_weights["hm_loss"] * total / peaks.clamp(1),
            "bbox_loss": box_loss,
            "dims_loss": found["rest"][:, 0].mean(),
            "orien_loss": found["rest"][:, 1].mean(),
            "offset_loss": offset_3D_loss[~trunc_mask].mean(),
            "trunc_offset_loss": offset_3D_loss[trunc_mask].sum(),
        }
        if not sum(losses.values()).isfinite():
            pdb.set_trace()
        logged = {name: value.item() for name, value in losses.items()}
        return losses, {"2D_IoU": overlap.item(), "3D_IoU": 0.0, **logged}
