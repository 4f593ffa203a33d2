"""A drilled job sees the file system that it would have seen, and changes none of it."""

import os
import shutil

import pytest

from support import processes
from support.drilling import snapshot

pytestmark = pytest.mark.needs("sandbox")

SEEDS = int(os.environ.get("TEST_JOBS", 16))

#: Seeded runs of file operations. It prints each outcome, and all that it can then see.
PROGRAM = """
    import glob, io, os, pathlib, pickle, random, shutil, signal, sys, tempfile

    def write(path, mode):
        with open(path, mode) as file:
            file.write(mode)

    def atomic(path):
        with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path), delete=False) as file:
            file.write("new")
        try:
            os.replace(file.name, path)
        except OSError:
            os.remove(file.name)

    def shown(path):
        text = path.read_text() if path.is_file() else path.is_dir() and sorted(os.listdir(path))
        return path.name, path.is_symlink() and os.readlink(path), text

    def seen(root):
        walked = sorted((folder, sorted(inner + files)) for folder, inner, files in os.walk(root))
        return [(x, [shown(pathlib.Path(x, y)) for y in names]) for x, names in walked]

    def link(target, path):
        os.symlink(os.path.relpath(target, os.path.dirname(path)), path)

    ONE = [
        *(lambda x, mode=mode: write(x, mode) for mode in ("w", "a", "x", "r+")),
        os.remove, os.rmdir, os.mkdir, os.makedirs, shutil.rmtree, atomic, os.path.exists, os.path.isdir,
        lambda x: sorted(os.listdir(x)), lambda x: os.truncate(x, 1), lambda x: pathlib.Path(x).touch(),
        lambda x: os.chmod(x, 0o755), lambda x: sorted(glob.glob(f"{x}/*")),
    ]
    TWO = [os.rename, shutil.copy2, shutil.move, link, link, lambda *x: shutil.copytree(*x, symlinks=True)]
    for seed in range(int(sys.argv[1])):
        chance = random.Random(seed)
        paths = [f"{seed}/{x}" for x in ("a", "b", "new", "d", "d/a", "d/new", "e", "e/a", "new/a", "latest", "latest/a")]
        for step in range(25):
            number = chance.randrange(len(ONE) + len(TWO))
            first, second = chance.sample(paths, 2)
            one, other = (os.path.join(os.path.realpath(x), "") for x in (first, second))
            if number >= len(ONE) and (other.startswith(one) or one.startswith(other)):
                continue
            try:
                result = ONE[number](first) if number < len(ONE) else TWO[number - len(ONE)](first, second)
            except OSError:
                result = "error"
            print(seed, step, number, first, second, result, seen(str(seed)), file=sys.stderr)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    for number in range(300):
        os.mkdir(f"0/{number}"), os.rmdir(f"0/{number}")
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert pickle.loads(pickle.dumps([open, os.stat])) == [open, os.stat]
"""


def drilled(folder, *words):
    return processes.python("-m", "tritonsafe", "drill", *words, cwd=folder, check=False)


def test_it_reads_its_own_changes_back(tmp_path):
    files = {f"{seed}/{x}": f"old {x}" for seed in range(SEEDS) for x in ("a", "b", "d/a", "e/a")}
    real = processes.write(tmp_path / "real", {**files, "program.py": PROGRAM})
    for seed in range(SEEDS):
        (real / f"{seed}/latest").symlink_to("d" if seed % 2 else "a")
    kept = shutil.copytree(real, tmp_path / "kept", symlinks=True)
    before = snapshot(kept)
    expected = processes.python("program.py", SEEDS, cwd=real).stderr
    assert drilled(kept, "program.py", SEEDS).stderr.splitlines() == expected.splitlines()
    assert snapshot(kept) == before and expected.count("error") < 0.7 * expected.count("\n")
