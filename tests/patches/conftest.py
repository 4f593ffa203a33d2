import re

import pytest

from support.near import SOURCE, A, B, Near
from tritonsafe._dispatch import memory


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
def kind(framework, capsys, monkeypatch):
    """A subclass that knows the framework, from the fingerprints that the log gives an author."""
    monkeypatch.setattr(memory, "_SMALL", 0)  # its calls need only 32,000 bytes

    class Known(Near):
        known = {}  # noqa: RUF012

    while True:
        Known(framework())(A, B)
        unknown = re.findall(r"(\w+) \(fingerprint (\w+)\)", capsys.readouterr().err)
        if not unknown:
            assert sorted(Known.known) == ["LIMIT", "distances", "near"]
            return Known
        Known.known.update(unknown)
