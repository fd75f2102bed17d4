"""What a model found, in the HTML report."""

from tests.recompute.caches import TOKENS, chain, snapshot
from tests.report.pages import parsed, text_of


def test_wrong_pages_are_drawn_and_explained(kvaudit, tmp_path, engine, with_model):
    tokens, scope, pages = chain(engine, TOKENS, "a")
    pages[2] = chain(engine, TOKENS, "b")[2][2]
    target = snapshot(tmp_path / "cache", (tokens, scope, pages))
    run = kvaudit("verify", target, *with_model, "--format", "html")
    shown = {section.get("id"): text_of(section) for section in parsed(run.out).iter("section")}
    assert run.code == 1
    assert "1 block, damaged" in shown["spread"]
    assert "wrong-content" in shown["findings"]
    assert "Entries compared with" in shown["notes"]
