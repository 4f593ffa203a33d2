"""mmyolo: the YOLOv7 assigner of 0.2. Its batched assigners are listed only for `status`."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.mmyolo import patches

    return patches.plugin


plugin = LazyPlugin("mmyolo", _load, modules=["mmyolo"])
