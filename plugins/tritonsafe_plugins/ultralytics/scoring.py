"""Matching predictions to labels for a metric, given the IoUs of some predictions at a time."""

from __future__ import annotations

import numpy as np

from tritonsafe_plugins.common.memory import Array


class Claims:
    """Predictions take labels in turn, separately for each threshold that an IoU must reach.

    If it `is_greedy`, each takes the best label that is left. If not, it takes its best or none.
    """

    def __init__(self, labels: int, thresholds: Array, is_greedy: bool) -> None:
        self.thresholds, self.is_greedy = thresholds, is_greedy
        self.is_taken = np.zeros((labels, len(thresholds)), bool)

    def of(self, iou: Array) -> Array:
        """From `(labels, predictions)` to `(predictions, thresholds)`: the label taken, or -1."""
        every = np.arange(len(self.thresholds))
        taken = np.full((iou.shape[1], len(every)), -1)
        is_near = iou >= self.thresholds.min()
        for column in np.flatnonzero(is_near.any(0)):
            near = np.flatnonzero(is_near[:, column])
            offers = np.where(self.is_taken[near] & self.is_greedy, 0, iou[near, column, None])
            best = offers.argmax(0)
            wins = (offers[best, every] >= self.thresholds) & ~self.is_taken[near[best], every]
            taken[column, wins] = near[best[wins]]
            self.is_taken[near[best[wins]], every[wins]] = True
        return taken
