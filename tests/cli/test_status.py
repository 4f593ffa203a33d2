"""The verdicts, for plugins by others. Those for real frameworks are with each plugin's tests."""

import json
import os
import sys

import pytest

import tritonsafe
from support import processes
from tritonsafe._cli.uncovered import FRAMEWORKS as WITHOUT_PLUGINS

CODEBASE = """
    import torch

    __version__ = "1.2"

    def nearest(points, centres):
        return (points[:, None] - centres).abs().arg{}(1)

    def loss(x):
        return x.view(0, -1)

    class Head:
        def forward(self, x):
            return x.view(0, -1)
"""

PLUGIN = """
    import torch
    from tritonsafe import *
    from tritonsafe.plugin import *

    class Nearest(Substitute):
        op = "nearest"
        def __init__(self, installed): self.installed = installed
        def code(self): return {{"nearest": self.installed}}
        def stock(self, *args): return self.installed(*args)
        def ours(self, points, centres): return (points[:, None] - centres).abs().argmin(1)
        def stock_bytes(self, *args): return 1000
        def probes(self): yield torch.arange(9.0), torch.tensor([1.0, 3, 7])

    def guard(name, check=None):
        return Guard("{name}:" + name, "why", check)

    def nearest(name):
        return Replace("{name}:" + name, "why", lambda stock, *args: stock(*args), substitute=Nearest)

    changed = expect(params="other")
    plugin = Plugin("{name}", {arguments})
"""

KNOWN = "Use a release of mixed that its plugin knows, with that code unchanged."

PLUGINS = {
    "whole": """[
        guard("Head.forward"), guard("Head._forward"), guard("loss", changed), guard("Later.forward"),
        Guard("whole.later:f", "why"), nearest("nearest"),
    ], needs=[("Head._forward", "Head.forward"), ("Later.forward", None), ("f", None), "nearest"]""",
    "mixed": """[
        guard("Head.forward"), guard("Head.renamed"), guard("loss", changed), guard("old"), guard("older"),
        nearest("nearest"), guard("Off.forward"),
    ], needs=["Head.forward", ("Head.renamed", None), ("loss", None), ("old", "older"), "nearest"]""",
    "moved": "[Guard('moved.gone:loss', 'why')]",
    "broken": "[guard('loss')], lambda: 'Build its ops.'",
    "off": "[guard('loss')]",
    "elsewhere": "[Guard('elsewhere.heads:loss', 'why'), Guard('simple:Head.forward', 'why')]",
    "mended": "[guard('loss', lambda _: 'it has no such fault')], needs=[]",
    "simple": "[guard('loss')]",
    "crashes": "[guard('loss')]",
    "leaves": "[guard('loss')]",
    "hangs": "[guard('loss')]",
    "first": "[guard('loss')]",
    "second": "[guard('loss')]",
    "unloadable": r"exit('no luck \x1b[2J')",
}
ON_THEIR_OWN = {"hangs", "first", "second"}
QUICK = "detectron2,mmdet,mmrotate,mmyolo,sam,super-gradients,torchvision,ultralytics,yolox"
FRAMEWORKS = [*QUICK.replace("-", "_").split(","), "segment_anything", "sam2", "utils"]


def install(folder, *names):
    for name in names:
        source = PLUGIN.format(name=name, arguments=PLUGINS[name])
        processes.install_plugin(folder, f"{name}_plugin", source)
    files = {
        "whole.py": CODEBASE.format("min"),
        "mixed.py": CODEBASE.format("max"),
        "moved/__init__.py": "",
        "broken.py": "raise ImportError('no ops')",
        "off.py": "open('imported', 'w')",
        "mended.py": CODEBASE.format("min"),
        "simple.py": CODEBASE.format("min"),
        "crashes.py": "import os; os._exit(7)",
        "leaves.py": "import os; os._exit(0)",
        "hangs.py": "import time; time.sleep(1000)",
        "elsewhere/README.md": "A clone, and no package.",
    }
    return processes.write(folder, files)


def status(folder, *options, first="pass", flags=(), **variables):
    code = f"import sys; {first}; from tritonsafe._cli.main import main; main(sys.argv[1:])"
    variables.setdefault("TRITONSAFE_DISABLE", QUICK)
    return processes.python(*flags, "-c", code, "status", *options, cwd=folder, **variables).stdout


def verdicts(shown):
    return {verdict.pop("framework"): verdict for verdict in json.loads(shown)["verdicts"]}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = install(tmp_path_factory.mktemp("status"), *set(PLUGINS) - ON_THEIR_OWN)
    disabled = f"{QUICK},off,Off.forward"
    shown = status(folder, "--json", first="import mended, simple", TRITONSAFE_DISABLE=disabled)
    assert not (folder / "imported").exists()
    return verdicts(shown)


