"""Making small data sets, and scanning them in this process."""

import argparse
import json
from typing import NamedTuple

import pytest

from tritonsafe._scan import cli


class Done(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes `{path: bytes, text or JSON's value}` in the current folder, which is a new one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path / ".config"))

    def write(contents):
        for name, content in contents.items():
            if not isinstance(content, (str, bytes)):
                content = json.dumps(content)
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)

    return write


@pytest.fixture
def run(capsys):
    def run(*argv):
        try:
            status = cli.main(argparse.ArgumentParser(prog="tritonsafe scan"), list(map(str, argv)))
        except SystemExit as stop:
            status = stop.code
        return Done(status, *capsys.readouterr())

    return run


@pytest.fixture
def scan(run):
    """The report of a scan that must succeed, parsed as strict JSON."""

    def scan(*argv):
        done = run(*argv, "--json")
        assert (done.status, done.err) == (0, "")
        return json.loads(done.out, parse_constant=pytest.fail)

    return scan


@pytest.fixture
def partial_scan(run, tmp_path):
    """The report of a scan that must end with errors. Their paths are from the current folder."""

    def partial_scan(*argv):
        done = run(*argv, "--json")
        report = json.loads(done.out, parse_constant=pytest.fail)
        assert done.status == 2 and f"error: {report['errors'][0]}\n" in done.err
        return {**report, "errors": [x.replace(f"{tmp_path}/", "") for x in report["errors"]]}

    return partial_scan


@pytest.fixture
def refusal(run, tmp_path):
    """The message of a scan that must fail, with paths from the current folder."""

    def refusal(*argv):
        done = run(*argv)
        assert done.status == 2
        return done.err.replace(f"{tmp_path}/", "").partition("error: ")[2].rstrip("\n")

    return refusal
