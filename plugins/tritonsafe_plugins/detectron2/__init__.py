"""detectron2: anchor matching without the matrix, masks, and `nonzero` past INT_MAX."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.detectron2 import patches

    return patches.plugin


plugin = LazyPlugin("detectron2", _load, modules=["detectron2", "densepose"])
