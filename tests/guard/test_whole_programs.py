"""`TRITONSAFE_GUARD` and `tritonsafe run`."""

import json
import sys

import pytest

from support import processes

LOSS = """
    import torch
    def flatten():
        return tuple(torch.zeros(0, 2, 3).view(0, -1).shape)
"""


def run(folder, *args, **options):
    return processes.python("-m", "tritonsafe", "run", *args, cwd=folder, **options)


def test_the_variable_guards_packages_as_they_are_imported(tmp_path):
    top = "import torch\nSHAPE = torch.zeros(0, 5).view(0, -1).shape"
    processes.write(tmp_path, {"Yolo/__init__.py": top, "Yolo/loss.py": LOSS, "yolov2.py": LOSS})
    code = """
        import importlib, Yolo.loss, yolov2, tritonsafe
        print(Yolo.SHAPE[1], Yolo.loss.flatten(), importlib.reload(Yolo.loss).flatten())
        print(tritonsafe.status()["guarded_modules"])
        tritonsafe.deactivate()
        for function in (yolov2.flatten, Yolo.loss.flatten):
            try: function()
            except RuntimeError: print("stock")
        tritonsafe.activate()
        print(Yolo.loss.flatten())
    """
    done = processes.script(
        tmp_path, code, TRITONSAFE_GUARD=" yolo , absent", PYTHONDONTWRITEBYTECODE=""
    )
    assert done.stdout.splitlines() == [
        "5 (0, 6) (0, 6)",
        "['Yolo', 'Yolo.loss']",
        "stock",
        "stock",
        "(0, 6)",
    ]
    cached = list(tmp_path.rglob("loss*.pyc"))
    assert cached and not any(b"__tritonsafe__" in path.read_bytes() for path in cached)


def test_the_variable_set_from_python_before_torch_is_imported(tmp_path):
    processes.write(tmp_path, {"loss.py": LOSS})
    code = "import os; os.environ['TRITONSAFE_GUARD'] = 'loss'; import loss; print(loss.flatten())"
    assert processes.python("-c", code, cwd=tmp_path).stdout == "(0, 6)\n"


def test_a_guarded_package_that_uses_no_torch_imports_none(tmp_path):
    processes.write(tmp_path, {"plain.py": "def get(x, i): return x[i]"})
    code = "import plain, sys; print(plain.get('ab', 1), 'torch' in sys.modules)"
    assert (
        processes.python("-c", code, cwd=tmp_path, TRITONSAFE_GUARD="plain").stdout == "b False\n"
    )


def test_run_guards_the_script_its_tree_and_its_children(tmp_path):
    files = {
        "setup.py": "",
        "utils/loss.py": LOSS,
        "env/lib/site-packages/library.py": LOSS,
        "tools/child.py": "import torch\nprint('child', __name__, torch.zeros(0, 3).view(0, -1).shape[1])",
        "tools/train.py": """
            import multiprocessing, subprocess, sys, torch
            sys.path += [".", "env/lib/site-packages"]
            import library, utils.loss

            def work():
                print("worker", torch.zeros(0, 4).view(0, -1).shape[1], utils.loss.flatten(), flush=True)

            if __name__ == "__main__":
                print("main", torch.zeros(0, 5).view(0, -1).shape[1], "__tritonsafe__" in vars(library), flush=True)
                worker = multiprocessing.get_context("spawn").Process(target=work)
                worker.start()
                worker.join()
                subprocess.run([sys.executable, "tools/child.py"], check=True)
        """,
    }
    done = run(processes.write(tmp_path, files), "tools/train.py")
    assert done.stdout.splitlines() == ["main 5 False", "worker 4 (0, 6)", "child __main__ 3"]


FACTS = """
    import json, os, sys
    print(json.dumps([sys.argv, sys.path[0], __name__, os.path.abspath(__file__), __spec__, sys.modules["__main__"].__dict__ is globals()]))
    if "fail" in sys.argv:
        {}[sys.argv[0]]
    sys.exit(3)
"""


@pytest.mark.parametrize("args", [["--help", "-x", "a b", "--", "$HOME"], ["fail"]])
@pytest.mark.parametrize("as_child", [False, True])
def test_the_script_runs_as_under_python(args, as_child, tmp_path):
    parent = "import subprocess, sys\nsys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    processes.write(tmp_path, {"my tools/facts.py": FACTS, "parent.py": parent})
    plain = processes.python("my tools/facts.py", *args, cwd=tmp_path, check=False)
    guarded = run(tmp_path, *["parent.py"] * as_child, "my tools/facts.py", *args, check=False)
    assert (guarded.returncode, json.loads(guarded.stdout)) == (
        plain.returncode,
        json.loads(plain.stdout),
    )
    frames = [
        [line.split("facts.py")[-1] for line in done.stderr.splitlines() if "File" in line]
        for done in (guarded, plain)
    ]
    assert frames[0] == frames[1]


@pytest.mark.parametrize("flag", ["-I", *["-P"] * (sys.version_info >= (3, 11))])
def test_an_isolated_child_gains_nothing_on_its_path(flag, tmp_path):
    parent = "import subprocess, sys\nsys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    child = "import sys\nprint(sys.path)\nprint('__tritonsafe__' in globals())"
    processes.write(tmp_path, {"tools/child.py": child, "parent.py": parent})
    stock, _ = processes.python(flag, "tools/child.py", cwd=tmp_path).stdout.splitlines()
    assert run(tmp_path, "parent.py", flag, "tools/child.py").stdout.splitlines() == [stock, "True"]


def test_run_when_disabled_is_the_stock_program(tmp_path):
    processes.write(tmp_path, {"train.py": LOSS + "    flatten()"})
    assert "cannot reshape" in run(tmp_path, "train.py", TRITONSAFE_DISABLE="1", check=False).stderr


def test_run_names_a_missing_script(tmp_path):
    done = run(tmp_path, "trian.py", check=False)
    assert done.returncode == 2 and "there is none at 'trian.py'" in done.stderr
