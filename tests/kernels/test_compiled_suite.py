"""Runs tests/compiled, which cannot share a process with Triton's interpreter."""

import pytest

from support import processes


@pytest.mark.slow
@pytest.mark.needs("match_kernel", "gcc")
def test_the_compiled_suite_passes():
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--compiled", "tests/compiled"]
    assert " passed" in processes.python(*command, cwd=processes.ROOT).stdout
