"""Choosing a subcommand. Each is imported when chosen, so `--help` does not wait for torch."""

from __future__ import annotations

import argparse
import errno
import importlib
import os
import sys
from typing import Any, Sequence

import tritonsafe
from tritonsafe import _settings
from tritonsafe._code import discovery

_KILLED_BY_SIGPIPE = 141

_COMMANDS = {
    "why": "say why the latest run ended, or where a running one is stuck",
    "status": "say whether each installed framework is protected, and if not, what to do",
    "scan": "read a data set's labels, and say what training will meet",
    "drill": "start a job, feed it its worst batches first, and stop",
    "demo": "run stock torch beside tritonsafe on batches that end training runs",
    "run": "run a script, a module or a command with its own code under the guard",
    "selftest": "check that the kernels, the fused assigners and a rescue work on this GPU",
    "bench": "time every op beside its peers",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tritonsafe",
        description="Keeps object-detection training alive on crowded, empty and ragged batches.",
    )
    parser.add_argument("--version", action="version", version=tritonsafe.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _problems() -> list[str]:
    settings, problems = _settings.parse(os.environ)
    if isinstance(settings.disable, tuple) and settings.disable and not problems:
        from tritonsafe._patches import activation  # only the plugins know their names
        from tritonsafe._reporting import log

        with log.muted():
            activation.activate()
        problems += activation.unknown_disabled_names()
    return problems


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["run"]:  # the streams are the script's
        return _run_command(argv)
    try:
        try:
            return _run_command(argv)
        finally:
            print(end="", flush=True)
    except OSError as error:
        if error.filename or error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        if isinstance(error, BrokenPipeError):  # as under `| head`
            return _KILLED_BY_SIGPIPE
        print(f"tritonsafe: error: could not write its output: {error.strerror}", file=sys.stderr)
        return 2


def _run_command(argv: list[str]) -> int:
    name = _parser().parse_args(argv[:1]).command
    if problems := _problems():
        for problem in problems:
            print(f"tritonsafe: error: {problem}", file=sys.stderr)
        return 2
    command: Any
    if name == "bench":
        found = [entry for entry in discovery.entries("tritonsafe.commands") if entry.name == name]
        if not found:
            sys.exit(f"tritonsafe: error: {name} needs the package installed: run `pip install .`")
        command = found[0].load()
    elif name == "why":
        command = importlib.import_module("tritonsafe._why.cli").main
    elif name == "scan":
        command = importlib.import_module("tritonsafe._scan.cli").main
    elif name == "drill":
        command = importlib.import_module("tritonsafe._drill.cli").main
    else:
        command = importlib.import_module(f"tritonsafe._cli.{name}").main
    parser = argparse.ArgumentParser(prog=f"tritonsafe {name}", description=_COMMANDS[name])
    return int(command(parser, argv[1:]))
