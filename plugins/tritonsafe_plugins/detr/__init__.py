"""transformers, rfdetr, and the checkouts of DETR's family, which are known by their structure.

They copy their matchers and IoUs from each other, so they share this package and its known code.
"""

from __future__ import annotations

import ast
from typing import Any, Sequence

from tritonsafe import LazyPlugin, Plugin, Sites


def _load_transformers() -> Plugin:
    from tritonsafe_plugins.detr import transformers_patches

    return transformers_patches.plugin


def _load_rfdetr() -> Plugin:
    from tritonsafe_plugins.detr import rfdetr_patches

    return rfdetr_patches.plugin


def _load_family() -> Plugin:
    from tritonsafe_plugins.common import batches

    return Plugin("detr-family", [], images=batches.in_targets, structure=_SITES)


def _patches_in(module: str, tree: ast.Module) -> Sequence[Any]:
    from tritonsafe_plugins.detr import checkouts

    return checkouts.patches(module, tree)


_SITES = Sites(
    words=[
        "linear_sum_assignment .split(",
        "torch.diag( iou",
        "Decoder self.layers _mask points",
        "reduce_dict( all_reduce(",
    ],
    patches=_patches_in,
)

transformers = LazyPlugin("transformers", _load_transformers, modules=["transformers"])
rfdetr = LazyPlugin("rfdetr", _load_rfdetr, modules=["rfdetr"])
family = LazyPlugin("detr-family", _load_family, structure=_SITES)
