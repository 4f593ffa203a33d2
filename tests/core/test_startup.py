from support import processes


def modules(code, **variables):
    return set(
        processes.python(
            "-c", f"{code}; import sys; print(*sys.modules)", **variables
        ).stdout.split()
    )


def test_the_hook_imports_three_modules_of_its_own_and_nothing_else():
    added = modules("pass") - modules("pass", TRITONSAFE_DISABLE=1)
    assert added == set()
    code = "import os, sys; before = set(sys.modules); import tritonsafe._startup as s; s.start(); print(*set(sys.modules) - before)"
    loaded = processes.python("-S", "-c", code, PYTHONPATH=processes.ROOT).stdout.split()
    assert sorted(loaded) == ["tritonsafe", "tritonsafe._boot", "tritonsafe._startup"]


def test_the_hook_is_installed_once_however_often_it_runs():
    code = "import sys, tritonsafe._startup as s; s.start(); s.start(); print(repr(sys.meta_path).count('tritonsafe'))"
    assert processes.python("-c", code).stdout == "1\n"


def test_importing_torch_activates_and_imports_no_framework_and_no_triton():
    added = {
        name.partition(".")[0]
        for name in modules("import torch") - modules("import torch", TRITONSAFE_DISABLE=1)
    }
    assert "tritonsafe_plugins" in added
    assert not added & {"triton", "torchvision", "detectron2", "mmdet", "mmcv", "super_gradients"}


def test_activation_loads_no_op():
    assert [name for name in modules("import torch") if name.startswith("tritonsafe._ops")] == []


def test_disabled_means_no_activation_at_all():
    assert "tritonsafe._patches.activation" not in modules(
        "import torch", TRITONSAFE_DISABLE=" True "
    )


def test_warnings_as_errors():
    """Whatever torch itself does under this option, we add nothing."""
    stock, patched = (
        processes.python("-W", "error", "-c", "import torch", check=False, TRITONSAFE_DISABLE=off)
        for off in (1, 0)
    )
    assert (patched.returncode, bool(patched.stderr)) == (stock.returncode, bool(stock.stderr))


def test_looking_for_torch_does_not_disturb_it():
    code = """
import importlib.util, pathlib, sys
sys.path.append(pathlib.Path("not a string"))
assert importlib.util.find_spec("torch").loader.get_filename("torch").endswith("__init__.py")
import torch, tritonsafe
print(type(torch.__loader__).__name__, len(tritonsafe.status()["plugins"]) >= 8)
"""
    assert processes.python("-c", code).stdout == "SourceFileLoader True\n"
