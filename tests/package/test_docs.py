"""What the manual shows is what happens."""

import json
import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from typer.main import get_command

from kvaudit.cli.app import app
from tests.captures import FIXTURES
from tests.probes.server.deployment import USAGE, Deployment, listening

ROOT = FIXTURES.parent
README, DOCS = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS]
CAPTURE = "fixtures/captures/vllm-0.30-store"
SERVER = "http://127.0.0.1:8000"
ONLY_PARSED = re.compile("--installed|redis://|router.py|media.py")
"""These need an engine, a server, or a file of the reader's."""


@pytest.fixture
def clone(tmp_path, monkeypatch, no_syncs):
    shutil.copytree(FIXTURES, tmp_path / "clone/fixtures")
    monkeypatch.chdir(tmp_path / "clone")


@pytest.fixture
def follow(clone, kvaudit, monkeypatch):
    """Does what a page says, against a server with the fault of vLLM 0.31."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    deployment = Deployment(
        namespace=lambda call, _: (call.model, None if "scoring" in call.path else call.salt),
        paths=tuple(USAGE),
    )

    def type_in(line):
        match shlex.split(line.replace(SERVER, url), comments=True):
            case ["kvaudit", name, *arguments] if ONLY_PARSED.search(line):
                get_command(app).commands[name].make_context(name, arguments)
            case ["kvaudit", *arguments]:
                run, stated = kvaudit(*arguments), re.search(r"# exits (\d)", line)
                assert run.code == (int(stated[1]) if stated else 0), (line, run)
                return run.out
            case ["cd", folder]:
                monkeypatch.chdir(folder)
            case ["cp", "-r", source, target]:
                shutil.copytree(source, target)
            case ["make", target]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case other:  # tests/engines/real/test_tap.py runs this
                assert other == ["KVAUDIT_TAP=/var/lib/kvaudit", "vllm", "serve", "..."]
        return ""

    def follow(page):
        """Returns the names that the page's Python defines."""
        printed, names = [], {}
        for language, text in blocks(page):
            if file := re.match(r"# (\S+)\n", text):
                Path(file[1]).write_text(text)
            elif language == "sh":
                printed.append("".join(map(type_in, text.replace("\\\n", "").splitlines())))
            elif language == "text":
                pieces = map(re.escape, re.split(r"\.\.\.\n", text))
                assert re.fullmatch(".*".join(pieces), printed[-1], re.S), printed[-1]
            elif language == "python":
                exec(text, names)
        assert any(printed)
        return names

    with listening(deployment) as url:
        yield follow


def blocks(page):
    """The language and the text of each fenced block."""
    found = re.findall(r"^ *```(\w+)\n(.*?)^ *```", (ROOT / page).read_text(), re.M | re.S)
    return [(language, textwrap.dedent(text)) for language, text in found]


@pytest.mark.parametrize(
    ("page", "start"),
    [("README.md", "."), ("docs/upgrading.md", "."), ("docs/incident.md", CAPTURE)],
)
def test_the_commands_run_and_print_what_is_shown(follow, monkeypatch, page, start):
    monkeypatch.chdir(start)
    follow(page)


def test_the_guide_to_a_release_gates_its_own_key_function(follow, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        follow("docs/release.md")["test_cache_keys"]()
    finally:
        sys.modules.pop("keys", None)
    assert json.loads(Path("keys.sarif").read_text())["runs"][0]["results"] == []


def test_the_guide_to_erasing_ends_with_a_receipt(follow, monkeypatch):
    monkeypatch.chdir(CAPTURE)
    Path("leaving.txt").write_text("tenant-red\n")
    follow("docs/erasing.md")
    receipts = [json.loads(Path(name).read_text()) for name in ("removed.json", "erased.json")]
    assert [receipt["erased"] for receipt in receipts] == [False, True]


@pytest.mark.usefixtures("clone")
def test_the_examples_of_the_api_run(capsys):
    for _, program in blocks("docs/api.md"):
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
    readme = README.read_text()
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in readme] == []


def test_the_manual_stays_short():
    assert len(DOCS) <= 12
    assert sum(len(page.read_text().split()) for page in PAGES) <= 20_000


def test_the_make_targets_and_pages_that_are_named_exist():
    makefile = (ROOT / "Makefile").read_text()
    sources = [*ROOT.glob("kvaudit/**/*.py"), *ROOT.glob("benchmarks/*.py"), FIXTURES / "README.md"]
    for file in [*PAGES, *sources]:
        text = file.read_text()
        for target in re.findall(r"`make ([\w-]+)", text):
            assert f"\n{target}:" in makefile, (file, target)
        for page in re.findall(r"docs/[\w-]+\.md", text):
            assert (ROOT / page).exists(), (file, page)


def test_each_promise_names_a_test_that_exists():
    named = re.findall(r"`(\w+/\w+\.py)(?:::(\w+))?`", (ROOT / "docs/safety.md").read_text())
    assert named
    for file, function in named:
        assert f"def {function}" in (ROOT / "tests" / file).read_text()
