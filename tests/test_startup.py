import importlib.util
import os
import re
import shutil

from support import processes


def modules(code, **variables):
    return set(
        processes.python(
            "-c", f"{code}; import sys; print(*sys.modules)", **variables
        ).stdout.split()
    )


def assert_not_loaded(module, loaded):
    assert importlib.util.find_spec(module), f"there is no {module}"
    assert module not in loaded


def test_the_hook_imports_only_modules_of_its_own():
    added = modules("pass") - modules("pass", TRITONSAFE_DISABLE=1)
    assert added == set()
    code = "import os, sys; before = set(sys.modules); import tritonsafe._startup as s; s.start(); print(*set(sys.modules) - before)"
    loaded = processes.python("-S", "-c", code, PYTHONPATH=processes.ROOT).stdout.split()
    assert {name.partition(".")[0] for name in loaded} == {"tritonsafe"}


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
    assert_not_loaded("tritonsafe._ops", modules("import torch"))


def test_disabled_means_no_activation_at_all():
    loaded = modules("import torch", TRITONSAFE_DISABLE=" True ")
    assert_not_loaded("tritonsafe._patches.activation", loaded)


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


def plugin_code(loaded):
    """The packages of which more is loaded than their `__init__.py`."""
    return {x.split(".")[1] for x in loaded if re.fullmatch(r"tritonsafe_plugins\.\w+\..+", x)}


def test_importing_torch_loads_no_plugins_code():
    assert plugin_code(modules("import torch")) == set()


def test_a_framework_loads_its_own_plugin_and_no_other(tmp_path):
    processes.write(tmp_path, {"sam2/utils/amg.py": "def mask_to_rle_pytorch(tensor): ..."})
    loaded = modules("import torch, sam2.utils.amg", PYTHONPATH=tmp_path)
    assert plugin_code(loaded) == {"common", "sam"}


def test_no_plugin_imports_a_package_that_torch_has_not():
    """One is loaded before its framework runs, and must not change the order of that one's imports."""
    loaded = modules("import torch, tritonsafe; tritonsafe.status()") - modules("import torch")
    assert "tritonsafe_plugins.ultralytics.patches" in loaded
    assert not {x.partition(".")[0] for x in loaded} & {"cv2", "PIL", "scipy", "torchvision"}


def test_a_loader_works_though_its_patch_can_no_longer_be_loaded():
    code = "import sys, torch; sys.modules['tritonsafe._patches.replacing'] = None; print(*torch.utils.data.DataLoader([1, 2], 2))"
    done = processes.python("-c", code)
    assert done.stdout == "tensor([1, 2])\n" and "default_collate is not patched" in done.stderr


def test_plugins_are_found_in_eggs_and_zip_files_and_hide_their_later_copies(tmp_path):
    source = "from tritonsafe import Plugin\nplugin = Plugin({!r}, [])"
    folders = [
        processes.install_plugin(tmp_path / x, x, source.format(x))
        for x in ("zipped", "egg", "twice")
    ]
    shutil.make_archive(str(folders[0]), "zip", folders[0])
    (folders[1] / "egg-1.0.dist-info").rename(folders[1] / "EGG-INFO")
    folders[:2] = tmp_path / "zipped.zip", folders[1].rename(tmp_path / "egg-1.0.egg")
    old = {
        "twice-0.9.dist-info/entry_points.txt": "[tritonsafe.plugins]\r\nold = gone:plugin [extra]\r\n"
    }
    path = os.pathsep.join(map(str, [*folders, processes.write(tmp_path / "later", old)]))
    code = "import torch, tritonsafe; print(*(x['name'] for x in tritonsafe.status()['plugins']))"
    names = set(processes.python("-c", code, PYTHONPATH=path).stdout.split())
    assert names & {"zipped", "egg", "twice", "old"} == {"zipped", "egg", "twice"}


def test_another_packages_malformed_metadata_stops_no_plugin(tmp_path):
    processes.install_plugin(tmp_path, "sound", "")
    broken = {
        "unrelated": b"[console_scripts]\nno equals sign\n",
        "related": b"[tritonsafe.plugins]\nno equals sign\n",
        "undecodable": b"[tritonsafe.plugins]\n\xff\n",
    }
    for name, text in broken.items():
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "entry_points.txt").write_bytes(text)
    (tmp_path / "broken.zip").write_text("not an archive")
    code = (
        "import sys; from tritonsafe._code import discovery; sys.path += ['broken.zip', None];"
        "print(*(x.name for x in discovery.entries('tritonsafe.plugins')))"
    )
    done = processes.python("-W", "error", "-c", code, cwd=tmp_path)
    assert {"sound", "torch"} <= set(done.stdout.split()) and done.stderr == ""
