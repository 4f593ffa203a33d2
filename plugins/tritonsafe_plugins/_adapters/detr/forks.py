"""Finding a DETR's matcher, diagonals, decoder and `reduce_dict` in a module of the user's."""

from __future__ import annotations

import ast
from typing import Iterator

from tritonsafe._patches import selection
from tritonsafe._patches.expect import mentioned
from tritonsafe._patches.types import Later, Patch, Replace
from tritonsafe_plugins import denoising, hungarian, paired

#: These have plugins of their own, though they too may be checkouts.
_OTHERS = "mmdet", "rfdetr", "transformers", "ultralytics"

_MASKS = {"attn_mask", "self_attn_mask", "tgt_mask"}

_OTHER_KEYS = "a rank with no objects has fewer losses, which hangs the job"
_REDUCE = Later("tritonsafe_plugins._ranks.losses:reduce_dict")


def _functions(tree: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    """Each with its class's name and a dot, or with nothing."""
    for node in tree.body:
        owner, body = (
            (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
        )
        yield from ((owner, x) for x in body if isinstance(x, ast.FunctionDef))


def _reduces_over_all_ranks(function: ast.FunctionDef) -> bool:
    calls = (x for x in ast.walk(function) if isinstance(x, ast.Call))
    own = [x for x in calls if "all_reduce" in mentioned(x.func)]
    return len(own) == 1 and len(own[0].args) < 3 and all(x.arg == "op" for x in own[0].keywords)


def patches(module: str, tree: ast.Module) -> list[Patch]:
    found: list[Patch] = []
    for owner, function in () if module.partition(".")[0] in _OTHERS else _functions(tree):
        target, words = f"{module}:{owner}{function.name}", mentioned(function)
        parameters = [x.arg for x in function.args.args]
        is_forward = owner and function.name in ("forward", "__call__") and len(parameters) > 2
        # Only a cost of the whole batch has to be split.
        if is_forward and {"linear_sum_assignment", "split"} <= words:
            found.append(hungarian(target))
        elif is_forward and "Decoder" in owner and "layers" in words:
            has_points = any("ref" in name and "points" in name for name in parameters)
            found += [denoising(target)] * bool(has_points and _MASKS.intersection(parameters))
        elif function.name == "reduce_dict" and parameters and not owner:
            is_known = {"sorted", "stack"} <= words and _reduces_over_all_ranks(function)
            found += [Replace(target, _OTHER_KEYS, _REDUCE)] * is_known
        row = paired(target)
        found += [row] * bool(selection.diagonals(function, row.producer, row.consumer))
    return found