def test_patches_for_other_releases_are_no_gap_and_unknown_code_is_still_rescued(found):
    (reason,) = found["whole"].pop("reasons")
    assert reason.startswith("nearest is still rescued, but has no fast path, because the")
    assert found["whole"] == {
        "packages": {"whole": "1.2"},
        "verdict": "protected",
        "action": None,
    }


def test_each_gap_is_named_with_its_cause(found):
    assert (found["mixed"]["verdict"], found["mixed"]["action"]) == ("partly protected", KNOWN)
    assert found["mixed"]["reasons"] == [
        "No protection in Head.renamed: the patch does not suit this code: mixed has no Head.renamed",
        "No protection in loss: the patch does not suit this code: its parameters are (x), not (other)",
        "No protection in old, older: it is not where the plugin expects it",
        "No protection in nearest: it cannot be rescued, because the installed code follows rules of its own",
        "No protection in Off.forward: TRITONSAFE_DISABLE switches it off",
    ]


@pytest.mark.parametrize(
    ("name", "reason", "action"),
    [
        ("moved", "is not in this release", "Use a release of moved"),
        ("broken", "It cannot be imported: ImportError: no ops", "Build its ops."),
        ("crashes", "the process ended with exit status 7", "Mend the installation"),
        ("leaves", "the process ended with exit status 0", "Mend the installation"),
        ("off", "TRITONSAFE_DISABLE switches it off", "Take it out of TRITONSAFE_DISABLE"),
        ("unloadable_plugin", "raised SystemExit: no luck", "Report that error"),
    ],
)
def test_not_protected(found, name, reason, action):
    (given,) = found[name]["reasons"]
    assert found[name]["verdict"] == "not protected"
    assert reason in given and found[name]["action"].startswith(action)


def test_only_an_installed_framework_has_one(found):
    """As with mmcv alone, a module that `elsewhere` patches is there without the framework."""
    assert not {"elsewhere", "torch", "monoflex", "yolov5"} & set(found)


def test_a_release_without_the_fault_needs_no_patch(found):
    assert found["mended"]["verdict"] == found["simple"]["verdict"] == "protected"
    assert found["mended"]["reasons"] == ["No patch is needed: it has no such fault"]


def test_the_text_opens_with_the_verdicts_and_holds_no_escape(tmp_path):
    folder = install(tmp_path, "simple", "unloadable")
    shown = status(folder, first="import simple", TRITONSAFE_ON_REPAIR="raise")
    assert shown.startswith(
        "simple: not protected\n"
        "  TRITONSAFE_ON_REPAIR=raise stops a run where a repair would be made\n"
        "  To do: Unset TRITONSAFE_ON_REPAIR.\n"
    )
    assert r"no luck \x1b[2J" in shown and "\x1b" not in shown and "applied" not in shown
    assert shown.splitlines()[-2].startswith("device: ") and "--verbose" in shown.splitlines()[-1]


def test_a_hook_that_did_not_run(tmp_path):
    folder, path = install(tmp_path, "simple"), os.pathsep.join(sys.path)
    shown = status(folder, "--json", first="import simple", flags=["-S"], PYTHONPATH=path)
    found = verdicts(shown)["simple"]
    assert found["verdict"] == "not protected" and "`import tritonsafe`" in found["action"]


def test_everything_disabled(tmp_path):
    shown = status(install(tmp_path, "off"), "-v", TRITONSAFE_DISABLE=1)
    assert "off: not protected\n  TRITONSAFE_DISABLE switches everything off\n" in shown
    assert "plugins: none, because TRITONSAFE_DISABLE is set" in shown
    assert "settings: disable=True, " in shown


def test_no_framework(tmp_path):
    shown = status(tmp_path, first=f"sys.modules.update(dict.fromkeys({FRAMEWORKS}))")
    assert shown.startswith("No framework ") and "`tritonsafe run train.py`" in shown


CHILDREN = "from tritonsafe._cli import children"

#: Each is noisy, leaves a folder behind, and breaks if the other has been imported in its process.
RIVAL = """
    import os, sys, tempfile, time, torch
    print("noise"), os.write(2, b"noise")
    open(__name__ + ".began", "w").write(tempfile.mkdtemp())
    assert not {{"first", "second"}} <= set(sys.modules)
    {}
    def loss(x):
        return x.view(0, -1)
"""


def rivals(folder, line="pass"):
    install(folder, "first", "second")
    return processes.write(folder, dict.fromkeys(["first.py", "second.py"], RIVAL.format(line)))


