"""super-gradients: the loader's `collate_fn`, and the assigner of YOLO-NAS and PP-YOLOE."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.super_gradients import patches

    return patches.plugin


plugin = LazyPlugin("super-gradients", _load, modules=["super_gradients"])
