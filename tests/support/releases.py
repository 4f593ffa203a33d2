"""Holding each test to the releases that `--release` states, by what its processes imported."""

import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path

FRAMEWORKS = (
    *("torchvision", "detectron2", "mmdet", "mmrotate", "super_gradients"),
    *("ultralytics", "yolox", "mmyolo", "segment_anything", "sam2"),
    *("transformers", "rfdetr", "doclayout_yolo", "torchmetrics"),
)

#: The package behind each name that `needs` takes, where its release matters.
PACKAGES = {
    **{name: name for name in FRAMEWORKS},
    **dict.fromkeys(
        ("triton", "interpreter", "every_kernel", "match_kernel", "old_triton"), "triton"
    ),
}

#: For the test that is running, the release of each package that it needs.
expected = {}


def installed(package):
    """Its release as up to three numbers, read without importing it. It is `()` if there is none."""
    if importlib.util.find_spec(package) is None:
        return ()
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # a fork, which has a name of its own
        version = importlib.metadata.version(
            importlib.metadata.packages_distributions()[package][0]
        )
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def parse(text):
    """`name==release`, as a pair."""
    name, _, release = text.partition("==")
    if name not in {"torch", *PACKAGES.values()} or not release:
        raise ValueError(text)
    return name, release


def expect(needs, stated):
    """Only what a test needs is judged, since others make up a Triton or a framework."""
    expected.clear()
    if stated:
        packages = {"torch", *(PACKAGES[name] for name in needs if name in PACKAGES)}
        assert packages <= set(stated), f"no --release for {sorted(packages - set(stated))}"
        expected.update({name: stated[name] for name in packages})


def _version_beside(name, file):
    """For a package with no `__version__`: that of the metadata in the folder that it came from."""
    for folder in Path(file).parents[1].glob("*.dist-info"):
        distribution, _, version = folder.stem.partition("-")
        if distribution.lower().replace("_", "").startswith(name.replace("_", "")):
            return version
    return "with no version"


def assert_expected(name, version, file):
    """2.1 stands for 2.1.2 and 2.1.0+cpu, but not for 2.10."""
    version = version or _version_beside(name, file)
    assert re.match(rf"{re.escape(expected[name])}(?!\d)", version), (
        f"expected {name} {expected[name]}, but ran {name} {version}, from {file}"
    )


def check_this_process():
    for name in expected:
        if module := sys.modules.get(name):
            assert_expected(name, getattr(module, "__version__", ""), module.__file__)
