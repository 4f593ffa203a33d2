"""Code that pytest or IPython compiles."""

import pytest

from support import processes

TESTS = """
    import numpy as np, tritonsafe

    EMPTY = np.zeros((0, 2, 3))

    def test_inside_an_assert():
        assert EMPTY.reshape(0, -1).shape == (0, 6)

    def test_decorated():
        @tritonsafe.guard
        def flatten(x):
            assert len(x) == 0
            return x.reshape(0, -1)

        assert flatten(EMPTY).shape == (0, 6)

    def test_a_failure_is_explained():
        rows, i = np.arange(4), 1
        assert rows.reshape(2, -1)[i].max() == 0
"""


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_under_pytests_rewriting(mode, tmp_path):
    processes.write(tmp_path, {"test_shapes.py": TESTS, "pytest.ini": "[pytest]"})

    def outcome(*before, **variables):
        arguments = "-m", "pytest", "-qrp", f"--import-mode={mode}"
        variables.update(PYTHONDONTWRITEBYTECODE="", PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
        done = processes.python(*before, *arguments, cwd=tmp_path, check=False, **variables)
        lines = done.stdout.splitlines()
        explanation = [line for line in lines if line.startswith("E") and "0x" not in line][-3:]
        assert "is not guarded" not in done.stdout + done.stderr
        return [line.split("::")[1] for line in lines if line.startswith("PASSED")], explanation

    # In this order, so that each would meet what the one before has cached.
    guarded, stock = outcome("-m", "tritonsafe", "run"), outcome()
    assert stock[0] == ["test_decorated"]
    assert guarded[0] == ["test_inside_an_assert", "test_decorated"]
    assert outcome(TRITONSAFE_GUARD="test_shapes") == guarded
    assert guarded[1][-1] == stock[1][-1] and "3" in stock[1][-1]


SHELL = """
    import sys
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    for cell in sys.argv[1:]:
        done = shell.run_cell(cell, store_history=True)
        print("\\nRESULT", repr(done.result) if done.success else type(done.error_in_exec).__name__)
"""
DEFINE = "import numpy as np\ndef width(n): return np.zeros((n, 2, 3)).reshape(0, -1).shape[1]"
CELLS = [
    "width(0)",
    "import asyncio\nawait asyncio.sleep(0)\nnp.zeros((0, 4)).reshape(0, -1).shape[1]",
    "%time np.zeros((0, 5)).reshape(0, -1).shape[1]",
    "%reset -f",
    "import numpy\nnumpy.zeros((0, 7)).reshape(0, -1).shape[1]",
]
STOCK, GUARDED = ["ValueError"] * 3 + ["None", "ValueError"], ["6", "4", "5", "None", "7"]


def notebook(folder, cells, *before, **variables):
    processes.write(folder, {"shell.py": SHELL})
    done = processes.python(*before, "shell.py", *cells, cwd=folder, IPYTHONDIR=folder, **variables)
    lines = done.stdout.splitlines()
    return [line[7:] for line in lines if line.startswith("RESULT")], done.stderr


@pytest.mark.needs("IPython")
def test_every_cell_is_guarded(tmp_path):
    cells = [DEFINE, *CELLS]
    assert notebook(tmp_path, cells)[0][1:] == STOCK
    assert notebook(tmp_path, cells, "-m", "tritonsafe", "run")[0][1:] == GUARDED
    assert notebook(tmp_path, cells, TRITONSAFE_GUARD="__main__")[0][1:] == GUARDED
    loading = [DEFINE, "%load_ext tritonsafe", *CELLS]
    assert notebook(tmp_path, loading)[0][2:] == GUARDED
    assert notebook(tmp_path, loading, TRITONSAFE_DISABLE=1)[0][2:] == STOCK


@pytest.mark.needs("IPython")
def test_a_cell_that_fails_is_told_what_to_run_and_deactivate_wins(tmp_path):
    decorated = "@tritonsafe.guard\ndef f(x): return x.view(0, -1)\nf(torch.ones(0, 2)).shape[1]"
    cells = [f"import torch, tritonsafe\n{DEFINE}", decorated, "width(0)", "%load_ext tritonsafe"]
    results, log = notebook(tmp_path, [*cells, "width(0)", "tritonsafe.deactivate()", *CELLS[:2]])
    assert results[1:] == ["2", "ValueError", "None", "6", "None", "ValueError", "ValueError"]
    assert log.count("Run %load_ext tritonsafe") == 1
