"""The manual's examples run, and its links lead somewhere. A fragment that cannot run is fenced as `py`."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from ck_mlir.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """Each starts with so many empty lines that a traceback's line numbers are the page's."""
    text = page.read_text()
    return ["\n" * text.count("\n", 0, x.start(2)) + x[2] for x in FENCED.finditer(text) if x[1] == language]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore:.*ranks by the static model")
@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
def test_python_blocks_run(page, in_scratch_folder):
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        if "import torch" in block:
            pytest.importorskip("torch")
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    broken = [f"{x}#{anchor}" for x, anchor in targets if not x.exists() or (anchor and anchor not in anchors(x))]
    assert not broken


# The lines of `miopen` and `batch` take seconds to compile, and are left to tests/cli.
COMMANDS = re.findall(r"^\| `ck-mlir (?!miopen|batch)(.*?)`", prose(ROOT / "docs" / "command-line.md"), re.MULTILINE)


@pytest.mark.parametrize("line", COMMANDS)
def test_command_lines_are_accepted(line, in_scratch_folder):
    """Their sizes are for a GPU, so the problems are only compiled."""
    Path("INSTANCE").write_text(*blocks(ROOT / "docs" / "from-ck.md", "json"))
    words = shlex.split(line)
    if words[0] in ("example", "profile"):
        words += ["--target", "gfx942", "--schedule", "default", "--compile-only"]
    assert main(words) == 0


def test_resnet_block_agrees_with_torch(capsys):
    """The other example, which trains a network, is run by pytorch/test_operators.py."""
    pytest.importorskip("torch")
    runpy.run_path(str(ROOT / "examples" / "resnet_bottleneck.py"))["main"]()
    assert "agrees with torch" in capsys.readouterr().out
