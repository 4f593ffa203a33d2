"""The rows of torchmetrics."""

from __future__ import annotations

from tritonsafe import Plugin

plugin = Plugin("torchmetrics", [])
