"""torchmetrics, whose `MeanAveragePrecision` encodes every mask that it is given."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.torchmetrics import patches

    return patches.plugin


plugin = LazyPlugin("torchmetrics", _load, modules=["torchmetrics"])
