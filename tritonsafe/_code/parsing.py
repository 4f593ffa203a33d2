"""Parsing Python while other threads may be doing the same."""

from __future__ import annotations

import ast
import gc
from typing import Any


def parse(text: str | bytes, filename: str = "<unknown>", mode: str = "exec") -> Any:
    """`ast.parse`. In Python 3.11 that fails if a garbage collection lets another parse begin."""
    has_paused = False
    try:
        while True:
            try:
                return ast.parse(text, filename, mode)
            except SystemError as error:
                if "recursion depth mismatch" not in str(error):
                    raise
                if gc.isenabled():
                    has_paused = True
                    gc.disable()
    finally:
        if has_paused:
            gc.enable()
