"""SAM and SAM 2: run-length encoding and masks at any size, and prompts with no boxes."""

from tritonsafe import LazyPlugin, Plugin


def _load() -> Plugin:
    from tritonsafe_plugins.sam import patches

    return patches.plugin


plugin = LazyPlugin("sam", _load, modules=["segment_anything", "sam2"])
