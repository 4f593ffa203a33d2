"""Adds releases of a framework to the plugins' known code. docs/contributing.md is the guide.

Each release is unpacked aside, and `try_release.py` runs it beside tritonsafe's code. Its rows are
written only if every scene has stock's bits.

NOT ADDED gives exit status 1. So does PART NOT ADDED, which still writes the other tables.
A checkout's folder gives the release its name. To make a table again, delete its file, and give
every release that it listed.

A release that cannot be imported has its functions tried in the installed one. For detectron2's
commits since November 2021, that build needs `torch.ops.detectron2.box_iou_rotated`.
"""

from __future__ import annotations

import argparse
import ast
import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator

from known_code import KNOWN, KnownCode, order
from releases import Refusal, Release, definitions, locate, named
from tritonsafe._code.fingerprint import of_definition
from tritonsafe._scan.console import printable

ROOT = Path(__file__).resolve().parents[1]

#: A function that the plugin reads: its table, name, fingerprint, traits, file and qualname.
Seen = Any


def run(release: Release, folder: Path) -> tuple[list[Seen], list[str]]:
    """The functions that were met, and why any did not pass.

    A release that needs another torch or a compiled part is grafted onto the installed one.
    """
    failures: list[str] = []
    for way in ("import", "graft"):
        with tempfile.TemporaryDirectory() as scratch:
            found = Path(scratch, "found.json")
            release_first = folder if way == "import" else None
            paths = [release_first, ROOT / "tests", os.environ.get("PYTHONPATH")]
            variables = {
                "TRITONSAFE_FAST": "always",
                "YOLO_OFFLINE": "1",
                "YOLO_CONFIG_DIR": scratch,
            }
            variables.update(
                YOLO_AUTOINSTALL="false", PYTHONPATH=os.pathsep.join(str(x) for x in paths if x)
            )
            own = {k: v for k, v in os.environ.items() if not k.startswith("TRITONSAFE_")}
            script = [sys.executable, str(ROOT / "tools" / "try_release.py")]
            done = subprocess.run(
                [*script, way, release.package, str(folder), str(found)],
                env={**own, **variables},
                cwd=scratch,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
            if found.exists():
                seen, refusals = json.loads(found.read_text(encoding="utf-8"))
                if failures:
                    print(f"  {failures[0]}\n  so its functions ran in the installed release")
                return seen, refusals
            failures.append(f"it does not {way} here: {done.stderr.strip().splitlines()[-1:]}")
    raise Refusal("; ".join(failures))


def outline(folder: Path, seen: list[Seen]) -> list[tuple[str, str, str]]:
    """The constants in those files, and the functions that have those names. None of it is run."""
    names, found = {x["qualname"].split(".")[-1] for x in seen}, []
    for file in sorted({x["file"] for x in seen}):
        for qualname, node in definitions(folder / file).items():
            if qualname.split(".")[-1] in names:
                is_function = isinstance(node, ast.FunctionDef)
                found.append(
                    (file, qualname, of_definition(node) if is_function else ast.dump(node))
                )
    return found


def source(folder: Path, seen: Seen) -> list[str]:
    file = locate(folder, seen["file"], seen["qualname"]) or seen["file"]
    node = definitions(folder / file).get(seen["qualname"])
    if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
        del node.body[0]
    return ast.unparse(node).splitlines() if node else []  # type: ignore[attr-defined,unused-ignore]


def differences(
    release: Release, folder: Path, new: list[Seen], nearest: Release | None
) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        other = Path(scratch)
        try:
            other = nearest.unpack(other) if nearest else other
        except Refusal as refusal:
            yield f"the nearest known release, {nearest}, is not at hand: {refusal}"
        for seen in {(x["file"], x["qualname"]): x for x in new}.values():
            old, own = (f"{x or 'nothing'}: {seen['qualname']}" for x in (nearest, release))
            yield from difflib.unified_diff(
                source(other, seen), source(folder, seen), old, own, lineterm=""
            )


def add(releases: list[Release], known_folder: Path, writes: bool) -> bool:
    """The newest first. One whose functions are those of the last that ran need not run again."""
    is_well = True
    last: tuple[list[Seen], Any] | None = None
    for release in sorted(releases, key=lambda x: (x.name, order(x.version)), reverse=True):
        print(release, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                folder = release.unpack(Path(scratch))
                refusals: list[str] = []
                if last and outline(folder, last[0]) == last[1]:
                    met = last[0]
                else:
                    met, refusals = run(release, folder)
                    last = None if refusals else (met, outline(folder, met))
                known = KnownCode(known_folder, release.package)
                if new := [x for x in met if not known.has(x)]:
                    nearest = release.beside(known.nearest(met), releases)
                    for line in differences(release, folder, new, nearest):
                        print(f"  {printable(line)}")
                seen = [x for x in met if not x["is_refused"]]
                if not seen:
                    raise Refusal("; ".join(refusals))
                known.add(release.name, release.version, seen)
            except Refusal as refusal:
                print(f"  NOT ADDED: {refusal}")
                is_well = False
                continue
        if writes:
            known.write()
        count = len({x["fingerprint"] for x in new if not x["is_refused"]})
        subject = "the rest has" if refusals else "it has"
        ending = "" if writes else ", not written"
        print(f"  {subject} stock's bits; new fingerprints: {count}{ending}")
        for why in dict.fromkeys(refusals):
            print(f"  PART NOT ADDED: {why}")
            is_well = False
    return is_well


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "releases",
        nargs="+",
        metavar="release",
        help="a requirement such as ultralytics==8.4.190, a wheel, an sdist, or a git checkout",
    )
    parser.add_argument(
        "--history",
        nargs="+",
        metavar="PATH",
        help="of a checkout, take every commit that changed these",
    )
    parser.add_argument("--dry-run", action="store_true", help="report, and write nothing")
    parser.add_argument("--known", type=Path, default=KNOWN, help="the folder of the plugins")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as downloads:
        try:
            releases = [
                x
                for text in arguments.releases
                for x in named(text, Path(downloads), arguments.history)
            ]
        except Refusal as refusal:
            parser.error(str(refusal))
        return 0 if add(releases, arguments.known, writes=not arguments.dry_run) else 1


if __name__ == "__main__":
    sys.exit(main())
