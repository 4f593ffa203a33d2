"""Finding a DETR's matcher, diagonals, decoder and `reduce_dict` in a module of the user's."""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import Iterator

from tritonsafe.experimental import Patch, mentioned, reduce_dict_patches
from tritonsafe_plugins.common.detr import decoder
from tritonsafe_plugins.detr import diagonals, matcher

#: These have plugins of their own, though they too may be checkouts.
_OTHERS = "mmdet", "rfdetr", "transformers", "ultralytics"

_MASKS = {"attn_mask", "self_attn_mask", "tgt_mask"}


def _functions(tree: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    """Each with its class's name and a dot, or with nothing."""
    for node in tree.body:
        owner, body = (
            (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
        )
        yield from ((owner, x) for x in body if isinstance(x, ast.FunctionDef))


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def _for_reduce_dict(target: str, function: ast.FunctionDef) -> list[Patch]:
    """Only if it stacks its sorted losses, and has one all-reduce, which is over all the ranks."""
    calls = (x for x in ast.walk(function) if isinstance(x, ast.Call))
    own = [x for x in calls if "all_reduce" in mentioned(x.func)]
    if len(own) != 1 or not {"sorted", "stack"} <= mentioned(function):
        return []
    (call,), callee = own, _dotted(own[0].func)
    if "?" in callee or len(call.args) > 2 or any(x.arg != "op" for x in call.keywords):
        return []
    return reduce_dict_patches(target, all_reduce=callee)


def _is_of_boxes(function: ast.FunctionDef) -> bool:
    words = (*mentioned(function), *(x.arg for x in function.args.args))
    return any("box" in word.lower() for word in words if isinstance(word, str))


def patches(module: str, tree: ast.Module) -> list[Patch]:
    if module.partition(".")[0] in _OTHERS:
        return []
    found: list[Patch] = []
    for owner, function in _functions(tree):
        target, words = f"{module}:{owner}{function.name}", mentioned(function)
        parameters = [x.arg for x in function.args.args]
        is_forward = owner and function.name in ("forward", "__call__") and len(parameters) > 2
        # Only a cost of the whole batch has to be split.
        if is_forward and {"linear_sum_assignment", "split"} <= words:
            # Programs of every kind have a matcher, so only one of boxes is a sign of a DETR.
            found.append(replace(matcher.patch(target), announces=_is_of_boxes(function)))
        elif is_forward and "Decoder" in owner and "layers" in words:
            has_points = any("ref" in name and "points" in name for name in parameters)
            if has_points and _MASKS.intersection(parameters):
                found.append(decoder.patch(target))
        elif function.name == "reduce_dict" and parameters and not owner:
            found += _for_reduce_dict(target, function)
        if diagonals.is_in(function):
            found.append(diagonals.patch(target))
    return found
