"""torchvision: anchor matching, masks, empty targets and `batched_nms`."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.torchvision import patches

    return patches.plugin


plugin = LazyPlugin("torchvision", _load, modules=["torchvision"])
