"""Image files in a framework that checks none, and so stops when it comes to a bad one."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from tritonsafe._scan import console, images
from tritonsafe._scan.findings import FATAL, MISREAD, Cause, Log


def _differs(real: Sequence[float], stated: Sequence[float]) -> bool:
    """Swapped sides pass, since only some readers heed a photo's orientation."""
    return all(side > 0 for side in (*real, *stated)) and sorted(real) != sorted(stated)


def check(
    names: list[str], paths: list[str], stated: np.ndarray | None, framework: str, log: Log
) -> np.ndarray:
    """Returns the files' widths and heights. `stated` has those that the labels give."""
    file_sizes = np.zeros((len(paths), 2))
    with console.progress("images", len(paths), "files") as bar:
        for index, (name, path) in enumerate(zip(names, paths)):
            bar.update()
            header = images.inspect(path)
            file_sizes[index] = header.size
            if header.fault:
                log.add(Cause(FATAL, header.fault, [framework]), name, path)
            elif stated is not None and _differs(header.size, stated[index].tolist()):
                reason = "the image is not of the size that its labels give"
                sizes = "{:g} x {:g} in place of {:g} x {:g}".format(*header.size, *stated[index])
                log.add(Cause(MISREAD, reason, [framework]), name, path, [sizes])
    return file_sizes
