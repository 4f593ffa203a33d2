import re

import pytest

from support import features, simulated_gpu
from support.near import SOURCE, A, B, Near
from tritonsafe._dispatch import host_memory


@pytest.fixture
def framework(tmp_path):
    def load(*changes):
        text, path, scope = SOURCE, tmp_path / f"{len(list(tmp_path.iterdir()))}.py", {}
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        path.write_text(text)
        exec(compile(text, str(path), "exec"), scope)
        return scope["near"]

    return load


@pytest.fixture
def kind(framework, capsys):
    """A subclass that knows the framework, from the fingerprints that the log gives an author."""

    class Known(Near):
        known = {}  # noqa: RUF012

    while True:
        Known(framework())(A, B)
        unknown = re.findall(r"(\w+) \(fingerprint (\w+)\)", capsys.readouterr().err)
        if not unknown:
            assert sorted(Known.known) == ["LIMIT", "distances", "near"]
            return Known
        Known.known.update(unknown)


@pytest.fixture
def afresh():
    host_memory._free_in_second.cache_clear()
    yield
    host_memory._free_in_second.cache_clear()


@pytest.fixture
def gpus():
    """Two simulated ones, with no Triton."""
    if not features.has("dispatch_modes"):
        pytest.skip("needs dispatch_modes")
    with simulated_gpu.running(kernels=False, count=2) as machine:
        yield machine