def assert_both_protected(shown):
    found = verdicts(shown)
    assert [found[name]["verdict"] for name in ("first", "second")] == ["protected"] * 2, found


@pytest.mark.parametrize("method", ["children._start_method()", "'spawn'"])
def test_each_framework_is_imported_apart_and_leaves_nothing(tmp_path, method):
    first = f"{CHILDREN}; children._start_method = {method}.lower"
    assert_both_protected(status(rivals(tmp_path), "--json", first=first))
    assert not os.path.exists((tmp_path / "first.began").read_text())


def test_frameworks_are_imported_side_by_side(tmp_path):
    waits = "while not all(map(os.path.exists, ['first.began', 'second.began'])): time.sleep(0.01)"
    first = f"{CHILDREN}; children._cores = lambda: 4; children._TIMEOUT_SECONDS = 120"
    assert_both_protected(status(rivals(tmp_path, waits), "--json", first=first))


@pytest.mark.needs("linux")
def test_torch_is_imported_once_and_asked_for_no_gpu_before_the_frameworks_are(tmp_path):
    """A forked process could not use CUDA after that."""
    first = (
        "import torch; torch.asked = []; torch.cuda.is_available = lambda: torch.asked.append(1)"
    )
    folder = rivals(tmp_path, "assert torch.asked == []")
    assert_both_protected(status(folder, "--json", first=first))


def test_an_import_that_hangs_is_ended(tmp_path):
    first = f"{CHILDREN}; children._TIMEOUT_SECONDS = 1"
    shown = status(install(tmp_path, "hangs"), first=first)
    assert "hangs: not protected\n  It cannot be imported: it took over 1 s\n" in shown


def install_uncovered(folder, *modules):
    for module in modules:
        package, path = module.partition(".")[0], module.replace(".", "/")
        source = "open('imported', 'w')"
        processes.write(folder, {f"{package}/__init__.py": source, f"{path}.py": source})
    return folder


def test_a_framework_with_no_plugin_is_not_covered_and_not_imported(tmp_path):
    install_uncovered(tmp_path, *(framework.module for framework in WITHOUT_PLUGINS))
    processes.write(tmp_path, {"effdet-0.4.dist-info/METADATA": "Name: effdet\nVersion: 0.4\n"})
    found = json.loads(status(tmp_path, "--json"))
    listed = {entry["framework"]: entry for entry in found["not_covered"]}
    assert list(listed) == [framework.name for framework in WITHOUT_PLUGINS]
    assert not (tmp_path / "imported").exists()
    assert "not covered" not in [x["verdict"] for x in found["verdicts"]]  # as in version 1
    assert {"LibreYOLO", "lightly-train", "Mask2Former", "MONAI", "SAM 3"} <= set(listed)
    effdet = listed["effdet"]
    assert (effdet["verdict"], effdet["packages"]) == ("not covered", {"effdet": "0.4"})
    assert "batch is still named" in effdet["reasons"][-1]
    assert "`tritonsafe run --guard effdet train.py`" in effdet["action"]
    assert "What it calls in mmdet" in listed["mmdet3d"]["reasons"][1]
    assert "tritonsafe run" not in str(listed["PaddleDetection"])


def test_a_plugin_takes_the_line_away_and_a_namesake_has_none(tmp_path):
    modules = "effdet.anchors", "nanodet.model", "yolov6.models", "object_detection.mine"
    install_uncovered(tmp_path, *modules)
    for name, patches in {"mine": "[Guard('effdet.anchors:f', 'why')]", "NanoDet": "[]"}.items():
        source = f"from tritonsafe import *\nplugin = Plugin('{name}', {patches})"
        processes.install_plugin(tmp_path, f"{name}_plugin", source)
    copied = "def reduce_dict(losses): dist.all_reduce(torch.stack(sorted(losses)))"
    shown = status(processes.write(tmp_path, {"yolov6/comm.py": copied}), "-v")
    assert "yolov6.comm:reduce_dict" in shown
    assert [x for x in shown.splitlines() if x.endswith("not covered")] == ["YOLOv6: not covered"]


def test_nothing_is_promised_of_an_uncovered_framework_while_everything_is_off(tmp_path):
    shown = status(install_uncovered(tmp_path, "effdet.anchors"), TRITONSAFE_DISABLE=1)
    assert "effdet: not covered" in shown and "still named" not in shown


@pytest.mark.parametrize("needs", [["los"], [("loss", "other")], [(None,)], "loss"])
def test_needs_must_name_patches(needs):
    with pytest.raises(ValueError, match="needs must name the targets of patches"):
        tritonsafe.Plugin("one", [tritonsafe.Guard("one:loss", "why")], needs=needs)
