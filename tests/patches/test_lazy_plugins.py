"""A plugin that is loaded late must do all that it would have done if loaded with torch."""

import pytest

from support import processes

LAZY = """
from tritonsafe import LazyPlugin, Plugin, Replace
from tritonsafe.plugin import expect

def load():
    print("loaded")
    patch = Replace("net.parts:f", "why", lambda stock, x: stock(x) + 1, expect(params="x"))
    return Plugin("lazy", [patch], images=lambda boxes: [("a.jpg", boxes)])

plugin = LazyPlugin("lazy", load, modules=["net"])
"""
NET = {
    "net/__init__.py": """
        from net import parts
        import functools
        parts.f = functools.partial(parts.f)
    """,
    "net/parts.py": "import torch\ndef f(x): return x",
}
STAND_IN = "m = sys.modules['net'] = type(sys)('net'); m.__path__ = ['net']"


@pytest.fixture
def run(tmp_path):
    processes.write(tmp_path, NET)
    processes.install_plugin(tmp_path, "lazy", LAZY)
    return lambda code: processes.python("-c", f"import sys; {code}", cwd=tmp_path)


def test_it_is_not_loaded_without_its_codebase(run):
    assert run("import torch").stdout == ""


@pytest.mark.parametrize(
    "first", ["import torch", "pass", f"import torch; {STAND_IN}", f"{STAND_IN}; import torch"]
)
def test_a_module_is_patched_before_its_package_goes_on(run, first):
    done = run(f"{first}; import net.parts; print(net.parts.f(1))")
    assert done.stdout == "loaded\n2\n"


def test_it_names_images_though_its_codebase_has_another_name(run):
    done = run("import torch, tritonsafe.plugin as p; p.report_repair('view', 'why', boxes=9)")
    assert "Image: a.jpg (9 boxes)" in done.stderr


def test_one_that_cannot_be_loaded_leaves_the_others_labels(run, tmp_path):
    broken = "from tritonsafe import *\nplugin = LazyPlugin('a', lambda: 1 / 0, modules=['os'])"
    reader = "from tritonsafe import *\nplugin = Plugin('b', [], labels=lambda _: str)"
    processes.install_plugin(tmp_path, "a", broken)
    processes.install_plugin(tmp_path, "b", reader)
    done = run("import torch, tritonsafe.experimental as e; print(e.label_reader([])(7))")
    assert done.stdout == "7\n" and "plugin a is off" in done.stderr
