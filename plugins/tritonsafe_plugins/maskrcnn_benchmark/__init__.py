"""maskrcnn_benchmark and its forks: anchor matching, and the relaug fork's statistics."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.maskrcnn_benchmark import patches

    return patches.plugin


plugin = LazyPlugin("maskrcnn-benchmark", _load, modules=["maskrcnn_benchmark"])
