"""Helpers for the authors of plugins. docs/plugins.md is the guide."""

from tritonsafe._errors import Mismatch, add_note
from tritonsafe._labels import count_boxes
from tritonsafe._patches.expect import expect
from tritonsafe._ragged import explain_shapes
from tritonsafe._repairs import report_repair
from tritonsafe._verify import verify

__all__ = [
    "Mismatch",
    "add_note",
    "count_boxes",
    "expect",
    "explain_shapes",
    "report_repair",
    "verify",
]
