"""`tritonsafe drill`."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import sys

from tritonsafe._cli import run
from tritonsafe._drill import scratch, text, verdict
from tritonsafe._scan import console

_USAGE = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS]..."

_STATUSES = {verdict.PASSED: 0, verdict.FAILED: 1, verdict.INCONCLUSIVE: 3}
_REFUSED, _INTERRUPTED = 2, 130


def _seconds(word: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {word!r}")


def _arguments(
    parser: argparse.ArgumentParser, argv: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    parser.usage, add = _USAGE, parser.add_argument
    add("--json", action="store_true", help="print JSON, which names every sample of each batch")
    add(
        "--seconds",
        type=_seconds,
        default=25,
        metavar="N",
        help="how long to read a data set whose labels are not known (default: 25)",
    )
    add(
        "--timeout",
        type=_seconds,
        default=900,
        metavar="N",
        help="give up after so many seconds with no progress (default: 900)",
    )
    add(
        "--real-writes",
        action="store_true",
        help="let the job change real files, with no sandbox; for a copy or a container",
    )
    return run.parse(parser, argv, ("--seconds", "--timeout"))


def _command(parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
    if words[0] == "-m" or run.is_script(words[0]):
        return [sys.executable, *words]
    return [run.find_command(parser, words[0]), *words[1:]]


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    arguments, words = _arguments(parser, argv)
    if os.name != "posix":
        parser.error("a drill cannot run on Windows; use WSL")
    from tritonsafe._drill import launch, sandbox

    command = _command(parser, words)
    if not arguments.real_writes and (reason := sandbox.why_unavailable()):
        parser.exit(
            _REFUSED,
            f"{parser.prog}: error: the job could change your files, because {reason}.\n"
            "The sandbox needs Linux 6.2 or later. Without it, drill in a copy or a container, "
            "with --real-writes.\n",
        )
    runs: list[verdict.Run] = []
    try:
        while not runs or verdict.needs_another(runs):
            if runs:
                print(
                    "tritonsafe: the job was too short for all its batches, so it starts again",
                    file=sys.stderr,
                )
            earlier = verdict.loaders_of(runs)
            options = scratch.Options(arguments.seconds, arguments.real_writes, earlier)
            runs.append(launch.run(command, options, arguments.timeout))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except launch.NotStarted as problem:
        parser.error(f"the job would run for real, because {problem}")
    except OSError as error:
        parser.exit(_REFUSED, f"{parser.prog}: error: cannot run {words[0]!r}: {error}\n")
    result = verdict.judge(words, runs)
    if arguments.json:
        print(json.dumps(result, indent=1))
    else:
        console.write(text.lines(result), sys.stdout)
    return _STATUSES[result["verdict"]]
