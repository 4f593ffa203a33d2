"""The cache of guarded code is never stale, and never reaches a process that is not guarded."""

import os
import shutil
import sys

import pytest

from support import processes

# The hook tells which files this process has had to parse.
SHOW = """
import sys
parsed = []
sys.addaudithook(lambda event, args: event == "compile" and parsed.append(str(args[1])))
import lib
print(lib.get("ab", 0), "__tritonsafe__" in lib.get.__code__.co_names, any("lib.py" in name for name in parsed))
"""
LIB = "def get(x, i):\n    assert x != 'never'\n    return x[i + 0]\n"


@pytest.fixture
def show(tmp_path):
    processes.write(tmp_path, {"lib.py": LIB})

    def run(*flags, code=SHOW, cwd=tmp_path, **variables):
        usual = {"TRITONSAFE_GUARD": "lib", "TRITONSAFE_CACHE": tmp_path / "cache"}
        done = processes.python(*flags, "-c", code, cwd=cwd, **{**usual, **variables})
        assert done.stderr == ""
        return done.stdout.split()

    return run


MISS, HIT = ["a", "True", "True"], ["a", "True", "False"]


def test_the_second_import_compiles_nothing(show):
    assert [show(PYTHONDONTWRITEBYTECODE=1) for _ in range(2)] == [MISS, HIT]


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(show, tmp_path):
    show(PYTHONDONTWRITEBYTECODE="")
    before = (tmp_path / "lib.py").stat()
    processes.write(tmp_path, {"lib.py": LIB.replace("+ 0", "+ 1")})
    os.utime(tmp_path / "lib.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [show(), show()] == [["b", "True", "True"], ["b", "True", "False"]]
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_a_copy_elsewhere_and_optimised_code_have_their_own(show, tmp_path):
    show()
    assert show("-O") == show(cwd=processes.write(tmp_path / "copy", {"lib.py": LIB})) == MISS
    assert show() == HIT


def test_a_change_to_the_rewrite_is_seen(show, tmp_path):
    copy = shutil.copytree(processes.ROOT / "tritonsafe", tmp_path / "edited" / "tritonsafe")
    assert [show(PYTHONPATH=copy.parent) for _ in range(2)] == [MISS, HIT]
    with open(copy / "_code" / "families.py", "a") as file:
        file.write("# edited\n")
    assert show(PYTHONPATH=copy.parent) == MISS


def test_it_reaches_no_process_that_is_not_guarded(show, tmp_path):
    show(PYTHONDONTWRITEBYTECODE="")
    assert show(TRITONSAFE_GUARD="")[1] == show(TRITONSAFE_DISABLE=1)[1] == "False"


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes(9), lambda _: b""]
)
def test_a_damaged_entry_is_made_again(damage, show, tmp_path):
    show()
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [show(), show()] == [MISS, HIT]


def test_off_or_unwritable_only_costs_time(show, tmp_path):
    for setting in ("0", tmp_path / "lib.py" / "cache"):
        assert [show(TRITONSAFE_CACHE=setting) for _ in range(2)] == [MISS, MISS]
    assert not (tmp_path / "0").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_the_usual_folder_is_private(show, tmp_path):
    show(TRITONSAFE_CACHE="", XDG_CACHE_HOME=tmp_path / "xdg")
    assert (tmp_path / "xdg" / "tritonsafe").stat().st_mode & 0o777 == 0o700


def test_cached_code_can_be_given_its_stock_code_back(show):
    code = f"{SHOW}\nimport tritonsafe\ntritonsafe.deactivate()\nprint('__tritonsafe__' in lib.get.__code__.co_names)"
    show()
    assert show(code=code) == [*HIT, "False"]
