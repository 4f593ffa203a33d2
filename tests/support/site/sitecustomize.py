"""Runs at the start of each of the tests' fresh processes. It imports nothing of substance,
unless `TEST_GPU` asks for a simulated GPU.
"""

import atexit
import gc
import os
import sys

# Importing a framework makes millions of objects that stay. Searching them for cycles, again and
# again and once more at exit, is a third of a short process's time.
gc.set_threshold(100_000)
atexit.register(gc.freeze)


def _report(path, names):
    """Says which copy of each package this process has imported. See `support.releases`."""
    with open(path, "a", encoding="utf-8") as file:
        for name in names:
            if module := sys.modules.get(name):
                version = getattr(module, "__version__", "")
                file.write(f"{name}\t{version}\t{getattr(module, '__file__', '')}\n")


if "TEST_IMPORTS_FILE" in os.environ:
    atexit.register(_report, os.environ["TEST_IMPORTS_FILE"], os.environ["TEST_IMPORTS"].split())

if os.environ.get("TEST_GPU") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
    from support import simulated_gpu

    simulated_gpu.start(os.environ["TEST_GPU"])
