"""mmrotate 0.3. Its `MaxIoUAssigner` is mmdet's, and the mmdet plugin knows its IoU."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.mmrotate import patches

    return patches.plugin


plugin = LazyPlugin("mmrotate", _load, modules=["mmrotate"])
