import torch


class ComputeLoss:
    def __init__(self):
        self.hyp = {"anchor_t": 4.0}

    def build_targets(self, p, targets):
        """The image, row and column of each box that is not too long."""
        targets = targets[targets[:, 4] < targets[:, 5] * self.hyp["anchor_t"]]
        side = targets.new_full((), p[0].shape[-1])
        cells = (targets[:, 2:4] * side).long().clamp_(0, side - 1)
        return targets[:, 0].long(), cells[:, 1], cells[:, 0]


class ComputeLossOTA:
    def build_targets(self, p, targets, imgs):
        """The level of each wide box, and the boxes."""
        if not len(targets):
            return [torch.zeros(0, device="cuda:0")], [torch.zeros(0, 6, device="cuda:0")]
        is_wide = targets[:, 4] > 0.1
        return [torch.zeros(len(targets))[is_wide]], [targets[is_wide]]
