"""MonoFlex: the loss on batches with no objects, only truncated ones, or only degenerate boxes."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.monoflex import patches

    return patches.plugin


plugin = LazyPlugin("monoflex", _load, modules=["model.head.detector_loss"])
