"""Where the guard or the plugins are missing, the user hears of it."""

import os
import shlex
import sys

import numpy as np
import pytest
import torch

from support import processes
from support.guarding import elsewhere, move
from tritonsafe._guard import diagnosis

LOSS = "import torch\ndef flatten(): return torch.zeros(0, 2, 3).view(0, -1).shape[1]\n"


def test_a_name_that_matched_nothing_is_reported_once(tmp_path):
    source = """
        import multiprocessing, torch
        if __name__ == "__main__":
            import utils.loss
            worker = multiprocessing.get_context("spawn").Process(target=int)
            worker.start(), worker.join()
    """
    processes.write(tmp_path, {"utils/loss.py": LOSS})
    log = processes.script(tmp_path, source, TRITONSAFE_GUARD="utils,utils.los,script").stderr
    assert [line.split("'")[1] for line in log.splitlines()] == ["utils.los", "script"]
    assert "guarded nothing" in log


def test_only_the_program_reports_it(tmp_path):
    assert processes.script(tmp_path, "pass", TRITONSAFE_GUARD="absent").stderr == ""
    done = processes.python(
        "-m", "tritonsafe", "run", "--guard", "absent", "script.py", cwd=tmp_path
    )
    assert "names 'absent'" in done.stderr


def test_the_script_can_be_named(tmp_path):
    source = "import numpy; print(numpy.zeros((0, 2)).reshape(0, -1).shape[1])"
    assert processes.script(tmp_path, source, TRITONSAFE_GUARD="__main__").stdout == "2\n"


IS_PATCHED = (
    "print('__tritonsafe_hooks__' in torch.utils.data.dataloader.default_collate.__code__.co_names)"
)


@pytest.mark.parametrize(
    ("code", "variables", "expected"),
    [
        (f"import torch; {IS_PATCHED}; import tritonsafe", {}, "False True"),
        ("from tritonsafe.plugin import expect; import torch", {}, "True"),
        ("import tritonsafe, torch", {"TRITONSAFE_DISABLE": 1}, "False"),
        (
            "import tritonsafe; tritonsafe.deactivate(); import torch; importlib.reload(tritonsafe)",
            {},
            "False",
        ),
    ],
)
def test_importing_it_activates_where_the_hook_did_not_run(code, variables, expected):
    code = f"import importlib, sys; sys.path[:] = {sys.path!r}; {code}; {IS_PATCHED}"
    done = processes.python("-S", "-c", code, **variables)
    assert done.stdout.split() == expected.split() and "tritonsafe" not in done.stderr


@pytest.fixture
def project(tmp_path):
    files = {
        "loss.py": LOSS,
        "my train.py": "import sys, loss; print(sys.argv[1:], loss.flatten())",
        "uses_library.py": "import library; print(library.flatten())",
        "env/site-packages/library/__init__.py": LOSS,
        "workers.py": """
            import torch
            def collate(batch):
                import library
                return library.flatten()
            print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork"))
        """,
    }
    path = processes.write(tmp_path, files) / "env" / "site-packages"
    return {"cwd": tmp_path, "PYTHONPATH": path}


@pytest.mark.parametrize(
    ("words", "command", "output"),
    [
        (["my train.py", "a b", "$x"], "'my train.py' 'a b' '$x'", "['a b', '$x'] 6"),
        (["-m", "uses_library"], "--guard library -m uses_library", "6"),
        pytest.param(
            ["workers.py"], "--guard library workers.py", "6", marks=pytest.mark.needs("linux")
        ),
    ],
)
def test_a_death_that_the_guard_repairs_ends_with_a_command_that_works(
    words, command, output, project
):
    stock = processes.python(*words, check=False, TRITONSAFE_DISABLE=1, **project)
    died = processes.python(*words, check=False, **project)
    *traceback, last = died.stderr.splitlines()
    assert died.returncode == stock.returncode == 1
    if "workers.py" not in words:  # there, the DataLoader's patches add frames
        assert traceback == stock.stderr.splitlines()
    assert last.partition("Run instead: ")[2] == f"tritonsafe run {command}"
    again = shlex.split(last.partition("Run instead: ")[2])
    assert processes.python("-m", *again, **project).stdout == f"{output}\n"


def test_under_run_it_names_the_package_that_is_left(project):
    done = processes.python("-m", "tritonsafe", "run", "uses_library.py", check=False, **project)
    assert done.stderr.endswith("Run instead: tritonsafe run --guard library uses_library.py\n")


def test_arguments_cannot_write_to_the_terminal(project):
    done = processes.python("my train.py", "\x1b[2J\nrm", check=False, **project)
    assert "\x1b" not in done.stderr and done.stderr.endswith("before it: tritonsafe run\n")


@pytest.mark.parametrize(
    "source",
    [
        "import tritonsafe; tritonsafe.deactivate(); loss.flatten()",
        "import pytest; open('test_it.py', 'w').write('from loss import flatten as test_it'); pytest.main([])",
    ],
)
def test_no_line_when_switched_off_or_survived(source, project):
    done = processes.script(project["cwd"], f"import loss; {source}", check=False)
    assert "cannot reshape" in done.stdout + done.stderr and "tritonsafe:" not in done.stderr


@elsewhere
def test_arithmetic_on_two_devices_gets_a_note_under_the_guard(tmp_path):
    source = """
        import torch
        from support.second_device import move
        torch.ones(2) + move(torch.ones(2))
    """
    assert "tritonsafe:" not in processes.script(tmp_path, source, check=False).stderr
    done = processes.python("-m", "tritonsafe", "run", "script.py", cwd=tmp_path, check=False)
    assert done.returncode == 1 and "left behind" in done.stderr.splitlines()[-1]


def error_of(folder, line):
    path = os.fspath(processes.write(folder, {"line.py": line}) / "line.py")
    scope = {"torch": torch, "np": np, "x": torch.ones(2), "mask": torch.ones(2) > 0}
    scope.update(far=move(scope["x"]), far_mask=move(scope["mask"]))
    with pytest.raises(Exception) as caught:
        exec(compile(line, path, "exec"), scope)
    return caught.value


@elsewhere
@pytest.mark.parametrize(
    ("line", "is_repaired"),
    [
        ("x[far_mask]", True),
        ("x[mask] = far", True),
        ("x[mask] += far", True),
        ("x.masked_fill(far_mask, 0) * 2", True),
        ("x[:0].unflatten(0, (0, -1))", True),
        ("np.zeros((0, 2)).reshape(0, -1)", True),
        ("mask.long().clamp_(0, x[0])", True),
        *[("np.int", True), ("from numpy import float", True)]
        * (np.lib.NumpyVersion(np.__version__) >= "1.24.0"),
        ("x + far", False),
        ("x[mask] = x + far", False),
        ("torch.cat([x[mask], far])", False),
        ("mask.long().add_(0.5)", False),
        ("x.view(3, -1)", False),
        ("np.zeros(0).reshape(3, 2)", False),
        ("torch.nn.Unflatten(0, (0, -1))(x[:0])", False),  # the line is torch's own
        ("np.integer8", False),
        ("[].float", False),
    ],
)
def test_only_what_the_guard_repairs_is_promised(line, is_repaired, tmp_path):
    assert bool(diagnosis.repairable_at(error_of(tmp_path, line))) == is_repaired
