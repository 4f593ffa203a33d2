"""The spread of boxes an image, as a picture. The only module that needs matplotlib."""

from __future__ import annotations

import io
import os
from pathlib import Path

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from tritonsafe._scan import console
from tritonsafe._scan.discovery import DataSet

#: For each kind of file, the field of its metadata that names the program which made it.
_MAKER_FIELDS = {".png": "Software", ".pdf": "Creator", ".svg": "Creator"}
_MAKER = "tritonsafe scan --plot"


def objection(path: Path) -> str | None:
    """Only an earlier plot is ever replaced, so no file of a data set can be."""
    if path.suffix.lower() not in _MAKER_FIELDS:
        return f"the name must end in one of {', '.join(_MAKER_FIELDS)}"
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        return "its folder is missing or cannot be written"
    if os.path.lexists(path):
        is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
        if not (is_readable and _MAKER.encode() in path.read_bytes()):
            return "it exists and is not an earlier plot; choose another name"
    return None


def _literal(name: str) -> str:
    """The end of `name`, with no mathtext, and what the font lacks spelled out."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    name = "".join(
        c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in console.printable(name)
    )
    return (name if len(name) <= 48 else f"...{name[-45:]}").replace("$", r"\$")


def draw(data: DataSet) -> Figure:
    """For each split, how many images have at least so many boxes."""
    figure = Figure(figsize=(9, 5.5), dpi=110, constrained_layout=True)
    axes = figure.subplots()
    curves, legends, most = [], [], 1
    for name, labels in data.splits.items():
        if not len(counts := labels.counts()):
            continue
        values, images = np.unique(counts, return_counts=True)
        at_least = np.cumsum(images[::-1])[::-1]
        x, y = np.append(0, values), np.append(len(counts), at_least)
        curves += axes.plot(x, y, drawstyle="steps-pre", marker="o", markevery=[len(values)])
        worst = _literal(labels.names[int(counts.argmax())])
        legends.append(f"{_literal(name)}: up to {values[-1]:,}, in {worst}")
        most = max(most, int(values[-1]))
    tallest = max(len(labels.names) for labels in data.splits.values())
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.set(yscale="log", xlim=(0, max(10, 1.5 * most)), ylim=(0.7, max(10, 1.5 * tallest)))
    axes.set(xlabel="boxes in an image", ylabel="images with at least that many")
    axes.set_title(f"{data.format.upper()} labels")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.0f}")
        axis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    # Given afterwards, since matplotlib drops a label that starts with an underscore.
    for text, legend in zip(axes.legend(curves, ["."] * len(curves)).get_texts(), legends):
        text.set(text=legend, size=9)
    return figure


def save(data: DataSet, path: Path) -> None:
    suffix, picture = path.suffix.lower(), io.BytesIO()
    with rc_context({"text.usetex": False}):
        draw(data).savefig(picture, format=suffix[1:], metadata={_MAKER_FIELDS[suffix]: _MAKER})
    partial = path.with_name(f".tritonsafe-{os.urandom(6).hex()}.tmp")
    try:
        partial.write_bytes(picture.getvalue())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
