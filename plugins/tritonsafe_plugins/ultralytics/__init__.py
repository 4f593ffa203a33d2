"""ultralytics, from its loader to its predictions, and its fork DocLayout-YOLO."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.ultralytics import patches

    return patches.plugin


def _load_doclayout() -> Plugin:
    from tritonsafe_plugins.ultralytics import patches

    return patches.doclayout


plugin = LazyPlugin("ultralytics", _load, modules=["ultralytics"])
doclayout = LazyPlugin("doclayout-yolo", _load_doclayout, modules=["doclayout_yolo"])
