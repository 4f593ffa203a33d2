"""mmdet 3, the onedl fork and mmdet 2, which differ in where things are kept."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.mmdet import patches

    return patches.plugin


plugin = LazyPlugin("mmdet", _load, modules=["mmdet", "mmcv", "mmengine"])
