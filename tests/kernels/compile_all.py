"""Prints, as JSON, the facts about each call in `launches` when compiled for the target given."""

import importlib
import json
import pkgutil
import sys

import launches
from support.compiler import compiled_kernels, facts

if __name__ == "__main__":
    found = {}
    for module in pkgutil.iter_modules(launches.__path__):
        family = importlib.import_module(f"launches.{module.name}")
        counts = family.KERNELS_PER_CALL
        for name, launch in family.LAUNCHES.items():
            with compiled_kernels(sys.argv[1]) as kernels:
                launch(37)
                first = list(kernels)
                for size in (1, 16, 48):
                    launch(size)
            found[name] = {
                "kernels": [*map(facts, first)],
                "expected": counts[name] if isinstance(counts, dict) else counts,
                "first variants": len({k.asm["ttir"] for k in first}),
                "variants": len({k.asm["ttir"] for k in kernels}),
            }
    print(json.dumps(found))
