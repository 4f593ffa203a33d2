"""The examples run, and the reference names what exists."""

import os
import re

import pytest

import tritonsafe
import tritonsafe.plugin
from support import processes
from support.processes import ROOT
from tritonsafe._settings import Settings

PAGES = {
    path.name: path
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md")))
}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", text, re.S) for name, text in TEXTS.items()}
PACKAGE = ROOT / "examples" / "tritonsafe-tinydet"


@pytest.mark.parametrize("page", [name for name in PAGES if EXAMPLES[name]])
def test_a_pages_examples_run(page, tmp_path):
    processes.script(tmp_path, "\n".join(EXAMPLES[page]))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXTS[page]):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_scans_fields_and_faults_are_documented(tmp_path):
    (tmp_path / "a.txt").write_text("0 .5 .5 .2 .2\n" * 101 + "0 9 9 9 9\n")
    done = processes.python("-m", "tritonsafe", "scan", tmp_path, "--json")
    fields = set(re.findall(r'"([\w-]+)": ', done.stdout))
    assert len(fields) > 50
    assert (
        fields - set(re.findall(r"[\w-]+", " ".join(re.findall("`(.*?)`", TEXTS["scan.md"]))))
        == set()
    )


def test_every_public_name_and_setting_is_documented():
    names = [*tritonsafe.__all__, *tritonsafe.plugin.__all__]
    assert [n for n in names if not re.search(rf"[`.]{n}\b", "".join(TEXTS.values()))] == []
    documented = set(re.findall(r"^\| `TRITONSAFE_(\w+)`", TEXTS["settings.md"], re.M))
    assert documented == {name.upper() for name in Settings._fields}


def test_the_guide_shows_the_example_plugin_as_it_is():
    plugins = sorted(PACKAGE.parent.glob("tritonsafe-*/*.py"))
    assert [path.read_text() for path in plugins] == EXAMPLES["plugins.md"][:2]


@pytest.mark.slow
@pytest.mark.needs("installers")
def test_the_example_plugin_is_installed_discovered_and_repairs(tmp_path):
    code = """
        import tinydet, torch
        head = tinydet.Head(8, 4)
        loss = tinydet.box_loss(head(torch.zeros(0, 2, 2, 2)), torch.zeros(0, 4))
        loss.backward()
        print(loss.item(), head.weight.grad.sum().item())
    """
    path = os.pathsep.join([str(ROOT / "examples"), str(tmp_path / "site")])
    assert "cannot reshape" in processes.script(tmp_path, code, PYTHONPATH=path, check=False).stderr
    processes.python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", PACKAGE)
    done = processes.script(tmp_path, code, PYTHONPATH=path)
    assert done.stdout == "0.0 0.0\n" and done.stderr.count("tritonsafe: repaired") == 2
    assert (
        "applied  tinydet:box_loss"
        in processes.python("-m", "tritonsafe", "status", "-v", PYTHONPATH=path).stdout
    )
