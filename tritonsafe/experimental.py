"""What the built-in plugins use besides `tritonsafe.plugin`. **None of it is stable yet.**

Any release may change these names, so a plugin that uses them should pin tritonsafe's version.
docs/contributing.md is the guide.
"""

from __future__ import annotations

from typing import Any

from tritonsafe._code.callers import Recalled, callers, scopes, variables, variables_of
from tritonsafe._code.changes import functions_of, is_replaced
from tritonsafe._code.source import definition
from tritonsafe._dispatch import limits, random_state
from tritonsafe._dispatch.memory import fits
from tritonsafe._dispatch.modes import is_intercepted, is_plain
from tritonsafe._errors import has_note
from tritonsafe._ops.block_cost import BLOCK_COST
from tritonsafe._ops.fused import DYNAMIC_K, FCOS, TASK_ALIGNED
from tritonsafe._ops.masks import mask_overlaps
from tritonsafe._patches.expect import NO_PATCH, Check, mentioned
from tritonsafe._patches.fallback import tensors_in
from tritonsafe._patches.hooks import FirstOf
from tritonsafe._patches.pieces.chunking import (
    map_pieces,
    pad_to_safe_length,
    risky_lengths,
    run_in_pieces,
    safe_length,
    scratch_bytes,
    split_rows,
)
from tritonsafe._patches.pieces.joining import allocate_result, join_pieces
from tritonsafe._patches.pieces.rows import Rows, take_rows
from tritonsafe._patches.plugins import LabelReader, Labels
from tritonsafe._patches.replacing import unwatched, with_fallback
from tritonsafe._patches.rescue import OWN_CODE, Workload, stock_or_rescue
from tritonsafe._patches.runner.call import Call, stock_on_piece
from tritonsafe._patches.runner.implementation import Implementation, fused
from tritonsafe._patches.runner.recognizer import KnownCode, Recognizer, RuleSet, Traits
from tritonsafe._patches.runner.reimplement import reimplement
from tritonsafe._patches.runner.running import Example, Runner
from tritonsafe._patches.selection import diagonals, occurrences
from tritonsafe._patches.types import Diagonals, Patch
from tritonsafe._reporting import images, log
from tritonsafe_kernels.errors import ignoring, is_out_of_memory, reraise_interruption

__all__ = [  # noqa: RUF022
    # Rows
    "Check",
    "Diagonals",
    "FirstOf",
    "NO_PATCH",
    "Patch",
    "reimplement",
    "unwatched",
    "with_fallback",
    "reduce_dict_patches",
    # The runner
    "Call",
    "Example",
    "Implementation",
    "KnownCode",
    "Recognizer",
    "RuleSet",
    "Runner",
    "Traits",
    "fused",
    "stock_on_piece",
    # The rescue
    "OWN_CODE",
    "Workload",
    "fits",
    "limits",
    "stock_or_rescue",
    # The chunker
    "Rows",
    "allocate_result",
    "join_pieces",
    "map_pieces",
    "pad_to_safe_length",
    "risky_lengths",
    "run_in_pieces",
    "safe_length",
    "scratch_bytes",
    "split_rows",
    "take_rows",
    "tensors_in",
    # Kernels that are not public ops
    "BLOCK_COST",
    "DYNAMIC_K",
    "FCOS",
    "TASK_ALIGNED",
    "is_intercepted",
    "is_plain",
    "mask_overlaps",
    # Reading installed code
    "definition",
    "diagonals",
    "functions_of",
    "is_replaced",
    "mentioned",
    "occurrences",
    # Naming samples
    "LabelReader",
    "Labels",
    "Recalled",
    "callers",
    "images",
    "label_reader",
    "scopes",
    "variables",
    "variables_of",
    # Errors, the log and random numbers
    "has_note",
    "ignoring",
    "is_out_of_memory",
    "log",
    "random_state",
    "reraise_interruption",
]


def label_reader(data_set: Any) -> LabelReader | None:
    """For a data set that wraps another: the inner one's, from whichever plugin knows it."""
    from tritonsafe._data import labels  # importing a framework need not load the loader's hooks

    return labels.label_reader(data_set)


def reduce_dict_patches(target: str, all_reduce: str) -> list[Patch]:
    """For a function that averages a dict of losses by calling the expression `all_reduce`."""
    from tritonsafe._ddp import losses  # nor need it load DDP's

    return losses.patches(target, all_reduce)
