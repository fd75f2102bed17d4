"""What the manual shows is what happens."""

import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest

from tests.captures import FIXTURES

ROOT = FIXTURES.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def clone(tmp_path, monkeypatch, no_syncs):
    shutil.copytree(FIXTURES, tmp_path / "clone/fixtures")
    monkeypatch.chdir(tmp_path / "clone")


def blocks(page):
    """The language and the text of each fenced block."""
    found = re.findall(r"^ *```(\w+)\n(.*?)^ *```", (ROOT / page).read_text(), re.M | re.S)
    return [(language, textwrap.dedent(text)) for language, text in found]


@pytest.mark.usefixtures("clone")
@pytest.mark.parametrize("page", ["README.md", "docs/upgrading.md"])
def test_the_commands_run_and_print_what_is_shown(kvaudit, monkeypatch, page):
    runs = []
    for language, text in blocks(page):
        if language == "text":
            assert runs[-1].out == text
            continue
        for line in text.replace("\\\n", "").splitlines():
            match shlex.split(line, comments=True):
                case ["kvaudit", *arguments]:
                    runs.append(kvaudit(*arguments))
                    stated = re.search(r"# exits (\d)", line)
                    assert runs[-1].code == (int(stated[1]) if stated else 0), (line, runs[-1])
                case ["cd", folder]:
                    monkeypatch.chdir(folder)
                case ["cp", "-r", source, target]:
                    shutil.copytree(source, target)
                case ["make", target]:
                    assert f"\n{target}:" in (ROOT / "Makefile").read_text()
                case other:
                    assert other == ["pip", "install", "."]  # test_install.py does that
    assert len(runs) > 3


@pytest.mark.usefixtures("clone")
def test_the_example_of_the_api_runs(capsys):
    ((_, program),) = blocks("docs/api.md")
    exec(program, {})
    assert "--trust-log" in capsys.readouterr().out
    assert not Path("migrated").exists()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), (name, anchor)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_each_promise_names_a_test_that_exists():
    named = re.findall(r"`(\w+/\w+\.py)(?:::(\w+))?`", (ROOT / "docs/safety.md").read_text())
    assert named
    for file, function in named:
        assert f"def {function}" in (ROOT / "tests" / file).read_text()
