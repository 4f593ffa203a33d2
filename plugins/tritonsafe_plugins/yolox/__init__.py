"""YOLOX, and pixeltable-yolox, whose head is `YoloxHead`. Their boxes are a centre and a size."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.yolox import patches

    return patches.plugin


plugin = LazyPlugin("yolox", _load, modules=["yolox"])
